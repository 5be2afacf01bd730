"""JPEGs that cost what photos cost to decode, and the decoding that the peers run on them."""

import io
import math
from functools import cache
from random import Random
from typing import Any

import numpy as np
from PIL import Image

CROP = 224
_SIZES = [(500, 375), (375, 500), (500, 333), (500, 500)]
_DETAIL = [(64, 42.0), (16, 22.0), (4, 13.0), (1, 11.3)]  # Noise with a grain of so many pixels, and its strength.


@cache
def photo(seed: int, enlarged: int = 1) -> bytes:
    """Like a photo, it has large patches of colour, and fainter detail at each finer grain."""
    random = np.random.default_rng(seed)
    width, height = (side * enlarged for side in _SIZES[seed % len(_SIZES)])
    pixels = np.full((height, width, 3), 128, np.float32)
    for grain, strength in _DETAIL:
        for channels in [slice(None)] if grain < 16 else [slice(one, one + 1) for one in range(3)]:
            noise = Image.fromarray(random.standard_normal((height // grain, width // grain), np.float32))
            pixels[..., channels] += strength * np.asarray(noise.resize((width, height)))[..., None]
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()


def random_crop(width: int, height: int, seed: int) -> tuple[tuple[int, int, int, int], bool]:
    """The box of torchvision's `RandomResizedCrop`, and whether to flip it."""
    random = Random(seed)
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return (left, top, left + across, top + down), random.random() < 0.5
    return (0, 0, width, height), False


def cropped(jpeg: bytes, seed: int) -> np.ndarray:
    """A random crop of `CROP` pixels, by Pillow."""
    image = Image.open(io.BytesIO(jpeg))
    box, flip = random_crop(*image.size, seed)
    image = image.crop(box).resize((CROP, CROP), Image.Resampling.BILINEAR)
    return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image)


def decode_photo(sample: dict[str, Any]) -> dict[str, Any]:
    return {"id": sample["id"], "label": sample["label"], "pixels": cropped(sample["data"], int(sample["id"]))}
