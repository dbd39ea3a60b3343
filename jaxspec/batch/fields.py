"""Groups of field names that matter only in a row. `jaxspec/protocol/fields.py` has those of any request."""

INTEGER_FIELDS = (
    *("n", "top_k", "seed", "min_tokens", "max_tokens", "max_completion_tokens"),
    *("logprobs", "prompt_logprobs"),
)
# These options change what the model is given, and not how its answer is sampled. Not all are supported.
PROMPT_OPTIONS = (
    *("chat_template_kwargs", "tools"),
    *("add_generation_prompt", "add_special_tokens", "chat_template", "continue_final_message", "documents"),
    *("functions", "multi_modal_data", "prompt_embeds", "reasoning_effort", "suffix", "truncate_prompt_tokens"),
)
# These names are also common for columns of data. A string is no valid value for any of them but `suffix`.
DATA_WHEN_TEXT = ("documents", "echo", "functions", "suffix", "tools")
