"""The PyTorch baseline's steps. Each is one CUDA graph that advances its own state, so the host only replays it."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from peers.case import Case, StepLoop, Variants, read_config
from peers.torch_kernels import Gemm, Gemv, Kernels, attend_bmm, attend_flex, compiled
from peers.torch_model import Decoder, EagleDrafter


class PlainDecoding:
    def __init__(self, case: Case) -> None:
        self.target = Decoder(read_config(case.shape), case.capacity)
        self.tokens = torch.randint(len(self.target.embedding), (case.depth + 1,))  # The last token and the drafts.
        self.length = torch.tensor(case.context)

    def step(self, kernels: Kernels) -> None:
        logits, _ = self.target(kernels, self.tokens, self.length)
        self.tokens.copy_(logits.argmax(-1))
        self.length += 1


class SpeculativeDecoding(PlainDecoding):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.drafter = EagleDrafter(read_config(case.drafter), self.target, case.capacity)
        # Acceptance is synthetic. Entry i is the number of drafts accepted in a step that starts at position i.
        self.accepted_counts = (torch.rand(case.capacity, 1) < torch.tensor(case.rates)).sum(1)

    def step(self, kernels: Kernels) -> None:
        logits, features = self.target(kernels, self.tokens, self.length, self.drafter.taps)
        next_tokens, accepted = _accept(self.tokens, logits.argmax(-1), self.accepted_counts, self.length)
        # One pass brings the drafter's cache up to date and gives the first draft.
        state = self.drafter(kernels, next_tokens, self.drafter.fuse(features), self.length)[accepted]
        self.length += accepted[0] + 1
        tokens = [next_tokens[accepted], self.drafter.draft(kernels, state)]
        for offset in range(len(self.tokens) - 2):
            state = self.drafter(kernels, tokens[-1], state, self.length + offset)
            tokens.append(self.drafter.draft(kernels, state))
        torch.cat(tokens, out=self.tokens)


def variants(case: Case) -> Variants:
    with torch.device(case.device):
        decoding = SpeculativeDecoding(case) if case.depth else PlainDecoding(case)

    def loop(kernels: Kernels) -> StepLoop:
        rewind, step = functools.partial(decoding.length.fill_, case.context), functools.partial(decoding.step, kernels)
        rewind()
        return StepLoop(rewind, _as_cuda_graph(step) if case.device == "cuda" else step, lambda: int(decoding.length))

    products: dict[str, Gemm | Gemv] = {"cublas": Gemm(autotune=False)}
    products |= {"autotuned": Gemm(autotune=True)} if case.depth else {"gemv": Gemv()}
    attentions = {"bmm": attend_bmm, "flex": attend_flex}
    return {
        f"{product}+{attention}": functools.partial(loop, Kernels(products[product], attentions[attention]))
        for product, attention in itertools.product(products, attentions)
    }


@compiled
def _accept(tokens: Tensor, picked: Tensor, accepted_counts: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the token after each position, and the number of accepted drafts."""
    accepted = accepted_counts[length[None]]  # Indexing with a scalar tensor would make the host wait for the device.
    return torch.where(torch.arange(len(tokens), device=tokens.device) < accepted, tokens.roll(-1), picked), accepted


def _as_cuda_graph(step: Callable[[], None]) -> Callable[[], None]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()  # This run compiles and tunes, which cannot happen during a capture.
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay
