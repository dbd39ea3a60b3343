"""Chooses how a projection is divided into blocks and stages. `stream.py` defines runs and parts.

The choice depends on the number of tokens. If `is_invariant`, that changes only the speed and never the result.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxspec_kernels.linear.operands import Projection
from jaxspec_kernels.mosaic import ROWS

MULTIPROCESSORS = 132
MAX_WIDTH = 256  # The right operand of a wgmma has at most this many columns.
QUANTIZED_WIDTHS = (64, 128)  # Such a weight is the left operand, so a stage holds a multiple of 64 rows of it.
MAX_FP8_WEIGHTS_PER_STAGE = 32 << 10  # Once widened, this many weights take half of a block's registers.
MAX_STAGES = 4
STAGE_INPUTS = (512, 256, 128, 320, 192, 64)  # An iteration has a fixed cost, which is too much for 64 inputs.
# A group is idle while it waits for wgmma, so unpacking only keeps up with the memory if a multiprocessor has several.
# This many leave each thread enough registers for a whole stage. One more fits if a stage is half as large.
PACKED_GROUPS, MAX_PACKED_WEIGHTS_PER_STAGE = 3, 32 << 10
MAX_SCALES_PER_STAGE = 640  # They are held in registers, for two stages at once.
PACKED_STAGE_INPUTS = (512, 256, 384, 320, 192, 128, 64)  # TMA is fastest where a row is a multiple of 128 bytes.
# The last iteration's multiplication overlaps no copy. A loop needs this many to keep that cost small.
MIN_STEPS = 8

ALL_SHARED_BYTES = 224 << 10  # This is a multiprocessor's shared memory, less some room for barriers and alignment.
# A block with at most this many tokens keeps to one of the two smaller budgets below. Others need all of the memory.
FEW_TOKENS = 16
# Both budgets are over half of the shared memory on purpose. Otherwise two blocks could be placed on one
# multiprocessor, and each would run at half speed.
SHARED_BYTES = 200 << 10
# The short projections just before and after attention overlap with it, so they leave room for one of its blocks.
SHARED_BYTES_BESIDE_ATTENTION = 140 << 10
MAX_SHORT_BLOCK_BYTES = 512 << 10  # A projection is short if a block's weights would take at most this in bfloat16.


class Tiling(NamedTuple):
    tokens: int  # The number of tokens that a block takes.
    features: int  # The number of weight rows in each of a block's runs.
    stage_inputs: int  # The number of inputs from each part that one stage holds.
    stages: int
    parts: int  # The number of parts of the input axis. It affects rounding.
    groups: int  # Each group of a block has its own features and stages, as if it were a block by itself.
    splits_inputs: bool = False  # If set, the groups have the same features, and each takes a share of the inputs.


def choose_tiling(
    tokens: int,
    outputs: int,
    projection: Projection,
    runs: int,
    widths: Sequence[int],
    *,
    has_norm: bool,
    is_invariant: bool,
) -> Tiling:
    """Chooses the tiling for `outputs` rows of the weight, of which each block takes `runs` runs.

    `widths` are the run lengths that the caller allows. The one chosen gives the busiest multiprocessor the fewest rows
    of weights and tokens to multiply. Stages are then made as large as possible, provided that three fit in shared
    memory and the loop has `MIN_STEPS` iterations.
    """
    weight = projection.weight
    inputs, is_fp8 = projection.shape[1], projection.is_fp8
    block_tokens = max(size for size in range(8, 65, 8) if tokens % size == 0)
    if projection.packing is not None:
        allows_groups = not is_invariant and tokens <= FEW_TOKENS
        weight_rows = tokens // block_tokens * outputs
        return _packed_tiling(block_tokens, weight_rows, projection, runs, widths, has_norm, allows_groups)
    parts = 2 if is_fp8 and not has_norm and inputs % 256 == 0 else 1
    if parts == 2 and outputs > ROWS * MULTIPROCESSORS and ROWS // runs in widths:
        # Such a weight has blocks enough without parts. They are small, so that a multiprocessor holds five at once.
        return Tiling(block_tokens, ROWS // runs, stage_inputs=256, stages=min(2, inputs // 256), parts=1, groups=1)
    # A multiprocessor widens FP8 only twice as fast as its share of the memory's bandwidth delivers it. So when a few
    # get one block more than the rest, they finish much later. Smaller blocks divide the work more evenly.
    is_limited_by_widening = is_fp8 and tokens <= FEW_TOKENS
    can_use_four_parts = not is_invariant and parts == 2 and runs == 1 and inputs % 1024 == 0 and 16 in widths
    share = outputs / 32 / MULTIPROCESSORS  # of blocks with two parts, for each multiprocessor
    if is_limited_by_widening and can_use_four_parts and (share <= 0.5 or 1 < share <= 1.5):
        return Tiling(tokens, features=16, stage_inputs=256, stages=min(2, inputs // 1024), parts=4, groups=1)
    widths = [n for n in widths if (parts * runs * n in QUANTIZED_WIDTHS if is_fp8 else runs * n <= MAX_WIDTH)]
    if projection.scale_block is not None:  # A run must lie within one row of a grid of scales.
        widths = [n for n in widths if projection.scale_block[0] % n == 0]

    def num_blocks(features: int) -> int:
        return tokens // block_tokens * outputs // (runs * features)

    features = min(widths, key=lambda n: math.ceil(num_blocks(n) / MULTIPROCESSORS) * (runs * n + ROWS))
    # Two FP8 blocks can share a multiprocessor, because one widens its weights while the other multiplies.
    rounds = num_blocks(features) / MULTIPROCESSORS
    if is_limited_by_widening and 2 < rounds <= 2.25 and parts == 1 and features // 2 in widths:
        return Tiling(tokens, features // 2, stage_inputs=128, stages=min(3, inputs // 128), parts=1, groups=1)
    resident_blocks = 2 if is_fp8 and rounds > 1 else 1
    budget = ALL_SHARED_BYTES // resident_blocks - has_norm * 2 * inputs  # The norm's gain is in shared memory too.
    if block_tokens <= FEW_TOKENS and rounds > 0.5:  # With fewer blocks, other kernels find idle multiprocessors.
        is_short = 2 * runs * features * inputs <= MAX_SHORT_BLOCK_BYTES
        budget = min(budget, (SHARED_BYTES_BESIDE_ATTENTION if is_short else SHARED_BYTES) // resident_blocks)

    def stages_that_fit(stage_inputs: int) -> int:
        return budget // (parts * stage_inputs * (runs * features * weight.dtype.itemsize + 2 * block_tokens))

    fp8_sizes = [n for n in (512, 256, 128) if n * parts * runs * features <= MAX_FP8_WEIGHTS_PER_STAGE]
    sizes = [n for n in (fp8_sizes if is_fp8 else STAGE_INPUTS) if inputs % (parts * n) == 0]
    # Where widening is the limit, an iteration's fixed cost matters more than a third stage.
    fitting = [n for n in sizes if stages_that_fit(n) >= (2 if is_limited_by_widening and n == 256 else 3)]
    stage_inputs = next((n for n in fitting if n * MIN_STEPS <= inputs), sizes[-1])
    stages = min(inputs // parts // stage_inputs, MAX_STAGES, max(2, stages_that_fit(stage_inputs)))
    return Tiling(block_tokens, features, stage_inputs, stages, parts, groups=1)


def _packed_tiling(
    tokens: int,
    rows: int,
    projection: Projection,
    runs: int,
    widths: Sequence[int],
    has_norm: bool,
    allows_groups: bool,
) -> Tiling:
    """The tiling for a 4-bit weight. Each block takes `tokens` tokens, and all together take `rows` rows of the weight.

    With few tokens, a narrow weight has too few rows to give each multiprocessor several groups, so they split its
    inputs. Cutting it into parts instead would read more bytes of tokens than of weights.
    """
    assert projection.packing is not None
    inputs, has_few_tokens = projection.shape[1], tokens <= FEW_TOKENS
    most_resident = PACKED_GROUPS if has_few_tokens else 2
    allowed = [runs * n for n in widths if runs * n in QUANTIZED_WIDTHS]
    width = min(allowed) if rows <= ROWS * MULTIPROCESSORS * (most_resident if has_few_tokens else 1) else max(allowed)
    rounds = math.ceil(rows / width / MULTIPROCESSORS)
    # With this many rows, three groups to a block would leave a third of the multiprocessors idle. Five smaller groups
    # leave fewer idle, but have room only for few tokens, few scales and a short gain.
    five_fit = tokens == 8 and projection.packing.group_size % 128 == inputs % 256 == 0 and inputs <= 8192
    if allows_groups and five_fit and 4 < rows / ROWS / MULTIPROCESSORS <= 5:
        return Tiling(tokens, ROWS // runs, stage_inputs=256, stages=min(2, inputs // 256), parts=1, groups=5)
    splits = 1
    if allows_groups and rounds == 1 and not has_norm:
        splits = max((n for n in range(2, PACKED_GROUPS + 2) if inputs % (n * 256) == 0), default=1)
    groups = splits * rounds if allows_groups and rounds <= PACKED_GROUPS else 1
    budget = ALL_SHARED_BYTES // (splits * min(rounds, most_resident)) - has_norm * 2 * inputs
    most_weights = MAX_PACKED_WEIGHTS_PER_STAGE // (2 if groups > PACKED_GROUPS else 1)
    most_weights = min(most_weights, MAX_SCALES_PER_STAGE * projection.packing.group_size)

    def stages_that_fit(stage_inputs: int) -> int:
        return budget // (stage_inputs * (width // 2 + 2 * tokens))

    sizes = [n for n in PACKED_STAGE_INPUTS if inputs % (splits * n) == 0 and n * width <= most_weights]
    sizes = [n for n in sizes if n <= 320 or n * MIN_STEPS <= inputs // splits]
    stage_inputs = next((n for n in sizes if stages_that_fit(n) >= 3), sizes[-1])
    stages = min(inputs // splits // stage_inputs, MAX_STAGES, max(2, stages_that_fit(stage_inputs)))
    return Tiling(tokens, width // runs, stage_inputs, stages, parts=1, groups=groups, splits_inputs=splits > 1)
