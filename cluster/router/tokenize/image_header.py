"""Reads the file in a data URL, and an image's size from the start of that file. No pixel is decoded."""

import binascii
from contextlib import suppress
from io import BytesIO

# Opening another format can cost memory in proportion to the size that the file claims.
FORMATS = ("PNG", "JPEG")
HEADER_BYTES = 128 << 10
SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
Size = tuple[int, int]


def file_in(url: str) -> bytes | None:
    kind, _, data = url.partition(",")
    if kind[:5].lower() == "data:" and kind.endswith(";base64"):
        with suppress(ValueError):
            return binascii.a2b_base64(data)
    return None


def size_of(file: bytes) -> Size | None:
    """The width and height once the image is upright, as vLLM turns it."""
    from PIL import ExifTags, Image  # it comes with vLLM

    exif = Image.Exif()
    try:
        image = Image.open(BytesIO(file[:HEADER_BYTES]), formats=FORMATS)
        exif.load(image.info.get("exif", b""))  # `getexif` would decode a PNG
        sideways = exif.get(ExifTags.Base.Orientation) in SIDEWAYS
    except Exception:  # Pillow raises errors of many kinds for a broken file
        return None
    width, height = image.size
    return (height, width) if sideways else (width, height)
