"""Opens an image in any form that a user may give. It never uses the network, and reads files only where allowed."""

import base64
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jaxspec import checks
from jaxspec.config import MAX_IMAGE_PIXELS

MAX_BYTES = 64 * 2**20
MAX_ASPECT_RATIO = 200
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow knows more, but hands some of them to other programs.


def open_image(field: str, source: Any, allowed_folder: str) -> Image.Image:
    """Reads only the header, so that an image past a limit is refused before it is decoded."""
    if isinstance(source, Image.Image):
        image = source
    else:
        data = _read_bytes(field, source, allowed_folder)
        if len(data) > MAX_BYTES:
            raise ValueError(f"{field} is larger than the limit of {MAX_BYTES >> 20} MiB")
        with _naming_decoder_errors(field):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
    size = f"{field} has {image.width} x {image.height} pixels"
    if not 0 < image.width * image.height <= MAX_IMAGE_PIXELS:
        raise ValueError(f"{size}; it needs at least one, and the limit is {MAX_IMAGE_PIXELS:,}")
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"{size}; one side may be at most {MAX_ASPECT_RATIO} times the other")
    return image


def decode_as_rgb(field: str, image: Image.Image) -> Image.Image:
    """Returns a copy of the image as a viewer would show it: upright, and on white where it is transparent."""
    with _naming_decoder_errors(field):
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):  # Pillow would clip 16-bit gray instead of scaling it.
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        if upright.has_transparency_data:
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return upright.convert("RGB")


def _read_bytes(field: str, source: Any, allowed_folder: str) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, os.PathLike):
        return _read_file(field, os.fsdecode(source), allowed_folder)
    if not isinstance(source, str):
        checks.refuse(field, "a PIL image, the bytes of an image file, a data URL or a path", source)
    if source[:5].lower() == "data:":
        return _read_data_url(field, source)
    if local_url := re.match("file://(?:localhost)?(/.*)", source, re.IGNORECASE | re.DOTALL):
        return _read_file(field, url2pathname(local_url[1]), allowed_folder)
    if re.match(r"\s*[a-z][a-z0-9+.-]*://", source, re.IGNORECASE):
        raise ValueError(f"{field} is a web address, and jaxspec never fetches one; send the image as a data URL")
    return _read_file(field, source, allowed_folder)


def _read_data_url(field: str, url: str) -> bytes:
    header, _, payload = url.partition(",")
    if header.lower().startswith("data:video/"):
        raise ValueError(f"{field} is a video, and video is not supported")
    if not header.lower().endswith(";base64"):
        checks.refuse(field, "a data URL of the form data:image/png;base64,...", url)
    try:
        return base64.b64decode("".join(payload.split()), validate=True)
    except ValueError as error:
        raise ValueError(f"{field} is a data URL whose base64 is damaged: {error}") from None


def _read_file(field: str, name: str, allowed_folder: str) -> bytes:
    if not allowed_folder:
        raise ValueError(f"{field} is taken as a path, and no file is read unless allowed_local_media_path is set")
    try:
        path = Path(os.path.realpath(name))  # Neither ".." nor a link can then lead out of the folder.
        if path.is_relative_to(os.path.realpath(allowed_folder)) and path.is_file():
            with path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
    except (OSError, ValueError):
        pass
    # There is one message for every cause, so that a server's clients learn nothing about other files.
    checks.refuse(field, "a readable file under allowed_local_media_path", name)


@contextmanager
def _naming_decoder_errors(field: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(f"{field} is not an image in one of the formats {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"{field} has too many pixels; the limit is {MAX_IMAGE_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise many kinds of exception for a damaged file.
        raise ValueError(f"{field} cannot be decoded: {error}") from error
