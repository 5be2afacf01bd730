"""`Loader(device=)` copies batches ahead, and nothing else about the loop changes."""

import collections
import contextlib
import ctypes
import dataclasses
import sys
import types

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import assert_resumes_at_every_step, plain, write_samples, write_tokens

Pair = collections.namedtuple("Pair", "tensor text")


@dataclasses.dataclass(frozen=True)
class Box:
    tensor: torch.Tensor


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("tokens"), [3] * 12)


def test_tensors_arrive_from_any_depth_in_the_same_form(url):
    def nest(batch):
        ids = batch["id"]
        sequence = torch.nn.utils.rnn.pack_sequence([ids])
        return {"list": [Pair(ids, "a")], "map": collections.UserDict(box=Box(ids)), "sequence": sequence}

    batch = next(iter(ss.Loader(ss.Dataset(url, batch_size=4, transform=nest), device="meta")))
    assert batch["list"][0].tensor.is_meta and batch["list"][0].text == "a"
    assert type(batch["map"]) is collections.UserDict and batch["map"]["box"].tensor.is_meta
    assert batch["sequence"].data.is_meta and batch["sequence"].batch_sizes.is_cpu


def test_the_position_is_that_of_the_batch_received(url):
    ahead, usual = (ss.Loader(ss.Dataset(url, batch_size=4), device=device) for device in ("cpu", None))
    assert [(plain(one), ahead.state_dict()) for one in ahead] == [(plain(one), usual.state_dict()) for one in usual]
    assert_resumes_at_every_step(lambda: ss.Loader(ss.Dataset(url, batch_size=4), device="cpu"))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_ahead_comes_at_its_own_step(url, workers):
    dataset = ss.Dataset(url, batch_size=4, shuffle=False, transform=lambda batch: 8 // (8 - int(batch["id"][0])))
    loader = ss.Loader(dataset, device="cpu", num_workers=workers)
    batches = iter(loader)
    assert [next(batches), next(batches)] == [1, 2]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert loader.step == 2


@pytest.mark.parametrize("device", ["gpu", 1.5, "cuda:99"])
def test_a_device_that_is_not_there_is_refused(url, device):
    with pytest.raises(ss.SettingsError, match="device"):
        ss.Loader(ss.Dataset(url, batch_size=4), device=device)


def test_a_step_waits_for_its_own_copy_and_not_for_the_next(url, monkeypatch):
    calls, streams = [], ["loop"]

    class Watched(torch.Tensor):
        def is_pinned(self):
            return False

        def pin_memory(self):
            calls.append(f"pin {int(self)}")
            return self

        def to(self, device, non_blocking):
            calls.append(f"copy {int(self)} on {streams[-1]}" if non_blocking else "block")
            return self

        def record_stream(self, stream):
            calls.append(f"record {int(self)} on {stream.name}")

    @contextlib.contextmanager
    def use(stream):
        streams.append(stream)
        yield
        streams.pop()

    loop = types.SimpleNamespace(name="loop", wait_stream=lambda stream: calls.append(f"wait for {stream}"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: "side")
    monkeypatch.setattr(torch.cuda, "stream", use)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: loop)
    dataset = ss.Dataset(url, batch_size=6, shuffle=False, transform=lambda batch: batch["id"][0].as_subclass(Watched))
    for batch in ss.Loader(dataset, device="cuda"):
        calls.append(f"step {int(batch)} on {streams[-1]}")
    assert ", ".join(calls) == (
        "pin 0, copy 0 on side, wait for side, record 0 on loop, pin 6, copy 6 on side, step 0 on loop, "
        "wait for side, record 6 on loop, step 6 on loop"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="readers need memfd")
def test_a_readers_memory_is_locked_and_not_used_again_before_it_is_copied(tmp_path, readers, monkeypatch):
    """The stand-in for CUDA copies a tensor only when the loop waits for an event, as a GPU that lags would."""
    locked, waiting = {}, []

    def copy_later(tensor, device, non_blocking):
        address, target = tensor.data_ptr(), torch.zeros_like(tensor)
        if any(start <= address and address + tensor.nbytes <= start + size for start, size in locked.items()):
            waiting.append(lambda: ctypes.memmove(target.data_ptr(), address, target.nbytes))
            return target
        return tensor.clone()

    event = types.SimpleNamespace(query=lambda: False, synchronize=lambda: [copy() for copy in waiting])
    runtime = types.SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: locked.update({address: size}) or 0, cudaHostUnregister=locked.pop
    )
    for name, value in {
        "device_count": lambda: 1,
        "Stream": lambda device: types.SimpleNamespace(record_event=lambda: event),
        "current_stream": lambda device: types.SimpleNamespace(wait_stream=id),
        "cudart": lambda: runtime,
        **dict.fromkeys(["stream", "device"], contextlib.nullcontext),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    for name, value in {"to": copy_later, "is_pinned": lambda _: True, "record_stream": lambda *_: None}.items():
        monkeypatch.setattr(torch.Tensor, name, value)
    url = write_samples(tmp_path, ({"x": np.full(600_000, number, np.float32)} for number in range(24)))
    loader = ss.Loader(ss.Dataset(url, batch_size=1, shuffle=False), device="cuda")
    assert [batch["x"].unique().tolist() for batch in list(loader)] == [[number] for number in range(24)]
    assert waiting
    del loader
    assert not locked
