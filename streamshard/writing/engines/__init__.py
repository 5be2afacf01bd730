"""Where jobs run. An engine yields the events of each `work(setup, job)` as they come, and stops when it is closed."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

from streamshard.errors import SettingsError

Work = Callable[[Any, Any], Iterator[Any]]
Engine = Callable[[Work, Any, Iterator[Any], int | None], Generator[Any, None, None]]
_NAMES = ("local", "ray")


def named(name: str, workers: int | None) -> Engine:
    """The engine of this name, if it can run with so many workers."""
    if name == "ray" and workers == 0:
        raise SettingsError("--workers 0 works in this process, and --engine ray on a cluster. Pass one.")
    if name not in _NAMES:
        raise SettingsError(f"There is no engine {name!r}. Pass --engine {'|'.join(_NAMES)}.")
    try:
        engine: Engine = importlib.import_module(f"{__name__}.{name}").run
    except ImportError:
        raise SettingsError(f"--engine {name} needs a library: pip install 'streamshard[{name}]'.") from None
    return engine
