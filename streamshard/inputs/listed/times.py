"""The fields of a row that say which stretch of a recording it is about."""

from __future__ import annotations

import math
from dataclasses import dataclass

from streamshard.errors import InputError
from streamshard.inputs.clips import Cut
from streamshard.inputs.listed.row_values import Row, value_at

# What NeMo, Lhotse, Kaldi and SpeechBrain call them.
_ENDINGS = ("", "_time", "Time", "_sec", "_seconds", "_s", "_ms", "_sample", "_frame")
STARTS = tuple(word + ending for word in ("offset", "start", "begin", "audio_start") for ending in _ENDINGS)
_ENDS = tuple(word + ending for word in ("end", "stop", "audio_end") for ending in _ENDINGS)
USUAL_FIELDS = frozenset({*STARTS, *_ENDS, "duration"})
_DECODERS_DIFFER = 0.1  # Seconds by which two programs may disagree on a recording's length.
_COARSEST_ROUNDING = 1.0
_TICKS_PER_SECOND = (100, 1000, 8000, 16000, 22050, 24000, 32000, 44100, 48000)  # frames, milliseconds and samples


@dataclass(frozen=True)
class Times:
    """The fields of `--offset` and `--duration`. `has_no_offset` stands for `--offset none`."""

    offset: str | None = None
    duration: str | None = None
    has_no_offset: bool = False

    @property
    def flags(self) -> dict[str, str]:
        """The flag that names each field of times, by field."""
        return {name: flag for name, flag in ((self.offset, "--offset"), (self.duration, "--duration")) if name}

    def cut(self, row: Row) -> Cut | None:
        """The clip that a row asks for, or None for the whole file. As in NeMo, a duration of 0 means to the end."""
        offset, duration = _seconds(row, self.offset), _seconds(row, self.duration)
        return None if offset is None and not duration else Cut(offset or 0.0, duration or None)

    def unheeded(self, row: Row, stored_seconds: float) -> list[str]:
        """The fields which show that a row is about less than was stored for it, although no flag names them."""
        if self.has_no_offset or not stored_seconds or USUAL_FIELDS.isdisjoint(row):
            return []
        start_field, start = _first(row, (self.offset,) if self.offset else STARTS)
        if self.duration:
            return [start_field] if start and not self.offset else []
        end_field, end = _first(row, _ENDS)
        if start_field and _is_part_in_ticks(start, end, stored_seconds):
            return [start_field, end_field]
        span_field, span = _first(row, ("duration",))
        if not span:
            span_field, span = end_field, max(end - start, 0)
        if self.offset or not start:
            return [span_field] if span and stored_seconds >= span + _COARSEST_ROUNDING else []
        if not span:
            return [start_field] if start_field == "offset" and start < stored_seconds else []
        # A file that was cut beforehand is only as long as the span, whatever the start says.
        holds_span = stored_seconds > max(span + _DECODERS_DIFFER, start + span - _COARSEST_ROUNDING)
        return [start_field, span_field] if holds_span else []


def starts_late(row: Row) -> bool:
    """Whether a row has an `offset` above 0."""
    return _first(row, ("offset",))[1] > 0


def _is_part_in_ticks(start: float, end: float, stored_seconds: float) -> bool:
    """Whether times that are too far apart to be seconds mark a part of a recording, in some finer unit."""
    if end - start <= 2 * stored_seconds + _COARSEST_ROUNDING:
        return False
    if any(abs((end - start) / ticks - stored_seconds) <= _DECODERS_DIFFER for ticks in _TICKS_PER_SECOND):
        return False
    return any(
        (end - start) / ticks > _DECODERS_DIFFER and end / ticks <= stored_seconds + _DECODERS_DIFFER
        for ticks in _TICKS_PER_SECOND
    )


def _first(row: Row, names: tuple[str, ...]) -> tuple[str, float]:
    """The first of these fields that holds a number of seconds, with that number."""
    for name in names:
        if name in row and 0 <= (seconds := _number(row[name])) < math.inf:
            return name, seconds
    return "", 0


def _seconds(row: Row, name: str | None) -> float | None:
    """A row's time in this field, or None if it is empty. Anything but a number from 0 up is refused."""
    if name is None or (value := value_at(row, name)) in (None, ""):
        return None
    if not 0 <= (seconds := _number(value)) < math.inf:
        raise InputError(f'cannot be cut: "{name}" is {value!r:.40}, not a number of seconds from 0 up. Fix the row')
    return seconds


def _number(value: object) -> float:
    """The value as a float, or NaN if it is no number."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan
