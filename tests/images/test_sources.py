"""The forms that an image may take, and the ones that are refused."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from jaxspec.images import sources
from jaxspec.images.sources import decode_as_rgb, open_image
from tests.images.pictures import data_url, encoded, picture

PICTURE = picture(2, 3)


def pixels_of(source, folder=""):
    return np.asarray(decode_as_rgb("the image", open_image("the image", source, str(folder))))


def png_claiming(width, height):
    """A small file whose header claims this size."""
    data = encoded(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.fixture
def folder(tmp_path):
    """An allowed folder, beside one whose name starts alike."""
    for name in ("media", "media-private"):
        (tmp_path / name).mkdir()
        PICTURE.save(tmp_path / name / "a b.png")
    (tmp_path / "media" / "link.png").symlink_to(tmp_path / "media-private" / "a b.png")
    return tmp_path / "media"


def test_every_form_gives_the_same_pixels(folder):
    path, data = folder / "a b.png", encoded(PICTURE)
    for source in (PICTURE, data, bytearray(data), encoded(PICTURE, "BMP"), data_url(PICTURE), path, path.as_uri()):
        np.testing.assert_array_equal(pixels_of(source, folder), PICTURE)


def test_an_image_is_turned_upright_and_put_on_white():
    exif = Image.Exif()
    exif[0x0112] = 6  # The orientation: turn it clockwise.
    np.testing.assert_array_equal(pixels_of(encoded(PICTURE, exif=exif)), PICTURE.rotate(-90, expand=True))
    assert (pixels_of(encoded(Image.new("RGBA", (2, 2), (1, 2, 3, 0)))) == 255).all()


@pytest.mark.parametrize("mode", ["L", "P", "CMYK", "I;16"])
def test_gray_stays_gray_in_any_mode(mode):
    gray = (
        Image.new("I;16", (2, 2), 102 * 257) if mode == "I;16" else Image.new("RGB", (2, 2), (102,) * 3).convert(mode)
    )
    assert pixels_of(gray)[0, 0].tolist() == [102] * 3


def test_no_file_is_read_without_an_allowed_folder(folder):
    with pytest.raises(ValueError, match="no file is read unless allowed_local_media_path is set"):
        pixels_of(folder / "a b.png")


@pytest.mark.parametrize("name", ["../media-private/a b.png", "link.png", "missing.png", ".", "a\0.png", "a" * 5000])
def test_only_files_inside_the_allowed_folder_are_read(folder, name):
    with pytest.raises(ValueError, match="must be a readable file under allowed_local_media_path"):
        pixels_of(f"{folder}/{name}", folder)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("https://example.invalid/a.png", "never fetches"),
        (" HTTP://example.invalid/a.png", "never fetches"),
        ("file://example.invalid/a.png", "never fetches"),
        ("data:video/mp4;base64,AAAA", "video is not supported"),
        ("data:image/png,plain", "a data URL of the form"),
        ("data:image/png;base64,é", "base64 is damaged"),
        (b"words", "not an image"),
        (encoded(PICTURE, "TIFF"), "not an image in one of the formats"),
        (encoded(PICTURE)[:100], "cannot be decoded"),
        (np.zeros((4, 4, 3)), "must be a PIL image"),
        (None, "must be a PIL image"),
        (Image.new("RGB", (0, 4)), "needs at least one"),
        (Image.new("RGB", (201, 1)), "at most 200 times"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_usable_image_is_refused(source, cause):
    with pytest.raises(ValueError, match=f"the image .*{cause}"):
        pixels_of(source)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8193, 10_000, 100_000])
def test_too_many_pixels_are_refused_before_decoding(side, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(ValueError, match="the limit is 67,108,864"):
        pixels_of(png_claiming(side, side))


def test_too_many_bytes_are_refused(folder, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 50)
    for source in (encoded(PICTURE), data_url(PICTURE), folder / "a b.png"):
        with pytest.raises(ValueError, match="larger than the limit"):
            pixels_of(source, folder)
