"""Runs one of the benchmarks' functions in a fresh process. Its arguments and its result travel as JSON."""

import importlib
import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any


def command(function: Callable[..., Any], *arguments: Any) -> list[str]:
    call = [function.__module__, function.__name__, json.dumps(arguments, default=str)]
    return [sys.executable, "-m", __name__, *call]


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    finished = subprocess.run(command(function, *arguments), capture_output=True, text=True, timeout=600)
    if finished.returncode:
        sys.exit(f"{function.__module__}.{function.__name__}{arguments} failed:\n{finished.stderr}")
    return json.loads(finished.stdout.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps(getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*json.loads(sys.argv[3]))))
