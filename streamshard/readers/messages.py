"""What the training process and a reader tell each other about an iteration.

The training process sends an `IterationRequest`. The reader answers with `Delivery`s, and sends only a few more than
the training process has acknowledged, each with an empty message. Closing the connection ends the iteration.
"""

from __future__ import annotations

import logging
from typing import Any, NamedTuple


class IterationRequest(NamedTuple):
    """Asks for every `stride`th step from the `offset`th after a state. With `singly`, a parcel has one step."""

    state: dict[str, str]
    offset: int
    stride: int
    singly: bool


class News(NamedTuple):
    """What has happened in a reader since its last message."""

    counters: list[dict[str, int]]  # The increases, for each of the job's stores.
    warnings: list[tuple[str, type[Warning]]]
    records: list[logging.LogRecord]


class Delivery(NamedTuple):
    """A parcel with a list of the next `steps` items, or the `error` of the next step, or only news."""

    steps: int
    parcel: Any
    error: BaseException | None
    loading: bool  # Whether some of the iteration is not in memory yet.
    tokens: tuple[int, int]  # The increases of the tally.
    news: News | None
