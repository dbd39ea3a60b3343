"""The vision tower, which turns an image into embeddings that take the place of its tokens' own."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxspec import checks
from jaxspec.layers.config import DecoderConfig
from jaxspec.layers.vision import Grid, embed_patches, merge_patches, vision_block
from jaxspec.layers.vocabulary import embed
from jaxspec.models.published import MAX_LAYERS, Json, size
from jaxspec.specs.token_batch import Flat, TokenBatch
from jaxspec.specs.weights import Weights, WeightSpec, stored_as
from jaxspec_kernels import Kernels
from jaxspec_kernels.qkv import Rotation

TOWER_PREFIX, PUBLISHED_PREFIX = "vision.", "model.visual."

# What transformers assumes for a missing key.
_DEFAULTS: Json = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}


@dataclass(frozen=True, kw_only=True)
class VisionTower:
    """Native checkpoints store these fields, so their names must never change."""

    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    output_size: int
    patch_size: int  # in pixels a side
    merge_size: int  # a token is a square of this many patches a side
    frames: int  # of video in one patch
    table_side: int  # of the square table of position embeddings
    rope_theta: float
    image_token_id: int
    # How many of the language model's RoPE frequencies follow a token's row, and its column.
    row_frequencies: int
    column_frequencies: int

    def weights(self) -> list[WeightSpec]:
        """None of them counts as a projection, so they are never quantized or split among devices."""
        hidden, inner, merged = self.hidden_size, self.intermediate_size, self.merge_size**2 * self.hidden_size
        specs = [
            *_with_bias("input.patches", "patch_embed.proj", hidden, 3, self.frames, self.patch_size, self.patch_size),
            _with_bias("input.positions", "pos_embed", self.table_side**2, hidden)[0],
            *_with_bias("merger.norm", "merger.norm", hidden),
            *_with_bias("merger.up", "merger.linear_fc1", merged, merged),
            *_with_bias("merger.down", "merger.linear_fc2", self.output_size, merged),
        ]
        for block in (f"blocks.{index}" for index in range(self.num_layers)):
            specs += [
                *_with_bias(f"{block}.attention_norm", f"{block}.norm1", hidden),
                *_with_bias(f"{block}.qkv", f"{block}.attn.qkv", 3 * hidden, hidden),
                *_with_bias(f"{block}.out", f"{block}.attn.proj", hidden, hidden),
                *_with_bias(f"{block}.mlp_norm", f"{block}.norm2", hidden),
                *_with_bias(f"{block}.up", f"{block}.mlp.linear_fc1", inner, hidden),
                *_with_bias(f"{block}.down", f"{block}.mlp.linear_fc2", hidden, inner),
            ]
        return specs

    def embed(self, weights: Weights, patches: np.ndarray, rows: int, columns: int) -> Float[Array, "tokens outputs"]:
        """Launches the tower for an image of `rows` x `columns` tokens. `patches` may end with padding."""

        def part(name: str) -> Weights:
            prefix = f"{TOWER_PREFIX}{name}."
            return {key.removeprefix(prefix): array for key, array in weights.items() if key.startswith(prefix)}

        merge, head_dim = self.merge_size, self.hidden_size // self.num_heads
        grid = Grid(jnp.int32(rows * merge), jnp.int32(columns * merge))
        x, rotation = embed_patches(part("input"), patches, grid, merge, head_dim, self.rope_theta)
        for index in range(self.num_layers):
            x = vision_block(part(f"blocks.{index}"), x, rotation, grid, self.num_heads)
        return merge_patches(part("merger"), x, merge)

    def text_rotation(self, text: DecoderConfig, positions: Int[Array, "tokens 3"]) -> Rotation:
        """The language model's M-RoPE. Its frequencies take turns in following a token's time, row and column."""
        by_axis = text.rotation(positions)
        turn, axis = np.divmod(np.arange(by_axis.cos.shape[-1]), 3)
        is_row, is_column = (axis == 1) & (turn < self.row_frequencies), (axis == 2) & (turn < self.column_frequencies)
        return Rotation(*(jnp.where(is_row, x[:, 1], jnp.where(is_column, x[:, 2], x[:, 0])) for x in by_axis))


def embed_and_rotate(
    text: DecoderConfig, tower: VisionTower | None, weights: Weights, batch: TokenBatch, kernels: Kernels
) -> tuple[Flat, Rotation]:
    """The input of a language model's first layer, and the RoPE of all its layers."""
    x = embed(weights, batch.flatten(batch.tokens, kernels))
    if batch.images is not None:
        is_image, embeddings = (batch.flatten(part, kernels) for part in batch.images)
        x = jnp.where(is_image[:, None], embeddings, x)
    if tower is None or batch.rope_shifts is None:
        return x, text.rotation(batch.flatten(batch.positions, kernels))
    positions = jnp.broadcast_to(batch.positions[..., None] + batch.rope_shifts, (*batch.tokens.shape, 3))
    return x, tower.text_rotation(text, batch.flatten(positions, kernels))


