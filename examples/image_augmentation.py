"""An image job: files are stored as they are, and decoded and augmented in the workers.

python examples/image_augmentation.py [FOLDER]    (a subfolder for each class; by default, made-up stripes)
"""

import io
import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

import streamshard as ss

SIDE = 16


def draw_stripes(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for axis, name in enumerate(["across", "down"]):
        (folder / name).mkdir(parents=True)
        for number in range(64):
            shape = rng.integers(20, 40, 2)
            pixels = np.indices(shape)[axis] // 3 % 2 * 200 + rng.integers(0, 50, shape)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


def augment(sample: dict) -> dict:
    """`random` is seeded from the position, so the crops are new in each epoch and the same after a resume."""
    image = Image.open(io.BytesIO(sample["data"])).convert("RGB")
    side = random.uniform(0.6, 1) * min(image.size)
    left, top = (random.uniform(0, size - side) for size in image.size)
    image = image.crop((left, top, left + side, top + side)).resize((SIDE, SIDE))
    image = ImageOps.mirror(image) if random.random() < 0.5 else image
    return {"image": np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1, "label": sample["label"]}


def main(folder: str | Path, url: Path) -> None:
    ss.convert(folder, url)
    source = ss.open(url)
    dataset = ss.Dataset(source, batch_size=16, seed=7, sample_transform=augment)
    loader = ss.Loader(dataset, num_workers=2, persistent_workers=True)
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(16, len(source.classes)))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for epoch in range(4):
        right, brightness = 0, 0.0
        for batch in loader:
            scores = model(batch["image"])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, batch["label"]).backward()
            optimizer.step()
            right += int((scores.argmax(1) == batch["label"]).sum())
            brightness += float(batch["image"].mean()) / len(loader)
        print(json.dumps({"epoch": epoch, "accuracy": right / len(source), "brightness": round(brightness, 4)}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else draw_stripes(Path(scratch, "raw")), Path(scratch, "dataset"))
