"""Turning an image file into pixels on the CPU, and pixels into a crop."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from streamshard.decode.decoder import Encoded
from streamshard.decode.framing import Crop, check_pixels
from streamshard.errors import InputError
from streamshard.inputs.images import open_image, transpose_of

Pixels = NDArray[np.uint8]  # [height, width, 3]


def read_pixels(file: Encoded) -> Pixels:
    """Any image as it is shown: upright, in RGB with 8 bits, and on white where it is transparent."""
    from PIL import Image

    image = open_image(file)
    check_pixels(image.height, image.width)
    image.load()
    if transpose := transpose_of(image):
        image = image.transpose(Image.Transpose[transpose])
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