def parse_tower(whole: Json, text: DecoderConfig, text_rope: Json) -> VisionTower:
    """Reads a published config.json with a `vision_config`, and refuses what `VisionTower` would compute wrongly."""
    if not isinstance(whole["vision_config"], dict):
        checks.refuse("vision_config", "an object", whole["vision_config"])
    raw = _DEFAULTS | whole["vision_config"]
    rope = raw.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        checks.refuse("rope_parameters in vision_config", "an object", rope)
    fixed = {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "deepstack_visual_indexes": [], "rope_type": "axial"}
    for key, value in (fixed | {"out_hidden_size": text.hidden_size}).items():
        if (given := (raw | rope).get(key)) not in (None, value):
            checks.refuse(f"{key} in vision_config", repr(value), given)
    if size(raw, "hidden_size") % (4 * size(raw, "num_heads")):
        checks.refuse("hidden_size in vision_config", "a multiple of 4 * num_heads", raw["hidden_size"])
    table_side = math.isqrt(size(raw, "num_position_embeddings"))
    if table_side**2 != raw["num_position_embeddings"]:
        checks.refuse("num_position_embeddings", "a square number", raw["num_position_embeddings"])
    if text_rope.get("mrope_interleaved") not in (None, True):
        checks.refuse("mrope_interleaved", "true", text_rope["mrope_interleaved"])
    sections = checks.items("mrope_section", text_rope.get("mrope_section", [11, 11, 10]), "sizes")
    if len(sections) != 3:
        checks.refuse("mrope_section", "three sizes", sections)
    return VisionTower(
        num_layers=checks.integer("depth in vision_config", raw["depth"], 1, MAX_LAYERS),
        hidden_size=size(raw, "hidden_size"),
        intermediate_size=size(raw, "intermediate_size"),
        num_heads=size(raw, "num_heads"),
        output_size=text.hidden_size,
        patch_size=size(raw, "patch_size"),
        merge_size=size(raw, "spatial_merge_size"),
        frames=size(raw, "temporal_patch_size"),
        table_side=table_side,
        rope_theta=checks.number("rope_theta in vision_config", rope.get("rope_theta", 1e4), 1, 1e30, exclude_low=True),
        image_token_id=checks.integer("image_token_id", whole.get("image_token_id", 248056), 1, 2**28),
        row_frequencies=checks.integer("each of mrope_section", sections[1], 1),
        column_frequencies=checks.integer("each of mrope_section", sections[2], 1),
    )


def _with_bias(name: str, published_module: str, *shape: int) -> list[WeightSpec]:
    """A matrix, or the gain of a norm, and its bias."""
    name, module = TOWER_PREFIX + name, PUBLISHED_PREFIX + published_module
    return [
        stored_as(f"{name}.weight", f"{module}.weight", shape, "normal" if len(shape) > 1 else "ones"),
        stored_as(f"{name}.bias", f"{module}.bias", shape[:1], "zeros"),
    ]
