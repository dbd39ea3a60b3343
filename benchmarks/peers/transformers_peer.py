"""Runs transformers with a static cache and `torch.compile`, in a bare loop without the host work of `generate`."""

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

from peers.case import Case, StepLoop, Variants, read_config


def variants(case: Case) -> Variants:
    config = AutoConfig.for_model(**read_config(case.shape))
    with torch.device(case.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
    cache = StaticCache(config=model.config, max_cache_len=case.capacity)

    def next_token(tokens: Tensor) -> Tensor:
        return model(input_ids=tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)

    token = next_token(torch.randint(config.vocab_size, (1, case.context), device=case.device))
    compiled = torch.compile(next_token, mode="reduce-overhead", dynamic=False)

    def rewind() -> None:
        for layer in cache.layers:
            layer.cumulative_length.fill_(case.context)

    def step() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        token.copy_(compiled(token))  # Copied, because the next replay overwrites the CUDA graph's output.

    return {"sdpa": lambda: StepLoop(rewind, step, lambda: int(cache.get_seq_length()))}
