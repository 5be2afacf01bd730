"""Finding reader processes, as a user would with ps."""

import contextlib
import os
import time
from pathlib import Path


def reader_ids(parent=None):
    """The running readers of a process, by default this one."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, its_parent = (folder / "stat").read_text().rpartition(")")[2].split()[:2]
            is_child = state != "Z" and int(its_parent) == (parent or os.getpid())
            if is_child and b"readers.serving" in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
    return found


def is_running(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def assert_gone_soon(processes):
    deadline = time.monotonic() + 10
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
