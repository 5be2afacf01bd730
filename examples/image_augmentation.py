"""An image job: files are stored as they are, and decoded and cropped at random while the model trains.

python examples/image_augmentation.py [FOLDER]    (a subfolder for each class; by default, made-up stripes)
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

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


def normalize(batch: dict) -> dict:
    return {"image": batch["data"] / 127.5 - 1, "label": batch["label"]}


def main(folder: str | Path, url: Path) -> None:
    ss.convert(folder, url)
    source = ss.open(url)
    # Crops follow from the position, so they are new in each epoch and the same after a resume.
    crops = ss.decode.Image(SIDE, crop="random", scale=(0.4, 1), flip=True)
    dataset = ss.Dataset(source, batch_size=16, seed=7, decode={"data": crops}, transform=normalize)
    loader = ss.Loader(dataset)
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
