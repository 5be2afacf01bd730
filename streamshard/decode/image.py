"""The decoder of images."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from streamshard.batching.allocation import empty
from streamshard.decode.decoder import Column, Decoder
from streamshard.decode.framing import DEFAULT_RATIO, DEFAULT_SCALE, Framing, Size
from streamshard.decode.jpeg import ordinary_header, read_jpeg
from streamshard.decode.pixels import read_pixels, write_crop


class Image(Decoder):
    """Decodes images of any usual format to uint8 RGB, as `[batch, 3, height, width]`.

    Args:
        size: A side, a height and a width, or a dict of those by the value of the Dataset's `group_by`.
        crop: "center" scales the image to cover `size`, and takes the middle. "random" is torchvision's
            `RandomResizedCrop`. None stretches the whole image.
        resize: With "center", the short side of the scaled image, such as 256 for a `size` of 224.
        flip: Whether half of the images are mirrored.
        scale: With "random", the least and the most of the image's area that a crop takes.
        ratio: With "random", the least and the most that a crop's width is over its height.

    Example:
        ss.Dataset(url, batch_size=256, decode={"data": ss.decode.Image(224, crop="random", flip=True)})
    """

    extra = "images"
    libraries = ("PIL", "simplejpeg")
    takes_lists = True
    slow_imports = ("torch",)

    def __init__(
        self,
        size: Size | Mapping[Any, Size],
        crop: Literal["center", "random"] | None = "center",
        resize: int | None = None,
        flip: bool = False,
        scale: tuple[float, float] = DEFAULT_SCALE,
        ratio: tuple[float, float] = DEFAULT_RATIO,
    ) -> None:
        self.framing = Framing.of(size, crop, resize, flip, scale, ratio)
        self.groups = self.framing.groups

    def __call__(self, column: Column) -> dict[str, Any]:
        images = empty((len(column.values), 3, *self.framing.size(column.group)), np.dtype(np.uint8))
        column.each(lambda row: self.decode_row(column, row, images[row]))
        images[list(column.failures)] = 0
        return {"": images}

    def decode_row(self, column: Column, row: int, out: NDArray[np.uint8]) -> None:
        """Decodes one image on the CPU."""
        file = column.file(row)
        draws = column.draws[row].tolist()
        size = self.framing.size(column.group)
        if header := ordinary_header(file):
            pixels, crop = read_jpeg(file, header, self.framing.crop(header.height, header.width, size, draws))
        else:
            pixels = read_pixels(file)
            crop = self.framing.crop(len(pixels), pixels.shape[1], size, draws)
        write_crop(pixels, crop, out)
