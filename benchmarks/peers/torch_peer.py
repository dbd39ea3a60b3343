"""The PyTorch baseline's steps. Each is one CUDA graph that advances its own state, so the host only replays it."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from peers.case import Case, Loop, Variants, read_config
from peers.torch_kernels import Gemm, Gemv, Kernels, attend_bmm, attend_flex, compiled
from peers.torch_model import Decoder, EagleHead


class Plain:
    def __init__(self, case: Case) -> None:
        self.target = Decoder(read_config(case.shape), case.capacity)
        self.tokens = torch.randint(len(self.target.embedding), (case.depth + 1,))  # the last token, then any drafts
        self.length = torch.tensor(case.context)

    def step(self, kernels: Kernels) -> None:
        logits, _ = self.target(kernels, self.tokens, self.length)
        self.tokens.copy_(logits.argmax(-1))
        self.length += 1


class Speculative(Plain):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.head = EagleHead(read_config(case.drafter), self.target, case.capacity)
        # Synthetic acceptance: how many drafts pass in a round that starts at each position.
        self.passes = (torch.rand(case.capacity, 1) < torch.tensor(case.rates)).sum(1)

    def step(self, kernels: Kernels) -> None:
        logits, features = self.target(kernels, self.tokens, self.length, self.head.taps)
        following, accepted = _accept(self.tokens, logits.argmax(-1), self.passes, self.length)
        # One pass brings the head's cache up to date and gives the first draft.
        state = self.head(kernels, following, self.head.fuse(features), self.length)[accepted]
        self.length += accepted[0] + 1
        tokens = [following[accepted], self.head.draft(kernels, state)]
        for offset in range(len(self.tokens) - 2):
            state = self.head(kernels, tokens[-1], state, self.length + offset)
            tokens.append(self.head.draft(kernels, state))
        torch.cat(tokens, out=self.tokens)


def variants(case: Case) -> Variants:
    with torch.device(case.device):
        decoding = Speculative(case) if case.depth else Plain(case)

    def loop(kernels: Kernels) -> Loop:
        rewind, step = functools.partial(decoding.length.fill_, case.context), functools.partial(decoding.step, kernels)
        rewind()
        return Loop(rewind, _captured(step) if case.device == "cuda" else step, lambda: int(decoding.length))

    products: dict[str, Gemm | Gemv] = {"cublas": Gemm(autotune=False)}
    products |= {"autotuned": Gemm(autotune=True)} if case.depth else {"gemv": Gemv()}
    attentions = {"bmm": attend_bmm, "flex": attend_flex}
    return {
        f"{product}+{attention}": functools.partial(loop, Kernels(products[product], attentions[attention]))
        for product, attention in itertools.product(products, attentions)
    }


@compiled
def _accept(tokens: Tensor, picked: Tensor, passes: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """The token after each position, and how many drafts passed. Indexing by a scalar tensor would wait for it."""
    accepted = passes[length[None]]
    return torch.where(torch.arange(len(tokens), device=tokens.device) < accepted, tokens.roll(-1), picked), accepted


def _captured(step: Callable[[], None]) -> Callable[[], None]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()  # compiling and tuning cannot happen during a capture
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay
