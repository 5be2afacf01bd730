"""Large steps and batches cross between processes in shared memory that has no name, and is used again and again."""

import collections
import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import write_samples
from tests.full import slow
from tests.internals.reading import lack_memory_files
from tests.processes import ROOT
from tests.readers.children import assert_gone_soon

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Sparse invariant checks"),
]
SAMPLES, BATCH, WIDTH = 160, 4, 300_000
BATCH_BYTES = BATCH * WIDTH
EARLIER_FILES = set()
Pair = collections.namedtuple("Pair", ["first", "second"])


class Tagged(torch.Tensor):
    pass


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    samples = ({"number": number, "data": bytes([number]) * (20_000 + number)} for number in range(SAMPLES))
    return write_samples(tmp_path_factory.mktemp("blobs"), samples)


@pytest.fixture(autouse=True)
def without_the_files_of_other_tests():
    if shared_files():
        gc.collect()
        EARLIER_FILES.update(shared_files())


def decode(sample):
    assert sample["data"] == bytes([sample["number"]]) * (20_000 + sample["number"])
    return {"number": sample["number"], "pixels": np.full(WIDTH, sample["number"], np.uint8)}


def make(url, transform=None, batch_size=BATCH, **options):
    dataset = ss.Dataset(url, batch_size=batch_size, sample_transform=decode, transform=transform)
    return ss.Loader(dataset, **{"num_workers": 2, **options})


def is_intact(batch):
    return bool((batch["pixels"].numpy() == batch["number"].numpy().astype(np.uint8)[:, None]).all())


def shared_files():
    """The bytes of memory that each shared file holds, by its number."""
    found = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:streamshard" in os.readlink(path) and path.stat().st_ino not in EARLIER_FILES:
                found[path.stat().st_ino] = path.stat().st_blocks * 512
    return found


def shared_bytes():
    return sum(shared_files().values())


def home_of(tensor, maps=None):
    """The name of the mapping in which a tensor lies."""
    for line in (maps or Path("/proc/self/maps").read_text()).splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=slow), pytest.param("forkserver", marks=slow)])
def test_batches_arrive_without_a_copy_in_memory_that_is_used_again(url, method):
    numbers = []
    for batch in make(url, multiprocessing_context=method):
        assert is_intact(batch)
        assert "memfd:streamshard" in home_of(batch["pixels"])
        assert shared_bytes() < 14 * BATCH_BYTES
        numbers += batch["number"].tolist()
    assert numbers == [number for batch in make(url, num_workers=0) for number in batch["number"].tolist()]
    assert shared_bytes() < 2 * BATCH_BYTES
    assert is_intact(batch)
    del batch
    assert not shared_files()


@pytest.mark.parametrize("persistent", [False, pytest.param(True, marks=slow)])
def test_kept_batches_never_change_and_hold_few_files(url, persistent):
    loader = make(url, persistent_workers=persistent)
    kept = [batch for _ in range(2) for batch in loader]
    maps = Path("/proc/self/maps").read_text()
    assert 0 < sum("memfd" in home_of(batch["pixels"], maps) for batch in kept) <= 16
    del loader
    assert all(map(is_intact, kept))
    assert shared_bytes() < 17 * BATCH_BYTES
    for place, batch in enumerate(kept):
        batch["pixels"].fill_(place)
    assert all((pickle.loads(pickle.dumps(batch))["pixels"].numpy() == place).all() for place, batch in enumerate(kept))


def test_a_view_keeps_its_values_when_the_batch_is_gone(url):
    views = [(int(batch["number"][1]), batch["pixels"][1, 5:9].numpy()) for batch in make(url)]
    assert all(view.tolist() == [number] * 4 for number, view in views)


def check_when_told(batches, told):
    told.wait(30)
    sys.exit(0 if is_intact(batches[0]) else 1)


def test_a_forked_child_keeps_its_batch_and_then_the_memory_is_used_again(url):
    context, loader = multiprocessing.get_context("fork"), make(url, num_workers=1, persistent_workers=True)
    told, sizes = context.Event(), []
    for _ in range(8):
        batches = iter(loader)
        held = [next(batches)]
        child = context.Process(target=check_when_told, args=[held, told])
        child.start()
        held.clear()
        assert all(map(is_intact, itertools.islice(batches, 8)))
        told.set()
        child.join()
        told.clear()
        assert child.exitcode == 0
        sizes.append(shared_bytes())
    assert max(sizes) < 10 * BATCH_BYTES


def test_a_forked_child_that_drops_its_batch_leaves_the_parents_alone(url):
    batches = iter(make(url, num_workers=1))
    held = [next(batches)]
    child = multiprocessing.get_context("fork").Process(target=held.clear)
    child.start()
    child.join()
    assert all(map(is_intact, batches))
    assert is_intact(held[0])


def fail_on_sevens(batch):
    return 1 / 0 if (batch["number"] % 7 == 0).any() else batch


@pytest.mark.parametrize("transform", [None, pytest.param(fail_on_sevens, marks=slow)])
def test_batches_that_are_never_delivered_give_their_memory_back(url, transform):
    loader = make(url, transform, persistent_workers=True)
    for _ in range(12):
        with contextlib.suppress(ZeroDivisionError):
            assert all(map(is_intact, itertools.islice(loader, 2)))
    assert shared_bytes() < 14 * BATCH_BYTES


