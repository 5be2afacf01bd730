"""The peak memory of a process and its workers, as summed PSS, which counts a shared page once."""

import contextlib
import subprocess
import sys
import time

import psutil

_INTERVAL = 0.1


def peak_beyond_imports(command: list[str]) -> int:
    """The command prints a line after its imports, and goes on when it has read one."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        assert child.stdin and child.stdout
        process = psutil.Process(child.pid)
        child.stdout.readline()
        peak = imports = _summed(process)
        child.stdin.write(b"\n")
        while child.poll() is None:
            peak = max(peak, _summed(process))
            time.sleep(_INTERVAL)
    if child.returncode:
        sys.exit(f"{command} failed.")
    return peak - imports


def _summed(process: psutil.Process) -> int:
    """0 if workers came or went meanwhile: that moves shared pages between processes, which would count them twice."""
    with contextlib.suppress(psutil.NoSuchProcess):
        workers = process.children(recursive=True)
        total = sum(one.memory_full_info().pss for one in [process, *workers])
        if workers == process.children(recursive=True) and all(one.status() != "zombie" for one in workers):
            return total
    return 0
