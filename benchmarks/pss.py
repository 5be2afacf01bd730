"""The peak memory of a process with its readers and workers, as summed PSS, which counts a shared page once."""

import contextlib
import json
import select
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import psutil

_MARK = "measured"


@contextlib.contextmanager
def measured() -> Iterator[None]:
    """Marks the part of a fresh process that `call_with_peak` watches."""
    print(_MARK, flush=True)
    sys.stdin.readline()
    yield
    print(_MARK, flush=True)


def call_with_peak(command: list[str], interval: float) -> tuple[Any, int]:
    """Runs a `fresh.command`, and gives its result and the most bytes that its `measured` part added."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        assert child.stdin and child.stdout
        process = psutil.Process(child.pid)
        peak = before = 0
        if any(line.strip() == _MARK.encode() for line in child.stdout):
            peak = before = _summed(process)
            child.stdin.write(b"\n")
        while True:
            if not select.select([child.stdout], [], [], interval)[0]:
                peak = max(peak, _summed(process))
            elif not (line := child.stdout.readline()) or line.strip() == _MARK.encode():
                break
        output = child.stdout.read()
    if child.returncode:
        sys.exit(f"{command} failed.")
    return json.loads(output.splitlines()[-1]), peak - before


def _summed(process: psutil.Process) -> int:
    """0 if workers came or went meanwhile: that moves shared pages between processes, which would count them twice."""
    with contextlib.suppress(psutil.NoSuchProcess):
        workers = process.children(recursive=True)
        total = sum(one.memory_full_info().pss for one in [process, *workers])
        if workers == process.children(recursive=True) and all(one.status() != "zombie" for one in workers):
            return total
    return 0
