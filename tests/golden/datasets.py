"""How the second release wrote its stored datasets."""

import numpy as np

import streamshard as ss
from tests.datasets import tokens_of, write_samples
from tests.golden.cases import lengths_of

PLANNED_RUNS = ["saved plan, small budget", "saved plan, short rows"]


def talk(n):
    length = lengths_of(n) * (n % 50 != 7)
    return {
        "id": n,
        "label": n // 60,
        "speaker": n * n % 23,
        "lang": ["en", "de", "en", "fr", "日本"][n % 5],
        "tokens": tokens_of(n, length).astype(np.uint16),
        "loss_mask": (n + np.arange(length)) % 3 > 0,
        "frames": np.arange(n, n + 2 * (n % 6), dtype=np.float32).reshape(-1, 2) / 4,
        "image": np.full((1 + n % 3, 1 + n % 2, 2), n, np.uint8),
        "vector": np.array([n, -n, 0.5], np.float16),
        "weight": n / 4 if n % 5 else None,
        "text": "é word" * (n % 4),
        "blob": bytes([n]) * (n % 9),
        "meta": {"good": n % 2 == 0, "tags": ["a"] * (n % 3)},
    }


def count_words(sample):
    return {"words": len(sample["text"].split())}


def write_talks(url):
    """Fields of every kind that batches treat differently, two of them stored apart. Some samples have no tokens."""
    options = {"index": ["label", "speaker"], "apart": ["frames", "blob"], "block_size": 3000, "shard_size": 20_000}
    write_samples(url, map(talk, range(240)), **options)


def write_talks_and_add(url):
    write_talks(url)
    ss.add_fields(url, {"score": [n * 37 % 64 / 64 if n % 11 else None for n in range(240)]}, index=["score"])
    ss.add_fields(url, count_words, reads=["text"], workers=0)
    ss.add_fields(url, index=["lang"], workers=0)


def write_pairs(url):
    """Two stored lengths, and an index field that a budget can bound."""
    samples = (
        {"source": tokens_of(n, lengths_of(n)), "target": tokens_of(n, 1 + n * n % 29), "frames": 10 + n * 31 % 150}
        for n in range(300)
    )
    write_samples(url, samples, length=["source", "target"], index=["frames"], block_size=2000)


def write_novels(url):
    """Documents of thousands of tokens, each larger than a block, among short ones."""
    lengths = [3000 + n * 7919 % 5000 if n % 3 else 5 + n for n in range(33)]
    samples = ({"tokens": 70_000 + 100 * n + np.arange(length) // 90} for n, length in enumerate(lengths))
    write_samples(url, samples, block_size=16_000, shard_size=300_000)


def write_videos(url):
    """Samples so large that they are loaded a few batches at a time."""
    samples = (
        {"tokens": tokens_of(n, 20 + lengths_of(n)), "data": bytes(range(n, n + 100)) * (170 + n * n % 90)}
        for n in range(60)
    )
    write_samples(url, samples, block_size=50_000, shard_size=500_000)


WRITERS = {"talks": write_talks_and_add, "pairs": write_pairs, "novels": write_novels, "videos": write_videos}


def reading(talks):
    """The run whose cursor was taken before the fields were added."""
    return ss.Dataset(talks, max_tokens=256, buffer_size=12_000, seed=5, with_ids=True, rank=1, world_size=2)
