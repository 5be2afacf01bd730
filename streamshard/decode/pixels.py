"""Turning an image file into pixels on the CPU, and pixels into a crop."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.decode.decoder import Encoded
from streamshard.decode.framing import MOST_PIXELS, Crop, check_pixels
from streamshard.errors import InputError

Pixels = NDArray[np.uint8]  # [height, width, 3]
# Pillow knows more formats, but reads some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000", "ICO", "QOI")


def read_pixels(file: Encoded) -> Pixels:
    """Any image as it is shown: upright, in RGB with 8 bits, and on white where it is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    try:
        image: Any = Image.open(io.BytesIO(file), formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        raise InputError(f"it is no image in a known format, and starts with {bytes(file[:12])!r}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"it has more pixels than the limit of {MOST_PIXELS:,}") from None
    check_pixels(image.height, image.width)
    ImageOps.exif_transpose(image, in_place=True)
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
        source = torch.nn.functional.interpolate(given, crop.scaled, mode="bilinear", antialias=True).numpy()[0]
    rows, columns = crop.window.slices
    result = source[:, rows, columns]
    out[...] = result[..., ::-1] if crop.flip else result
