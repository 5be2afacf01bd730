"""The in-place section: tars and Megatron's files, read where they lie, beside our own shards and other loaders."""

import io
import os
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import boto3
import numpy as np

from benchmarks import fresh
from benchmarks.bucket import bucket, upload
from benchmarks.files import Files, size_on_disk, warm_page_cache
from benchmarks.latency import DELAY
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import markdown_table
from benchmarks.rounds import Figures, medians
from benchmarks.workloads import WORKLOADS
from tests.faults import FaultProxy
from tests.servers import BUCKET

_TARS = 16
_IN_TAR = 1024
_SAMPLES = _TARS * _IN_TAR
_LABELS = 128
_BATCH_SIZE = 64
_ROW_TOKENS = 2048
_PEER_WORKERS = 2
_DISK_EPOCHS = 3  # One alone would be mostly the start of the processes.
_ENERGON_DATASET = "__module__: megatron.energon\n__class__: CrudeWebdataset\n"


def _write_tars(folder: Path, times: int = 1) -> None:
    """Samples sorted by label, whose bytes compress no better than a JPEG's. They are `times` as large, and as few."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(_TARS):
        with tarfile.open(folder / f"{number:02}.tar", "w") as tar:
            for key in range(number * _IN_TAR, (number + 1) * _IN_TAR, times):
                label = b"%d" % (key * _LABELS // _SAMPLES)
                image = random.bytes(times * random.integers(16_000, 48_000))
                for extension, content in (("cls", label), ("jpg", image)):
                    member = tarfile.TarInfo(f"{key:06}.{extension}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def prepare_energon(folder: str, tars: str) -> None:
    from megatron.energon.flavors import BaseWebdatasetFactory

    Path(folder).mkdir()
    names = sorted(os.listdir(tars))
    for name in names:
        os.link(Path(tars, name), Path(folder, name))  # Energon writes its index beside the tars.
    BaseWebdatasetFactory.prepare_dataset(Path(folder), names, split_parts_ratio=[("train", 1.0)], workers=2)
    Path(folder, ".nv-meta", "dataset.yaml").write_text(_ENERGON_DATASET)


def _streamshard(url: str) -> Iterable[Any]:
    import streamshard as ss

    return ss.Loader(ss.Dataset(url, batch_size=_BATCH_SIZE))


def _as_batch(samples: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: [sample[name] for sample in samples] for name in ("__key__", "cls", "jpg")}


def _webdataset(urls: list[str]) -> Iterable[Any]:
    import webdataset
    from torch.utils.data import DataLoader

    batches = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000).batched(_BATCH_SIZE, _as_batch)
    return DataLoader(batches, batch_size=None, num_workers=_PEER_WORKERS, persistent_workers=True)


def _energon(folder: str) -> Iterable[Any]:
    from megatron import energon

    @energon.stateless
    def cook(sample: dict[str, Any]) -> dict[str, Any]:
        return {**sample}

    class Encoder(energon.TaskEncoder):
        decoder = None
        cookers = (energon.Cooker(cook),)

        @energon.stateless
        def batch(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
            return _as_batch(samples)

    dataset = energon.get_train_dataset(
        folder,
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=_PEER_WORKERS),
        batch_size=_BATCH_SIZE,
        shuffle_buffer_size=1000,
        max_samples_per_sequence=100,
        task_encoder=Encoder(),
        repeat=False,
    )
    return energon.get_loader(dataset)


_LOADERS = {"streamshard": _streamshard, "webdataset": _webdataset, "megatron.energon": _energon}


def time_epochs(library: str, place: Any, epochs: int) -> Figures:
    """Samples a second from opening the data, and the different labels in a batch."""
    for module in (library, "torch", "streamshard.training.loader", "s3fs"):  # Imports are not timed.
        __import__(module)
    began = time.perf_counter()
    loader = _LOADERS[library](place)
    for _ in range(epochs):
        batches = [(batch["__key__"], batch["cls"], min(map(len, batch["jpg"]))) for batch in loader]
        keys = [key for keys, _, _ in batches for key in keys]
        if len(keys) != _SAMPLES or len(set(keys)) != _SAMPLES or min(size for *_, size in batches) < 16_000:
            sys.exit(f"{library} did not deliver each sample once.")
    rate = epochs * _SAMPLES / (time.perf_counter() - began)
    return {"rate": rate, "labels": float(np.mean([len(set(labels)) for _, labels, _ in batches]))}


def time_packed(url: str) -> Figures:
    import streamshard as ss

    make_loader = ss.Loader  # Loads torch, which is not timed.
    began = time.perf_counter()
    loader = make_loader(ss.Dataset(url, batch_size=8, pack=_ROW_TOKENS))
    rows = sum(len(batch["tokens"]) for _ in range(_DISK_EPOCHS) for batch in loader)
    return {"rate": rows / (time.perf_counter() - began), "rows": rows}


def time_scan(folder: str, workers: int | None, cold: bool) -> Figures:
    """The seconds for a conversion in place, or with no `workers` for only reading the files."""
    from streamshard import convert

    warm_page_cache(Path(folder))
    for path in Path(folder).iterdir() if cold else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        if workers:
            convert(folder, scratch, in_place=True, workers=workers)
        else:
            warm_page_cache(Path(folder))
        return {"seconds": time.perf_counter() - began}


def time_s3_scan(url: str, workers: int | None) -> Figures:
    """As `time_scan`, for a folder in the bucket. Only reading it takes one request for each file."""
    from streamshard import convert

    __import__("s3fs")  # Imports are not timed.
    client = boto3.client("s3")
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        if workers:
            convert(url, scratch, in_place=True, workers=workers)
        else:
            for file in client.list_objects_v2(Bucket=BUCKET, Prefix=f"{url.rpartition('/')[2]}/")["Contents"]:
                body = client.get_object(Bucket=BUCKET, Key=file["Key"])["Body"]
                while body.read(1 << 20):
                    pass
        return {"seconds": time.perf_counter() - began}


def _converted(inputs: Path | str, folder: Path) -> dict[str, Path]:
    from streamshard import convert

    convert(inputs, folder / "in-place", in_place=True)
    convert(inputs, folder / "shards")
    os.sync()
    return {"in place": folder / "in-place", "our own shards": folder / "shards"}


def _linked(tokens: Path, folder: Path) -> Path:
    """A new folder with Megatron's tokens and index, and none of the other files that lie beside them."""
    folder.mkdir()
    for path in (tokens, tokens.with_suffix(".idx")):
        os.link(path, folder / path.name)
    return folder


