"""The gated delta rule: a recurrence that takes the place of attention, and keeps one matrix for each head.

Queries, keys and values first pass through a short causal convolution and a SiLU, and queries and keys are scaled to
length 1. Then, for each token:

    matrix = decay * matrix
    matrix = matrix + outer(strength * (value - matrix @ key), key)
    output = norm(matrix @ query / sqrt(key_dim)) * silu(output_gate)

A segment at position 0 starts from an empty state, whatever its slot holds. The output for padding is zero, except that
kernels leave it unwritten after the last segment.
"""

from jaxtyping import Array, Float

from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import Segments
from jaxspec_kernels.delta import chunked, reference
from jaxspec_kernels.delta.operands import DIM, DeltaInputs, DeltaParameters, DeltaState, run_lengths

__all__ = ["DeltaInputs", "DeltaParameters", "DeltaState", "commit", "decode", "prefill", "verify", "why_unsupported"]

Outputs = Float[Array, "tokens outputs"]


def why_unsupported(key_dim: int, value_dim: int) -> str | None:
    """Why the kernels cannot serve these head sizes, or None if they can."""
    if (key_dim, value_dim) != (DIM, DIM):
        return f"the delta rule's kernels need keys and values of size {DIM}, not {key_dim} and {value_dim}"
    return None


def decode(
    inputs: DeltaInputs,
    parameters: DeltaParameters,
    state: DeltaState,
    segments: Segments,
    width: int,
    kernels: Kernels,
) -> tuple[Outputs, DeltaState]:
    """Adds each segment's tokens to its slot, one at a time. Every segment must have a slot of its own."""
    return _by_token(inputs, parameters, state, segments, width, kernels)


def verify(
    inputs: DeltaInputs,
    parameters: DeltaParameters,
    state: DeltaState,
    segments: Segments,
    width: int,
    kernels: Kernels,
) -> Outputs:
    """The outputs of `decode`, with the state left as it is."""
    return _by_token(inputs, parameters, state, segments, width, kernels, writes_state=False)[0]


def commit(
    inputs: DeltaInputs,
    parameters: DeltaParameters,
    state: DeltaState,
    segments: Segments,
    width: int,
    kernels: Kernels,
) -> DeltaState:
    """The state of `decode`, without the outputs."""
    return _by_token(inputs, parameters, state, segments, width, kernels, writes_outputs=False)[1]


def prefill(
    inputs: DeltaInputs,
    parameters: DeltaParameters,
    state: DeltaState,
    segments: Segments,
    width: int,
    kernels: Kernels,
) -> tuple[Outputs, DeltaState]:
    """Like `decode`, but consecutive segments may share a slot, if all but the last of them are full.

    It works on chunks of tokens, which rounds differently from `decode`. So the invariant kernels do not.
    """
    if _has_kernel(state, kernels) and kernels != "pallas":
        return _by_token(inputs, parameters, state, segments, width, kernels, has_runs=True)
    updates, history = reference.prepare(inputs, parameters, state, segments, width)
    if _has_kernel(state, kernels):
        from jaxspec_kernels.delta import hopper_chunked  # needs a newer JAX than the reference does

        outputs, matrix = hopper_chunked.by_chunk(updates, state.matrix, segments, interpret=False)
    else:
        outputs, matrix = chunked.by_segment(updates.by_head(), state.matrix, segments)
    return reference.finish(outputs, inputs, parameters, segments), DeltaState(matrix, history)


def _by_token(
    inputs: DeltaInputs,
    parameters: DeltaParameters,
    state: DeltaState,
    segments: Segments,
    width: int,
    kernels: Kernels,
    has_runs: bool = False,
    **results: bool,
) -> tuple:
    """`results` tell the kernel what to leave out. XLA finds that out by itself."""
    if not _has_kernel(state, kernels):
        return reference.by_token(inputs, parameters, state, segments, width)
    from jaxspec_kernels.delta import hopper  # needs a newer JAX than the reference does

    lengths, interpret = run_lengths(segments) if has_runs else segments.counts, kernels == "interpret"
    return hopper.by_token(inputs, parameters, state, segments, lengths, width=width, interpret=interpret, **results)


def _has_kernel(state: DeltaState, kernels: Kernels) -> bool:
    *_, value_dim, key_dim = state.matrix.shape
    return kernels != "xla" and not why_unsupported(key_dim, value_dim)
