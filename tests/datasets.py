"""Small datasets, and the comparisons that many tests make on them."""

import fsspec
import numpy as np
import pyarrow as pa
import torch
from fsspec.implementations.local import LocalFileSystem

import streamshard as ss


def long_tailed(count, seed=0, longest=900):
    return np.clip(np.random.default_rng(seed).lognormal(3.5, 1.0, count), 1, longest).astype(np.int64)


def tokens_of(sample, length):
    """The tokens that `write_tokens` gives a sample."""
    return (sample * 7 + np.arange(length) * 13) % 50_000 + 1


def write_tokens(url, lengths, labels=None, first_id=0, **options):
    """Samples with `id`, an indexed `label` (by default 10 sorted classes) and `tokens` of the given lengths."""
    lengths = np.asarray(lengths, np.int64)
    ids = first_id + np.arange(len(lengths))
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    within = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
    flat = (np.repeat(ids, lengths) * 7 + within * 13) % 50_000 + 1
    table = pa.table(
        {
            "id": ids,
            "label": np.arange(len(lengths)) * 10 // max(1, len(lengths)) if labels is None else labels,
            "tokens": pa.ListArray.from_arrays(offsets.astype(np.int32), flat),
        }
    )
    with ss.Writer(url, **{"index": ["label"], **options}) as writer:
        writer.write_table(table)
    return str(url)


def write_samples(url, samples, **options):
    with ss.Writer(url, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return str(url)


def write_pairs(url, source, target, frames):
    """Two stored lengths of these sizes, an integer index field `frames`, and three values of `kind`."""
    samples = [
        {"id": n, "source": [1] * a, "target": [2] * b, "frames": int(c), "kind": "abc"[n % 3]}
        for n, (a, b, c) in enumerate(zip(source, target, frames, strict=True))
    ]
    return write_samples(url, samples, length=["source", "target"], index=["frames", "kind"])


def plain(value):
    """Tensors and arrays as nested lists, so that `==` compares whole batches."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value


def ids_of(batches, key="_id"):
    return [sample for batch in batches for sample in np.atleast_1d(batch[key]).tolist()]


def assert_resumes_at_every_step(make_loader, epochs=2):
    """Resumes from the state before and after each batch, and once more from the first batch after that resume."""

    def run(loader):
        batches, states = [], [loader.state_dict()]
        while loader.epoch < epochs:
            for batch in loader:
                batches.append(plain(batch))
                states.append(loader.state_dict())
        return batches, states

    def resumed(state):
        loader = make_loader()
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        return run(loader)

    reference, states = run(make_loader())
    assert reference
    for step, state in enumerate(states):
        rest, later_states = resumed(state)
        assert rest == reference[step:], f"after a resume at step {step}"
        assert later_states == states[step:]
        if rest and step % 5 == 0:
            assert resumed(later_states[1])[0] == reference[step + 1 :], f"after a second resume at step {step + 1}"
    return reference


class CountingFileSystem(fsspec.AbstractFileSystem):
    """Local files under `counted://`, read as a remote store is, with the size of each read in `reads`."""

    protocol = "counted"
    reads = []  # noqa: RUF012
    local = LocalFileSystem()  # fsspec would keep a new one for each thread that asked, which looks like a leak.

    def cat_file(self, path, start=None, end=None, **kwargs):
        data = self.local.cat_file(self._strip_protocol(path), start=start, end=end)
        self.reads.append(len(data))
        return data


fsspec.register_implementation("counted", CountingFileSystem, clobber=True)


def bytes_read_by(work):
    CountingFileSystem.reads.clear()
    work()
    return sum(CountingFileSystem.reads)


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
