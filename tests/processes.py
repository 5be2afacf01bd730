"""Runs a function or a script on real ranks: one process each, joined on loopback, over gloo or NCCL.

    results = run_on_ranks(function, 2, url)         # each rank's return value, by rank

    with Ranks(function, 2, url) as ranks:
        ranks.wait_until(marker.exists)
        ranks.kill()

A function must be defined at the top of an importable module; its arguments and result are pickled. A script is a
`Path`, and its arguments become `sys.argv`. Both start with the default process group ready.
"""

import contextlib
import gc
import os
import pickle
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
Target = Callable[..., Any] | Path


class Ranks:
    """Running ranks. Leaving the `with` block kills whatever is left of them, DataLoader workers included."""

    def __init__(self, target: Target, world_size: int, *args: Any, timeout: float = 120, backend: str = "gloo"):
        self._temporary = tempfile.TemporaryDirectory(prefix="ranks-")
        self._folder = Path(self._temporary.name)
        self._deadline = time.monotonic() + timeout
        (self._folder / "job").write_bytes(pickle.dumps((target, args, backend)))
        self._processes = [self._start(rank, world_size) for rank in range(world_size)]
        self._killed = False

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self._temporary.cleanup()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits for `condition`. Fails with the ranks' output if one fails, all end first, or the time runs out."""
        while True:
            codes = [process.poll() for process in self._processes]
            if any(codes):
                self._fail(f"the ranks' exit codes are {codes}")
            if condition():
                return
            if None not in codes:
                self._fail("the ranks ended before the condition held")
            if time.monotonic() > self._deadline:
                self._fail("the ranks ran out of time")
            time.sleep(0.02)

    def results(self) -> list[Any]:
        """Waits for every rank to succeed, and returns their results by rank."""
        self.wait_until(lambda: all(process.poll() == 0 for process in self._processes))
        return [pickle.loads((self._folder / f"result-{rank}").read_bytes()) for rank in range(len(self._processes))]

    def kill(self) -> list[int]:
        """Sends SIGKILL to every rank and its children, and returns the exit codes."""
        if not self._killed:
            self._killed = True
            for process in self._processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return [process.wait() for process in self._processes]

    def output(self, rank: int) -> str:
        """What a rank has printed so far, stdout and stderr together."""
        return (self._folder / f"output-{rank}").read_text(errors="replace")

    def _start(self, rank: int, world_size: int) -> subprocess.Popen[bytes]:
        launcher = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size), "OMP_NUM_THREADS": "1"}
        # The rank must find a test module under the name that pytest gave it.
        launcher["PYTHONPATH"] = os.pathsep.join(sys.path)
        with (self._folder / f"output-{rank}").open("wb") as output:
            return subprocess.Popen(
                [sys.executable, "-u", "-m", "tests.processes", str(self._folder)],
                cwd=ROOT,
                env=os.environ | launcher,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def _fail(self, reason: str) -> None:
        self.kill()
        outputs = (f"--- rank {rank}\n{self.output(rank)}" for rank in range(len(self._processes)))
        raise AssertionError("\n".join([reason, *outputs]))


def run_on_ranks(target: Target, world_size: int, *args: Any, **options: Any) -> list[Any]:
    """Runs `target` to its end on every rank, and returns their results by rank."""
    with Ranks(target, world_size, *args, **options) as ranks:
        return ranks.results()


def gloo_threads() -> int:
    """How many threads of this process run gloo's collectives. Only Linux tells.

    One that frees a collective's tensors while Python exits aborts the process.
    """
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            names.append(path.read_text())
    return names.count("pt_gloo_runloop\n")


def _run_rank(folder: Path) -> None:
    gc.disable()  # A third of a rank's start and end would go to searching torch's modules for garbage.
    import torch
    import torch.distributed as dist
    import torch.distributed.nn  # Imported after the group is made, its default arguments would keep that alive.

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    target, args, backend = pickle.loads((folder / "job").read_bytes())
    gc.freeze()
    gc.enable()
    if "nccl" in backend:
        torch.cuda.set_device(rank % torch.cuda.device_count())
        # NCCL lets two ranks share a GPU only if it takes them for different hosts, which then talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo", NCCL_RAS_ENABLE="0")
    # The ranks meet through a file: torch's TCP store would listen on every interface.
    dist.init_process_group(backend, init_method=(folder / "store").as_uri(), rank=rank, world_size=world_size)
    result = None
    if isinstance(target, Path):
        sys.argv = [str(target), *map(str, args)]
        runpy.run_path(str(target), run_name="__main__")
    else:
        result = target(*args)
    (folder / f"result-{rank}").write_bytes(pickle.dumps(result))
    if dist.is_initialized():
        gc.collect()  # A DDP model in a reference cycle would keep the group alive.
        dist.barrier()
        dist.destroy_process_group()
    if gloo_threads():  # Tensor parallelism keeps its groups for good, so such a rank has no other safe exit.
        os._exit(0)


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))
