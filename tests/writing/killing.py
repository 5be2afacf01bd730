"""Killing a writer just before a chosen change to a disk or to S3, as Python and botocore report these."""

import itertools
import multiprocessing
import os
import re
import signal
import sys

AFTER_PUBLISHING = r"^DELETE .*/unfinished/[^.]"  # The manifest is written, and the record of the work is still there.


def die_before(url, change="", number=0):
    """Gives this process SIGKILL before a change under `url`: the one with this number among those that match.

    `change` is a regular expression, searched for in "PUT path" or "DELETE path". A local file is put twice: when it is
    opened, and when it gets its name.
    """
    folder, numbers = str(url).removeprefix("s3://"), itertools.count()

    def before(method, path):
        if folder in str(path) and re.search(change, f"{method} {path}") and next(numbers) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_disk(event, arguments):
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            before("PUT", arguments[0])
        elif event == "os.rename":
            before("PUT", arguments[1])
        elif event == "os.remove" and os.path.exists(arguments[0]):
            before("DELETE", arguments[0])

    def on_s3(request, **_):
        if request.method in ("PUT", "DELETE"):
            before(request.method, request.url)

    if str(url).startswith("s3://"):
        from botocore.handlers import BUILTIN_HANDLERS

        BUILTIN_HANDLERS.append(("before-send.s3", on_s3))
    else:
        sys.addaudithook(on_disk)


def killed(work, url, change="", number=0, after=None):
    """Runs `work` in a process that dies as in `die_before`, or `after` some seconds. False if it ended first."""

    def run():
        if after is None:
            die_before(url, change, number)
        work()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(after)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)
