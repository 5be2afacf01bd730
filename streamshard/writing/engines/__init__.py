"""Where a conversion's jobs run. An engine yields the jobs' events as they come, and stops them when it is closed."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Generator, Iterator

from streamshard.errors import SettingsError
from streamshard.writing.segments import ConversionJob, Event, Setup

Engine = Callable[[Setup, Iterator[ConversionJob], int | None], Generator[Event, None, None]]
_NAMES = ("local", "ray")


def named(name: str) -> Engine:
    if name not in _NAMES:
        raise SettingsError(f"There is no engine {name!r}. Pass --engine {'|'.join(_NAMES)}.")
    try:
        engine: Engine = importlib.import_module(f"{__name__}.{name}").run
    except ImportError:
        raise SettingsError(f"--engine {name} needs a library: pip install 'streamshard[{name}]'.") from None
    return engine
