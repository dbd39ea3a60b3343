"""Checks and resizes a prompt's images, and gives each one its tokens."""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxspec import checks
from jaxspec.config import EngineConfig
from jaxspec.images.placed import PlacedImage
from jaxspec.images.processor_config import read_pixel_bounds
from jaxspec.images.sources import decode_as_rgb, open_image
from jaxspec.models.vision import VisionTower

Sources = dict[str, Any]  # a prompt's images as the user gave them, in order, by the names that errors use


class ImageReader:
    def __init__(self, config: EngineConfig, tower: VisionTower, model_folder: Path) -> None:
        self._config, self._tower = config, tower
        self._token_side = tower.patch_size * tower.merge_size  # in pixels
        self._min_pixels, self._max_pixels = read_pixel_bounds(model_folder, config.mm_processor_kwargs)

    @property
    def max_tokens(self) -> int:
        """The tokens of the largest image. Rounding can give a narrow one a few more."""
        return max(1, self._max_pixels // self._token_side**2)

    def place(self, tokens: list[int], sources: Sources, max_len: int) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """Repeats each placeholder once for each token of its image. All limits are checked before any decoding."""
        placeholder, max_images = self._tower.image_token_id, self._config.max_images
        if len(sources) > max_images:
            raise ValueError(f"the prompt has {len(sources)} images, and limit_mm_per_prompt allows {max_images}")
        indices = [index for index, token in enumerate(tokens) if token == placeholder]
        if len(indices) != len(sources):
            raise ValueError(
                f"the prompt needs one image token (id {placeholder}) for each of its {len(sources)} images, "
                f"and has {len(indices)}"
            )
        folder = self._config.allowed_local_media_path
        opened = {field: open_image(field, source, folder) for field, source in sources.items()}
        length = len(tokens) + sum(math.prod(self.grid(image)) - 1 for image in opened.values())
        if length >= max_len:
            raise ValueError(
                f"the prompt has {length} tokens with its images, which leaves no room within "
                f"max_model_len={max_len}; send smaller images, or set max_pixels in mm_processor_kwargs"
            )

        expanded, images = list(tokens), []
        for index, field in zip(indices, sources, strict=True):
            start = index + len(expanded) - len(tokens)
            images.append(image := self._cut(decode_as_rgb(field, opened.pop(field)), start))
            expanded[start : start + 1] = [placeholder] * (image.end - start)
        return expanded, tuple(images)

    def grid(self, image: Image.Image) -> tuple[int, int]:
        """The rows and columns of tokens: the nearest to the image's own shape whose area is within the bounds."""
        side, area = self._token_side, image.height * image.width
        rows, columns = (round(length / side) for length in (image.height, image.width))
        if rows * columns * side**2 > self._max_pixels:
            shrink = math.sqrt(area / self._max_pixels)
            rows, columns = (max(1, math.floor(length / shrink / side)) for length in (image.height, image.width))
        elif rows * columns * side**2 < self._min_pixels:
            grow = math.sqrt(self._min_pixels / area)
            rows, columns = (math.ceil(length * grow / side) for length in (image.height, image.width))
        return rows, columns

    def _cut(self, image: Image.Image, start: int) -> PlacedImage:
        (rows, columns), merge, side = self.grid(image), self._tower.merge_size, self._tower.patch_size
        resized = image.resize((columns * self._token_side, rows * self._token_side), Image.Resampling.BICUBIC)
        pixels = np.asarray(resized).reshape(rows, merge, side, columns, merge, side, 3)
        patches = pixels.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, side, side)
        digest = hashlib.sha256(f"{rows} {columns} ".encode() + patches.tobytes()).digest()
        return PlacedImage(start, rows, columns, patches, digest)


def sources_in(multi_modal_data: Any) -> Sources:
    """The images of vLLM's `multi_modal_data`, which holds one or a list of them under "image"."""
    if multi_modal_data is None or (isinstance(multi_modal_data, list | tuple) and not multi_modal_data):
        return {}
    if not isinstance(multi_modal_data, Mapping):
        checks.refuse("multi_modal_data", "a dict such as {'image': image}", multi_modal_data)
    given = checks.supported_options("multi_modal_data", multi_modal_data, ["image"], {"video": (), "audio": ()})
    images, field = given.get("image"), "multi_modal_data['image']"
    if isinstance(images, list | tuple):
        return {f"{field}[{index}]": image for index, image in enumerate(images)}
    return {} if images is None else {field: images}
