"""Making a worker or a reader end with its parent process, even if that is killed."""

from __future__ import annotations

import multiprocessing
import os
import threading
import time

_THREAD = "streamshard-orphan-watch"
_POLL_SECONDS = 0.05


def follow_parent(pid: int | None = None) -> None:
    """Starts a thread that ends this process once its parent is gone. In a main process, it does nothing.

    torch's own watch fails when a pipe is full: after a SIGKILL of its parent, the worker waits on it for good.

    Args:
        pid: The parent's id, as the parent gave it. It is needed if `multiprocessing` did not start this process.
    """
    is_child = pid is not None or multiprocessing.parent_process() is not None
    if is_child and not any(thread.name == _THREAD for thread in threading.enumerate()):
        threading.Thread(target=_watch, args=[pid or os.getppid()], name=_THREAD, daemon=True).start()


def _watch(pid: int) -> None:
    """Waits until the parent process with this id is gone, and then ends this process."""
    # Neither sign is enough. The parent's later forks keep its sentinel open. On Windows an orphan keeps its parent's
    # id, and under a fork server that id is the server's.
    parent = multiprocessing.parent_process()
    while os.getppid() == pid and (parent is None or parent.is_alive()):
        time.sleep(_POLL_SECONDS)
    os._exit(1)
