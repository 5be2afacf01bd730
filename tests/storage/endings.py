"""A training job that ends in a given way: `python -m tests.storage.endings ENDING URL CACHE`."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time

import fsspec
from torch.utils.data import DataLoader

import streamshard as ss
from tests.datasets import CountingFileSystem


class StallingFileSystem(CountingFileSystem):
    """Once `armed`, it answers only for the start of a file."""

    protocol = "stalling"
    armed, stalled = False, threading.Event()

    def cat_file(self, path, start=None, end=None, **kwargs):
        if self.armed and start:
            self.stalled.set()
            time.sleep(600)
        return super().cat_file(path, start=start, end=end)


fsspec.register_implementation("stalling", StallingFileSystem, clobber=True)


def unchanged(batch):
    return batch


def holdings():
    """This process's threads, children and open files."""
    return threading.active_count(), len(multiprocessing.active_children()), len(os.listdir("/proc/self/fd"))


def returns_to(before):
    deadline = time.monotonic() + 5  # A queue's feeder thread ends a moment after the queue is closed.
    while holdings() != before:
        assert time.monotonic() < deadline, (before, holdings(), threading.enumerate())
        time.sleep(0.01)


def every_ending_in_turn(source):
    """Garbage collection is off, so that nothing depends on it."""
    gc.disable()
    for workers in (0, 2):
        loader = ss.Loader(ss.Dataset(source, batch_size=16, transform=unchanged), num_workers=workers)
        list(loader)  # The first workers bring a few files that multiprocessing keeps.
        time.sleep(0.2)
        before = (1, 0, holdings()[2])
        for ending in ("end", "break", "exception", "interrupt"):
            caught, children = None, []
            try:
                for step, _ in enumerate(loader):
                    children = children or multiprocessing.active_children()
                    if step == 2 and ending == "break":
                        break
                    if step == 2 and ending == "exception":
                        raise ValueError
                    if step == 2 and ending == "interrupt":
                        time.sleep(0.1)
                        os.killpg(0, signal.SIGINT)
                        for _ in range(500):  # Another thread may get the signal, and then it is raised a moment later.
                            time.sleep(0.01)
            except (ValueError, KeyboardInterrupt) as error:
                caught = error  # Its traceback stays alive, as in a notebook.
            assert (caught is None) == (ending in ("end", "break"))
            assert [child.exitcode for child in children] == [0] * workers  # None had to be terminated.
            del children
            returns_to(before)


def exit_while_loading(source):
    global batches
    batches = iter(ss.Loader(ss.Dataset(source, batch_size=16, shuffle=False)))
    StallingFileSystem.armed = True
    next(batches)
    assert StallingFileSystem.stalled.wait(30)


def killed_alone(source):
    """As the out-of-memory killer does it: the workers get no signal, and their pipes are full."""
    ours = ss.Loader(ss.Dataset(source, batch_size=16, transform=unchanged), num_workers=2)
    stock = DataLoader(ss.Dataset(source, batch_size=16), batch_size=None, num_workers=2)
    passes = [iter(ours), iter(stock)]
    for batches in passes:
        next(batches)
    print(len(multiprocessing.active_children()), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    globals()[sys.argv[1]](ss.open(f"stalling://{sys.argv[2]}", cache_dir=sys.argv[3], cache_size="2MB"))