def growing(batch):
    growing.size = 2 * getattr(growing, "size", 5_000)
    return {"values": torch.full([growing.size], growing.size, dtype=torch.int32)}


def test_batches_may_grow(url):
    kept = [batch["values"] for batch in itertools.islice(make(url, growing, num_workers=1), 7)]
    assert [set(values.numpy()[::97].tolist()) for values in kept] == [{10_000 << n} for n in range(7)]


def every_kind(batch):
    kinds = {}
    for side in (0, 4, 200):
        square = torch.arange(3 * side * side, dtype=torch.float32).reshape(3, side, side)
        frozen = square.numpy().copy()
        frozen.flags.writeable = False
        kinds[side] = {
            "plain": square,
            "bfloat16": square.bfloat16(),
            "float8": (square % 4).to(torch.float8_e4m3fn),
            "bool": square > 5,
            "conjugate": torch.complex(square, square).conj(),
            "permuted": square.permute(1, 2, 0),
            "expanded": square[:1].expand(5, -1, -1),
            "sliced": square[1:, ::2],
            "scalar": square.sum().bfloat16(),
            "gradient": square.clone().requires_grad_(),
            "sparse": square.to_sparse(),
            "subclass": square.clone().as_subclass(Tagged),
            "numpy": square.numpy().T,
            "read-only": frozen,
        }
    return Pair([kinds], {"many": [np.full(2_100, n) for n in range(600)], "bytes": bytes(range(256)) * 300})


def assert_every_kind(got):
    expected = every_kind(None)
    for side, kinds in expected.first[0].items():
        for name, value in kinds.items():
            own = got.first[0][side][name]
            assert (type(own), own.dtype, own.shape) == (type(value), value.dtype, value.shape), name
            if isinstance(value, np.ndarray):
                assert own.flags.writeable
                assert np.array_equal(own, value)
            else:
                assert (own.layout, own.requires_grad) == (value.layout, value.requires_grad)
                assert torch.equal(own.to_dense().to(torch.complex64), value.to_dense().to(torch.complex64)), name
    for name in ("permuted", "expanded"):
        assert got.first[0][200][name].stride() == expected.first[0][200][name].stride()
    assert np.array_equal(got.second["many"], expected.second["many"])
    assert got.second["bytes"] == expected.second["bytes"]


def test_every_kind_of_value_arrives_as_it_was_and_none_through_dev_shm(url):
    before = Path("/proc/self/maps").read_text().count("/dev/shm/torch_")
    batch = next(iter(make(url, every_kind, num_workers=1, prefetch_factor=1)))
    assert_every_kind(batch)
    assert Path("/proc/self/maps").read_text().count("/dev/shm/torch_") <= before


def test_a_system_without_such_files_gives_the_same_batches(url, monkeypatch):
    lack_memory_files(monkeypatch)
    assert_every_kind(next(iter(make(url, every_kind, num_workers=1, prefetch_factor=1))))
    assert all(map(is_intact, itertools.islice(make(url), 6)))
    assert not shared_files()


def limit_file_size(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_a_file_that_cannot_grow_leaves_the_batch_to_the_pipe(url):
    batches = list(itertools.islice(make(url, worker_init_fn=limit_file_size), 4))
    assert all(map(is_intact, batches))
    assert not any("memfd" in home_of(batch["pixels"]) for batch in batches)


def test_a_batch_that_cannot_be_pickled_raises(url):
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        next(iter(make(url, lambda batch: (key for key in batch), num_workers=1)))


def train_until_killed(url):
    """Each batch is larger than /dev/shm."""
    for batch in itertools.islice(make(url, lambda batch: [batch, torch.ones(70 << 20, dtype=torch.uint8)]), 6):
        assert is_intact(batch[0])
        assert batch[1].numpy().all()
    batches = iter(make(url))
    next(batches)
    print(*(child.pid for child in multiprocessing.active_children()), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


@slow
def test_a_container_with_a_small_dev_shm_trains_and_sigkill_leaves_nothing(url, tmp_path):
    contained = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m small /dev/shm"
    if subprocess.run(["sh", "-c", '"$@"', "sh", *contained, mount], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    script = f"from {__name__} import train_until_killed; train_until_killed({str(url)!r})"
    command = [*contained, f'{mount} && "$0" -c "$1"; ls -A /dev/shm', sys.executable, script]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    job = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=100)
    workers = job.stdout.split()
    assert list(map(str.isdigit, workers)) == [True, True], job.stdout + job.stderr
    assert_gone_soon(workers)
    assert not list(tmp_path.iterdir())


INTERRUPTED_FORK = """
import os, sys, threading
import streamshard as ss

def interrupt(frame, event, _):
    if event == "call" and frame.f_code.co_name.endswith("fork_in_parent"):
        raise KeyboardInterrupt

loader = ss.Loader(ss.Dataset(sys.argv[1], batch_size=4, transform=dict), num_workers=1)
sys.settrace(interrupt)
if not os.fork():
    os._exit(0)
reader = threading.Thread(target=lambda: print(len(list(loader)) == len(loader), flush=True), daemon=True)
reader.start()
reader.join(60)
os._exit(0)
"""


@slow
def test_ctrl_c_during_a_fork_leaves_no_lock_held(url):
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_FORK, url], capture_output=True, text=True)
    assert "KeyboardInterrupt" in done.stderr
    assert done.stdout == "True\n"
