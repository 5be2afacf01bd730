"""JPEGs that cost what photos cost to decode, and the decoding that every loader runs on them."""

import io
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

CROP = 224
_SIZES = [(500, 375), (375, 500), (500, 333), (500, 500)]
_DETAIL = [(64, 42.0), (16, 22.0), (4, 13.0), (1, 11.3)]  # Noise with a grain of so many pixels, and its strength.


@cache
def photo(seed: int) -> bytes:
    """Like a photo, it has large patches of colour, and fainter detail at each finer grain."""
    random = np.random.default_rng(seed)
    width, height = _SIZES[seed % len(_SIZES)]
    pixels = np.full((height, width, 3), 128, np.float32)
    for grain, strength in _DETAIL:
        for channels in [slice(None)] if grain < 16 else [slice(one, one + 1) for one in range(3)]:
            noise = Image.fromarray(random.standard_normal((height // grain, width // grain), np.float32))
            pixels[..., channels] += strength * np.asarray(noise.resize((width, height)))[..., None]
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()


def cropped(jpeg: bytes) -> np.ndarray:
    """The middle square, scaled to `CROP` pixels."""
    image = Image.open(io.BytesIO(jpeg)).convert("RGB")
    side = min(image.size) * 7 // 8
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return np.asarray(image.resize((CROP, CROP), Image.Resampling.BILINEAR, (left, top, left + side, top + side)))


def decode_photo(sample: dict[str, Any]) -> dict[str, Any]:
    return {"id": sample["id"], "label": sample["label"], "pixels": cropped(sample["data"])}