def _scan_row(what: str, source: str, rounds: int, measure: Callable[[int | None], Figures]) -> list[str]:
    read, one, two = (result["seconds"] for result in medians([None, 1, 2], rounds, measure).values())
    title = f"{what} with 1 / 2 workers, over reading the files from {source}"
    return [title, f"{one:.2f} / {two:.2f} s", f"{read:.2f} s", f"{one / read:.1f} / {two / read:.1f}"]


def _scan_rows(tars: Path, large: Path, tokens: Path, rounds: int) -> list[list[str]]:
    def row(what: str, folder: Path, cold: bool) -> list[str]:
        source = "the disk" if cold else "memory"
        return _scan_row(what, source, rounds, lambda workers: fresh.call(time_scan, folder, workers, cold))

    can_empty_cache = hasattr(os, "posix_fadvise")
    return [
        *([row("the scan", tars, True)] if can_empty_cache else []),
        row("the scan", tars, False),
        row("the scan of 512 kB samples", large, can_empty_cache),
        row("the scan of Megatron's files", tokens, can_empty_cache),
    ]


def _rate_rows(title: str, results: dict[str, Figures], figure: str = "rate", style: str = ",.0f") -> list[list[str]]:
    own = results["in place"][figure]
    others = {name: result[figure] for name, result in results.items() if name != "in place"}
    return [
        [f"{title}, over {name}", f"{own:{style}}", f"{other:{style}}", f"{own / other:.2f}"]
        for name, other in others.items()
    ]


