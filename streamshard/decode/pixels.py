"""Turning an image file into pixels on the CPU, and pixels into a crop."""

from __future__ import annotations

import io
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.decode.decoder import Encoded
from streamshard.decode.framing import MOST_PIXELS, Crop, check_pixels
from streamshard.errors import InputError

Pixels = NDArray[np.uint8]  # [height, width, 3]
# Pillow knows more formats, but reads some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000", "ICO", "QOI")
_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def turn_of(image: Any) -> str | None:
    """Pillow's name for the turn that sets an image upright. Metadata that cannot be read asks for none."""
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return None


def read_pixels(file: Encoded) -> Pixels:
    """Any image as it is shown: upright, in RGB with 8 bits, and on white where it is transparent."""
    from PIL import Image, UnidentifiedImageError

    Image.init()
    try:
        image: Any = Image.open(io.BytesIO(file), formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        raise InputError(f"it is no image in a known format, and starts with {bytes(file[:12])!r}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"it has more pixels than the limit of {MOST_PIXELS:,}") from None
    check_pixels(image.height, image.width)
    image.load()
    if turn := turn_of(image):
        image = image.transpose(Image.Transpose[turn])
    if image.mode == "F":
        raise InputError("its pixels are floats, which have no known range")
    if image.mode.startswith("I"):  # Pillow would clip these 16 bits to 255.
        grey = (np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8)
        return np.dstack([grey] * 3)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def write_crop(pixels: Pixels, crop: Crop, out: NDArray[np.uint8]) -> None:
    """Scales a crop with Pillow's antialiased bilinear filter, into `out`, which is [3, height, width]."""
    import torch

    source = np.ascontiguousarray(pixels[crop.source.slices]).transpose(2, 0, 1)
    if source.shape[1:] != crop.scaled:
        # With the channels last in memory, torch has a vectorized kernel for uint8 that needs no threads.
        given = torch.from_numpy(source)[None]
        sides = zip(crop.scaled, source.shape[1:], crop.spare, strict=True)
        # Unlike a size, factors can leave out a part of a pixel. torch rounds the size that they give down.
        factors = [(scaled + 1e-9) / (side - spare) for scaled, side, spare in sides]
        source = torch.nn.functional.interpolate(given, None, factors, "bilinear", antialias=True).numpy()[0]
    rows, columns = crop.window.slices
    result = source[:, rows, columns]
    out[...] = result[..., ::-1] if crop.flip else result
