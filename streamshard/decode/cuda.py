"""Decoding a batch of images on a GPU. Only `decode_jpegs` needs one, so all the rest is tested without."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from streamshard.decode.decoder import Column, Decoder, Encoded
from streamshard.decode.framing import Crop
from streamshard.decode.image import Image
from streamshard.decode.jpeg import JpegHeader, ordinary_header

if TYPE_CHECKING:
    import torch

_BLOCK = 256
_PIXELS_AT_ONCE = 1 << 27  # Of whole images, which take three bytes each on the device until they are cropped.


def can_decode_on(device: torch.device | None) -> bool:
    """Whether this is a GPU, and the libraries for decoding on it are there."""
    if device is None or device.type != "cuda" or not all(map(importlib.util.find_spec, ("torchcodec", "triton"))):
        return False
    try:
        from torchcodec.decoders import decode_jpeg  # noqa: F401
    except Exception as error:  # It is tied to a release of torch and of CUDA.
        warnings.warn(f"Images are decoded on the CPU, since torchcodec does not load: {error!s:.300}", stacklevel=3)
        return False
    return True


def decode_jpegs(files: Sequence[Encoded], device: torch.device) -> list[torch.Tensor]:
    """Each file as uint8 [3, height, width] on the device, from one call to the GPU's own decoders."""
    import torch
    from torchcodec.decoders import decode_jpeg

    # torch warns of a tensor over memory that it cannot write to.
    writable = [bytearray(file) if memoryview(file).readonly else file for file in files]
    return list(decode_jpeg([torch.frombuffer(file, dtype=torch.uint8) for file in writable], device=device))


class DeviceImage(Decoder):
    """Does the work of an `Image` on a device, in the current stream. What the GPU cannot take goes through the CPU."""

    takes_lists = True

    def __init__(self, image: Image, device: torch.device) -> None:
        self._image = image
        self._device = device
        self.groups = image.groups

    def __call__(self, column: Column) -> dict[str, Any]:
        import torch

        size = self._image.framing.size(column.group)
        images = torch.empty((len(column.values), 3, *size), dtype=torch.uint8, device=self._device)
        left = set(range(len(column.values)))
        for headers in self._plan(column):
            try:
                decoded = decode_jpegs([column.file(row) for row in headers], self._device)
            except torch.cuda.OutOfMemoryError:
                raise
            except RuntimeError:  # One of the files is damaged, and the CPU will tell which.
                continue
            # torchcodec reads EXIF by itself, and may rotate an image whose odd metadata Pillow ignores.
            upright = {
                row: image
                for (row, header), image in zip(headers.items(), decoded, strict=True)
                if image.shape == (3, header.height, header.width)
            }
            crops = {
                row: self._image.framing.crop(image.shape[1], image.shape[2], size, column.draws[row].tolist())
                for row, image in upright.items()
            }
            if crops:
                _resize(list(upright.values()), crops, images)
            left -= crops.keys()
        if rows := sorted(left):
            on_cpu = dict(zip(rows, rest := np.zeros((len(rows), 3, *size), np.uint8), strict=True))
            column.each(lambda row: self._image.decode_row(column, row, on_cpu[row]), rows)
            images[rows] = torch.from_numpy(rest).to(self._device)
        return {"": images}

    def _plan(self, column: Column) -> list[dict[int, JpegHeader]]:
        """The header of each row that the GPU can decode, for one call or, if the images are large, for several."""
        trial = replace(column, threads=1, failures={})  # A file that fails here is left to the CPU.
        calls: list[dict[int, JpegHeader]] = []
        room = 0
        for row, header in trial.each(lambda row: ordinary_header(column.file(row))).items():
            if header and header.channels == 3:
                room -= header.height * header.width
                if room < 0:
                    calls.append({})
                    room = _PIXELS_AT_ONCE - header.height * header.width
                calls[-1][row] = header
        return calls


def _resize(decoded: Sequence[torch.Tensor], crops: dict[int, Crop], out: torch.Tensor) -> None:
    """Crops, scales and flips decoded images on their device, each into the row of `out` that is its key in `crops`."""
    import torch

    from streamshard.decode.resize_kernel import COLUMNS, resize

    table = []
    for image, (row, (source, scaled, window, flip, _)) in zip(decoded, crops.items(), strict=True):
        strides = image.stride()
        address = image.data_ptr() + source.top * strides[1] + source.left * strides[2]
        table.append((address, *strides, source.height, source.width, *scaled, window.top, window.left, flip, row))
    height, width = out.shape[2:]
    grid = len(table), height, -(-width // _BLOCK)
    resize[grid](torch.tensor(table, dtype=torch.int64).to(out.device), out, height, width, COLUMNS, _BLOCK)
    if out.is_cuda:  # The kernel knows the images only by their addresses, so they must outlast it.
        torch.cuda.current_stream(out.device).synchronize()