def _disk_rows(tars: Path, datasets: dict[str, Path], energon: Path, rounds: int) -> list[list[str]]:
    runs: dict[str, Any] = {name: ("streamshard", folder) for name, folder in datasets.items()}
    runs |= {"WebDataset": ("webdataset", sorted(tars.iterdir())), "Energon": ("megatron.energon", energon)}
    for folder in (tars, *datasets.values()):
        warm_page_cache(folder)
    results = medians(runs, rounds, lambda name: fresh.call(time_epochs, *runs[name], _DISK_EPOCHS))
    shuffled = np.random.default_rng(0).permutation(_SAMPLES).reshape(-1, _BATCH_SIZE) * _LABELS // _SAMPLES
    labels = {"a full shuffle": {"labels": float(np.mean([len(set(batch)) for batch in shuffled]))}} | results
    return _rate_rows("samples a second from disk", results) + _rate_rows("labels in a batch", labels, "labels", ".1f")


def _s3_rows(tars: Path, shards: Path, rounds: int) -> list[list[str]]:
    from streamshard import convert

    with bucket() as endpoint, FaultProxy(endpoint) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        in_place = f"s3://{BUCKET}/in-place"
        inputs = upload(tars, endpoint)
        convert(inputs, in_place, in_place=True)
        client = boto3.client("s3", endpoint_url=proxy.endpoint)
        objects = [{"Bucket": BUCKET, "Key": f"{tars.name}/{path.name}"} for path in sorted(tars.iterdir())]
        runs = {
            "in place": ("streamshard", in_place),
            "our own shards": ("streamshard", upload(shards, endpoint)),
            "WebDataset": ("webdataset", [client.generate_presigned_url("get_object", one) for one in objects]),
        }

        def measure(name: str) -> Figures:
            proxy.set(delay=DELAY)
            return fresh.call(time_epochs, *runs[name], 1) | {"megabytes": proxy.counts()["bytes"] / 1e6}

        results = medians(runs, rounds, measure)
        source = f"S3 with {DELAY * 1000:.0f} ms"
        scan = _scan_row("the scan", source, rounds, lambda workers: fresh.call(time_s3_scan, inputs, workers))
    rates = _rate_rows(f"samples a second from {source}", results)
    return [scan, *rates, *_rate_rows("megabytes fetched", results, "megabytes")]


def _packed_rows(datasets: dict[str, Path], rounds: int) -> list[list[str]]:
    results = medians(datasets, rounds, lambda name: fresh.call(time_packed, datasets[name]))
    if len({result["rows"] for result in results.values()}) > 1:
        sys.exit("The two datasets gave different numbers of packed rows.")
    return _rate_rows("packed rows a second from Megatron's files", results)


def in_place_table(rounds: int, files: Files) -> str:
    tars = files.written("sorted", "tars", _write_tars)
    large = files.written("sorted", "large-tars", lambda folder: _write_tars(folder, 16))
    energon = files.written("sorted", "energon", lambda folder: fresh.call(prepare_energon, folder, tars))
    tokens = files.folder(CONTESTANTS["megatron"], WORKLOADS["tokens"]) / "tokens.bin"
    with tempfile.TemporaryDirectory(dir=files.root) as scratch:
        datasets = _converted(tars, Path(scratch, "tars"))
        size = size_on_disk(tars)
        written = size_on_disk(datasets["in place"])
        rows = [
            ["megabytes written, over the input", f"{written / 1e6:.2f}", f"{size / 1e6:.0f}", f"{written / size:.2%}"],
            *_scan_rows(tars, large, _linked(tokens, Path(scratch, "megatron")), rounds),
            *_disk_rows(tars, datasets, energon, rounds),
            *_s3_rows(tars, datasets["our own shards"], rounds),
            *_packed_rows(_converted(tokens, Path(scratch, "tokens")), rounds),
        ]
    caption = (
        f"{_SAMPLES:,} samples of 32 kB in {_TARS} tars, sorted into {_LABELS} labels, in batches of {_BATCH_SIZE}. "
        f"streamshard has its default reader, and the peers have {_PEER_WORKERS} workers. Rounds: {rounds}."
    )
    return f"{caption}\n\n{markdown_table(['measure', 'in place', 'the other', 'ratio'], rows)}"
