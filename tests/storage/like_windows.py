"""A whole job without what Windows lacks: `python -m tests.storage.like_windows FOLDER`.

Workers import this module too, so they go without the same things.
"""

import contextlib
import errno
import json
import os
import signal
import sys
from pathlib import Path

O_BINARY = 1 << 29
_open, _replace, _unlink, _utime = os.open, os.replace, os.unlink, os.utime


def deny_if_open(*paths):
    opened = {os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")}
    if opened & {os.path.realpath(path) for path in paths}:
        raise PermissionError(errno.EACCES, "The file is being used by another process")


def open_no_folder(path, flags, *rest, **named):
    if os.path.isdir(path):
        raise PermissionError(errno.EACCES, "Permission denied")
    assert flags & O_BINARY or not os.path.basename(path).startswith("shard-"), "a shard is read as text"
    return _open(path, flags & ~O_BINARY, *rest, **named)


def take_away():
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
    functions = "pread pwrite lockf fork register_at_fork sched_getaffinity getuid geteuid fdatasync"
    for name in (*functions.split(), "O_NOFOLLOW", "O_DIRECTORY"):
        delattr(os, name)
    for name in ("SIGHUP", "SIGPIPE", "SIGALRM", "SIGUSR1"):
        delattr(signal, name)
    os.O_BINARY, os.open = O_BINARY, open_no_folder
    os.replace = lambda old, new: deny_if_open(old, new) or _replace(old, new)
    os.unlink = os.remove = lambda path, **named: deny_if_open(path) or _unlink(path, **named)
    os.utime = lambda path, *rest, **named: _utime(os.fspath(path), *rest, **named)


def doubled(sample):
    return {"id": 2 * sample["id"]}


def read_from_a_small_cache(folder):
    """The end of each sample that the cache still serves once the shards are gone. Text mode would spoil it."""
    import streamshard as ss

    with ss.Writer(folder / "blobs", block_size=1) as writer:
        for _ in range(40):
            writer.write({"data": os.urandom(3000) + b"\r\n\x1a"})
    settings = {"cache_dir": folder / "cache", "cache_size": 50_000}
    list(ss.open(folder / "blobs", **settings))
    for shard in folder.glob("blobs/shard-*"):
        shard.unlink()
    source, kept = ss.open(folder / "blobs", **settings), []
    for number in range(40):
        with contextlib.suppress(ss.NotFoundError):
            kept.append(source[number]["data"][-3:].hex())
    return kept


def main(folder):
    import streamshard as ss
    from tests.writing.cleaning import clean

    raws, url = [folder / f"{number}.jsonl" for number in range(2)], folder / "data"
    for number, raw in enumerate(raws):
        raw.write_text(json.dumps({"id": number}) + "\n")
    ss.convert(raws, url, workers=2, sample_transform=doubled)
    ss.convert(raws, url, workers=0, append=True)
    assert not clean(url).spared
    try:
        ss.convert(raws, folder / "other", workers=2, sample_transform=lambda sample: sample)
    except ss.SettingsError as error:
        refusal = str(error)
    kept = read_from_a_small_cache(folder)
    print(json.dumps({"ids": [one["id"] for one in ss.open(url)], "cached": kept, "refusal": refusal}))


if __name__ in ("__main__", "__mp_main__"):
    # The standard library and numpy have their own ways on Windows, which they would not take here.
    import concurrent.futures.thread  # noqa: F401
    import multiprocessing.popen_spawn_posix  # noqa: F401

    import numpy  # noqa: F401

    take_away()
if __name__ == "__main__":
    main(Path(sys.argv[1]))
