"""Plain files in a stock DataLoader, decoded by libjpeg-turbo and scaled by torch, as torchvision does it."""

from collections.abc import Iterable
from typing import Any

import simplejpeg
import torch
from torch.utils.data import DataLoader

from benchmarks.loaders.files import Photos, write  # noqa: F401
from benchmarks.photos import CROP, random_crop
from benchmarks.workloads import Workload


class Crops(Photos):
    def __getitem__(self, position: int) -> dict[str, Any]:
        sample = super().__getitem__(position)
        pixels = torch.from_numpy(simplejpeg.decode_jpeg(sample.pop("data")))
        (left, top, right, bottom), flip = random_crop(pixels.shape[1], len(pixels), sample["id"])
        box = pixels[top:bottom, left:right].contiguous()[None].permute(0, 3, 1, 2)
        scaled = torch.nn.functional.interpolate(box, CROP, mode="bilinear", antialias=True)[0].permute(1, 2, 0)
        return sample | {"pixels": scaled.flip(1) if flip else scaled}


def batches(workload: Workload, folder: str, workers: int) -> Iterable[dict[str, Any]]:
    return DataLoader(Crops(folder), workload.batch_size, True, num_workers=workers)
