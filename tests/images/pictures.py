"""Random images, in the forms that users give them."""

import base64
import io

import numpy as np
from PIL import Image

TOKEN_SIDE = 4  # of the tiny model, in pixels


def picture(rows, columns, seed=0):
    """An image of this many tokens."""
    shape = rows * TOKEN_SIDE, columns * TOKEN_SIDE, 3
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def asking_about(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]
