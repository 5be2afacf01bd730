"""A small compressed file that unpacks to one huge record is refused, in a process with little memory."""

import resource
import subprocess
import sys

import pytest
import zstandard

from tests.full import slow

UNLIKE_KEYS = b",".join(b'{"k%d":1}' % number for number in range(5000))
# The start of a file, what is then repeated for so many MiB, its end, and the reason to refuse it.
HUGE = {
    "cell.csv": (b'a,b\n1,"', b"x", 500, b'"\n', "line 2: the row is longer than 64 MiB"),
    "lines.csv": (b'a,b\n1,"', b'""\n', 60, b'"\n', "line 2: the row has more than 8,388,608 quotes"),
    "cells.tsv": (b"a\tb\n", b"11\t", 20, b"\n", "cells"),
    "name.csv": (b"", b"x", 60, b",b\n1,2\n", "line 1: a name is longer"),
    "objects.jsonl": (b'{"a":[', b"{},", 240, b"{}]}\n", "line 1: the record has more than 8,388,608 values"),
    "empty.jsonl": (b"[", b"{},", 240, b"{}]\n", "empty objects"),
    "sparse.jsonl": (b'{"a":[' + UNLIKE_KEYS, b",{}", 3, b"]}\n", "5,000 different keys"),
    "line.txt": (b"", b"x", 900, b"\n", "line 1: the line is longer than 256 MiB"),
}


@slow
@pytest.mark.parametrize("name", HUGE)
def test_a_record_past_a_limit_is_refused_within_4_gib(tmp_path, name):
    start, unit, mebibytes, end, reason = HUGE[name]
    with zstandard.open(path := tmp_path / f"{name}.zst", "wb") as file:
        for piece in [start, *[unit * ((1 << 20) // len(unit))] * mebibytes, end]:
            file.write(piece)
    command = [sys.executable, "-m", "streamshard", "convert", path, "-o", tmp_path / "out", "--workers", "0"]

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    assert reason in subprocess.run(command, capture_output=True, text=True, preexec_fn=limit).stderr
