"""Runs the vision tower for the images in a prefill, without waiting for it."""

from dataclasses import replace

import cachetools
import jax
import numpy as np

from jaxspec.engine.device.plans import image_spans
from jaxspec.engine.scheduling.batches import Chunk
from jaxspec.engine.scheduling.limits import Limits, image_bucket
from jaxspec.images.placed import PlacedImage
from jaxspec.layers.vision import MAX_SCORES
from jaxspec.models.vision import VisionTower
from jaxspec.specs.weights import Weights
from jaxspec.step.images import stage_image

CACHED_IMAGES = 2  # the embeddings that are kept take as much memory as this many of the largest images

_stage_image = jax.jit(stage_image, donate_argnums=0)


class ImageEncoder:
    """It keeps recent embeddings, since an image may span several passes, and a prompt's samples share it."""

    def __init__(self, tower: VisionTower, limits: Limits) -> None:
        self.tower, self._limits = tower, limits
        capacity = CACHED_IMAGES * image_bucket(limits.max_image_tokens)
        self.recent = cachetools.LRUCache[bytes, jax.Array](capacity, lambda rows: min(len(rows), capacity))

    def stage(self, weights: Weights, staged: jax.Array, chunks: list[Chunk]) -> jax.Array:
        """Writes the embedding of each image token of a prefill at that token's index in the pass."""
        for image, span in image_spans(chunks, self._limits):
            if image.digest not in self.recent:
                self.recent[image.digest] = self._embed(weights, image)
            staged = _stage_image(staged, self.recent[image.digest], np.array(span, np.int32))
        return staged

    def warm_up(self, weights: Weights, staged: jax.Array) -> jax.Array:
        """All blocks share one program, so a tower of one block compiles everything."""
        tower = replace(self.tower, num_layers=1)
        for tokens in {image_bucket(count) for count in range(1, self._limits.max_image_tokens + 1)}:
            patches = np.zeros((tokens * tower.merge_size**2, 3, tower.patch_size, tower.patch_size), np.uint8)
            staged = _stage_image(staged, tower.embed(weights, patches, 1, 1), np.zeros(3, np.int32))
        return staged

    def _embed(self, weights: Weights, image: PlacedImage) -> jax.Array:
        padding = image_bucket(image.end - image.start) * self.tower.merge_size**2 - len(image.patches)
        patches = np.pad(image.patches, [(0, padding), (0, 0), (0, 0), (0, 0)])
        return self.tower.embed(weights, patches, image.rows, image.columns)


def image_bytes(tower: VisionTower, tokens: int, prefill_tokens: int, item_bytes: int) -> int:
    """The memory for the tower's activations on an image of this many tokens, and for the embeddings that are kept."""
    tokens = image_bucket(tokens)
    patches = tokens * tower.merge_size**2
    scores = tower.num_heads * min(patches**2, max(patches, MAX_SCORES))
    activations = patches * (tower.intermediate_size + 4 * tower.hidden_size) + 2 * scores
    return 4 * activations + ((CACHED_IMAGES + 1) * tokens + prefill_tokens) * tower.output_size * item_bytes
