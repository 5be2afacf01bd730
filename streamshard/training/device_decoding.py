"""Decoding a Loader's images on its GPU, a little ahead of the training loop."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from streamshard.decode import cuda
from streamshard.decode.image import Image
from streamshard.decode.stage import Decoding
from streamshard.loading.skipping import Reported, split_report
from streamshard.storage.threads import Executor
from streamshard.training.batch_maker import BatchMaker, as_tensors

_STREAMS = 2  # One batch is in the GPU's decoders while the next is being handed to them.


def decodes_on_device(maker: BatchMaker, device: torch.device | None) -> bool:
    """Whether there are whole batches of images to decode, and a GPU that can."""
    if maker.decoding is None or maker.decodes_samples:
        return False
    return any(isinstance(one, Image) for one in maker.decoding.decoders.values()) and cuda.can_decode_on(device)


def decoded_on_device(
    batches: Iterator[Any], keys: Iterator[int], decoding: Decoding, device: torch.device
) -> Generator[Reported, None, None]:
    """The batches, with their images decoded on the device by threads that each have a stream."""
    streams: list[Any] = [None]
    if device.type == "cuda":
        streams = [torch.cuda.Stream(device) for _ in range(_STREAMS)]  # type: ignore[no-untyped-call]
        device = streams[0].device  # With its index, since each thread has a current device of its own.
    decoders = {
        name: cuda.DeviceImage(decoder, device) if isinstance(decoder, Image) else decoder
        for name, decoder in decoding.decoders.items()
    }
    decoding = replace(decoding, decoders=decoders)

    def decode(made: Any, key: int, stream: Any) -> Reported:
        batch, report = split_report(made)
        with torch.cuda.stream(stream):
            batch = as_tensors(decoding(batch, key, report))
            if stream is not None:
                stream.synchronize()
        return Reported(batch, report)

    with closing(Executor(_STREAMS, "decode")) as threads:
        tasks = zip(batches, keys, itertools.cycle(streams), strict=False)
        yield from _in_order((threads.submit(functools.partial(decode, *task)) for task in tasks), _STREAMS)


def _in_order(futures: Iterator[Future[Reported]], ahead: int) -> Iterator[Reported]:
    """The results of futures that are made this far ahead. An error in making one comes after those before it."""
    coming: deque[Future[Reported]] = deque()
    while True:
        try:
            coming.extend(itertools.islice(futures, ahead + 1 - len(coming)))
        except Exception:
            yield from (future.result() for future in coming)
            raise
        if not coming:
            return
        yield coming.popleft().result()
