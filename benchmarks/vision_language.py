"""The vision-language section: packed chats with images, beside the processor as a stock DataLoader's collator."""

import functools
import io
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.files import Files
from benchmarks.report import markdown_table
from benchmarks.rounds import medians

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LONGEST_EDGE = 1024  # Half of the model's own, which keeps the run short.
CHATS, BATCH_SIZE, ROWS, ROW = 48, 8, 2, 2048
OURS, STOCK = f"streamshard, `pack={ROW}, batch_size={ROWS}`", f"the processor as collator, `batch_size={BATCH_SIZE}`"


def vision_language_table(rounds: int, files: Files) -> str:
    folder = files.written("vision-language", "streamshard", _write)
    results = medians([OURS, STOCK], rounds, lambda way: _measure(way, folder))
    rows = [
        [way, f"{one['padding']:.1%}", f"{one['tiles']:.0f}", f"{one['real']:.0f}", f"{one['rate']:.1f}"]
        for way, one in results.items()
    ]
    header = ["batches", "padding among tokens", "tiles delivered", "of them real", "chats a second"]
    caption = f"{CHATS} chats with one to three images, scaled to {LONGEST_EDGE} pixels. 0 workers. Rounds: {rounds}."
    return f"{caption}\n\n{markdown_table(header, rows)}"


def _chats() -> list[dict[str, Any]]:
    from PIL import Image

    random = np.random.default_rng(0)
    chats = []
    for count in random.choice([1, 1, 1, 2, 3], CHATS):
        images = []
        for height in random.choice([240, 480], count):
            colours = Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8))
            colours.resize((640, int(height))).save(file := io.BytesIO(), "JPEG")
            images.append(file.getvalue())
        question = [*[{"type": "image"}] * count, {"type": "text", "text": "What is this?"}]
        answer = [{"type": "text", "text": "Some colours. " * int(random.integers(2, 60))}]
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        chats.append({"messages": turns, "images": images})
    return chats


def _write(folder: Path) -> None:
    from transformers import AutoProcessor

    import streamshard as ss

    processor = AutoProcessor.from_pretrained(MODEL, size={"longest_edge": LONGEST_EDGE})
    processor.save_pretrained(folder / "processor")
    ss.convert(_chats(), folder / "chats", chat="messages", processor=folder / "processor", workers=0)


def _collate(processor: Any, chats: list[dict[str, Any]]) -> Any:
    from PIL import Image

    texts = [processor.apply_chat_template(chat["messages"]) for chat in chats]
    images = [[Image.open(io.BytesIO(file)) for file in chat["images"]] for chat in chats]
    return processor(text=texts, images=images, padding=True, return_tensors="pt")


def _measure(way: str, folder: Path) -> dict[str, float]:
    from torch.utils.data import DataLoader
    from transformers import AutoProcessor

    import streamshard as ss

    processor = AutoProcessor.from_pretrained(folder / "processor")
    source = ss.open(folder / "chats")
    batches: Iterable[Any]
    if way == OURS:
        transform = ss.transforms.causal_lm(processor=processor)
        batches = ss.Loader(ss.Dataset(source, batch_size=ROWS, pack=ROW, transform=transform), num_workers=0)
    else:
        chats: Any = _chats()
        batches = DataLoader(chats, BATCH_SIZE, collate_fn=functools.partial(_collate, processor))
    slots = tiles = real = 0
    started = time.perf_counter()
    for batch in batches:
        is_real = batch["pixel_values"][..., :8, :8].flatten(2).any(2)  # A tile of padding is all zeros.
        slots += batch["input_ids"].numel()
        tiles += is_real.numel()
        real += int(is_real.sum())
    rate = CHATS / (time.perf_counter() - started)
    return {"padding": 1 - int(source.lengths.sum()) / slots, "tiles": tiles, "real": real, "rate": rate}
