"""Making a DataLoader's worker end with its main process."""

from __future__ import annotations

import multiprocessing
import os
import threading
from multiprocessing.process import BaseProcess

_THREAD = "streamshard-orphan-watch"


def follow_parent() -> None:
    """torch's own watch fails when a pipe is full: after a SIGKILL of its parent, the worker waits on it for good."""
    parent = multiprocessing.parent_process()
    if parent and not any(thread.name == _THREAD for thread in threading.enumerate()):
        threading.Thread(target=_watch, args=[parent, os.getppid()], name=_THREAD, daemon=True).start()


def _watch(parent: BaseProcess, first_parent: int) -> None:
    # The parent's later forks keep its sentinel open, and under a fork server the parent id is not the main process's.
    while parent.is_alive() and os.getppid() == first_parent:
        parent.join(0.5)
    os._exit(1)
