"""Options of vLLM's that jaxspec does not implement, but that a script may still pass.

Each table maps an option to its "off" values, which match what jaxspec does anyway. None and an empty list
or dict are such values for every option. At any other value the option is refused by name.
"""

from jaxspec.checks import ANY_VALUE, OffValues

ENGINE: OffValues = {
    # These cannot change a result. Code from a checkpoint is never run, whatever `trust_remote_code` says.
    **dict.fromkeys(("trust_remote_code", "enforce_eager", "disable_log_stats"), ANY_VALUE),
    **dict.fromkeys(("disable_custom_all_reduce", "max_seq_len_to_capture", "use_tqdm_on_load"), ANY_VALUE),
    **dict.fromkeys(("enable_log_requests", "disable_log_requests"), ANY_VALUE),
    "enable_sleep_mode": ANY_VALUE,  # Every engine can sleep.
    **dict.fromkeys(("mm_encoder_tp_mode", "mm_processor_cache_gb", "mm_processor_cache_type"), ANY_VALUE),
    "allowed_media_domains": (),
    "compilation_config": (),
    "config_format": ("auto",),
    "convert": ("auto", "none"),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "disable_sliding_window": (False,),
    "distributed_executor_backend": (),
    "download_dir": (),
    "enable_chunked_prefill": (True,),
    "enable_expert_parallel": (False,),
    "enable_lora": (False,),
    "enable_prompt_embeds": (False,),
    "hf_overrides": (),
    "hf_token": (),
    "kv_cache_memory_bytes": (),
    "logits_processors": (),
    "mamba_block_size": (),
    "mamba_cache_dtype": ("auto",),
    "mamba_cache_mode": ("align",),  # Snapshots lie at the ends of pages.
    "mamba_ssm_cache_dtype": ("auto", "float32"),
    "max_logprobs": (20,),
    "media_io_kwargs": (),
    "model_impl": ("auto",),
    "pipeline_parallel_size": (1,),
    "pooler_config": (),
    "rope_scaling": (),
    "runner": ("auto", "generate"),
    "scheduling_policy": ("fcfs",),
    "skip_mm_profiling": (False,),
    "structured_outputs_config": (),
    "swap_space": (0,),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto",),
    "tokenizer_revision": (),
}

SPECULATIVE: OffValues = {
    # These tell vLLM how to run a drafter and when to stop using it. Neither changes a result.
    **dict.fromkeys(("enforce_eager", "max_model_len"), ANY_VALUE),
    "code_revision": (),
    "disable_by_batch_size": (),
    "parallel_drafting": (False,),
    "quantization": (),
    "speculative_token_tree": (),
    "use_local_argmax_reduction": (False,),
}

# `best_of` is accepted too, where it equals `n`.
SAMPLING: OffValues = {
    "extra_args": (),
    "flat_logprobs": (False,),
    "guided_decoding": (),
    "length_penalty": (1,),
    "logits_processors": (),
    "logprob_token_ids": (),
    "repetition_detection": (),
    "spaces_between_special_tokens": (True,),
    "thinking_token_budget": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}

STRUCTURED_OUTPUTS: OffValues = {
    "disable_fallback": ANY_VALUE,  # There is one compiler, so there is nothing to fall back to.
    "grammar": (),
    "structural_tag": (),
    "whitespace_pattern": (),
}

GENERATE: OffValues = dict.fromkeys(
    ("guided_options_request", "lora_request", "mm_processor_kwargs", "priority", "tokenization_kwargs"), ()
)

CHAT: OffValues = {**GENERATE, "chat_template_content_format": ("auto",)}

PROMPT: OffValues = dict.fromkeys(("cache_salt", "mm_processor_kwargs", "multi_modal_uuids"), ())
