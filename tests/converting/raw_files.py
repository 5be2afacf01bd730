"""Tars and folders of seeded bytes, to be converted in place."""

import io
import random
import tarfile

SMALL = {"block_size": 8192, "shard_size": 100_000, "workers": 0}


def content(number, size=2000):
    rng = random.Random(number)
    return rng.randbytes(size + rng.randrange(size))


def write_tar(path, numbers, size=2000):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for number in numbers:
            members = {"cls": b"%d" % (number % 3), "jpg": content(number, size), "npy": content(-number - 1, size)}
            if number % 7 == 3:
                members["npy"] = b""
            if number % 5 == 4:
                del members["npy"]
            for extension, data in members.items():
                info = tarfile.TarInfo(f"{number:05}.{extension}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))


def write_tars(folder):
    write_tar(folder / "a b.tar", range(40))
    write_tar(folder / "more" / "c.tar", range(40, 70))
    return folder


def write_files(folder):
    for number in range(30):
        path = folder / "abc"[number % 3] / f"{number}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content(number) if number != 11 else b"")
    return folder


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}
