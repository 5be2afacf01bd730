"""Opening the bytes of an image with Pillow, and telling its size without decoding it."""

from __future__ import annotations

import io
import struct
from typing import Any

from streamshard.errors import InputError, SettingsError

MOST_PIXELS = 80_000_000  # Of an image, or of a video's frame.
# Pillow knows more formats, but reads some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000", "ICO", "QOI")
_TIFF_WIDTH = 0x0100
_TIFF_HEIGHT = 0x0101
_ORIENTATION = 0x0112
_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SIDEWAYS = [_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)]
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


def open_image(file: bytes | memoryview) -> Any:
    """Pillow's image, of which only the header has been read."""
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError as error:
        raise SettingsError(f"Reading images needs Pillow ({error}): pip install 'streamshard[images]'") from error

    Image.init()
    try:
        return Image.open(io.BytesIO(file), formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        raise InputError(f"it is no image in a known format, and starts with {bytes(file[:12])!r}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"it has more pixels than the limit of {MOST_PIXELS:,}") from None


def transpose_of(image: Any) -> str | None:
    """Pillow's name for the transpose that sets an image upright. Metadata that cannot be read asks for none."""
    try:
        return _TRANSPOSES.get(image.getexif().get(_ORIENTATION))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return None


def shown_size(file: bytes) -> tuple[int, int]:
    """An image's width and height once it is upright."""
    image = open_image(file)
    width, height = image.size
    if image.format == "TIFF":  # Some releases of Pillow have already turned its size.
        width, height = image.tag_v2[_TIFF_WIDTH], image.tag_v2[_TIFF_HEIGHT]
    if image.format == "PNG" and not any(name in file for name in _PNG_METADATA):
        return width, height  # Pillow would decode all the pixels to look for EXIF behind them.
    return (height, width) if transpose_of(image) in _SIDEWAYS else (width, height)
