"""The warning for audio whose length, by default, became that of its transcript."""

from __future__ import annotations

import re
import warnings

from pyarrow import types

from streamshard.format.manifest import Manifest
from streamshard.format.nested import Path, find, is_record, type_at
from streamshard.format.numbers import innermost
from streamshard.format.summary import Summary

_DURATION = re.compile(r"duration(_ms|_s|_secs?|_seconds)?")
_RECORDING = re.compile(r"(.*[._])?(audio|speech|wav|waveform|flac|mp3|ogg|opus|m4a|mel|fbank|spectrogram)")
_SHORTEST_WAVEFORM = 8000  # half a second at 16 kHz


def warn_if_audio(written: Manifest, stacklevel: int) -> None:
    """Warns if samples with audio are measured by their tokens, since a budget would then not bound the audio."""
    if written.indexing.length != "tokens" or (name := _audio_field(written.summary)) is None:
        return
    path = find(written.summary.type, name) or ()
    kind, sizes = type_at(written.summary.type, path), written.summary.fields.get(path)
    if types.is_floating(kind):
        advice = f"--length {name}, with --length-scale 1000 if it counts seconds"
    elif is_record(kind) or (sizes and sizes.largest and sizes.smallest[0] == sizes.largest[0]):
        advice = "--length and a field that holds the duration"  # A length is the size of the first axis.
    else:
        advice = f"--length {name}"
    warnings.warn(
        f'The samples seem to be audio, as they have "{name}", but their length is that of "tokens". So max_tokens '
        f"will not limit the audio in a batch. Write them again with {advice} (length= in Python), or with "
        "--length tokens if that is what you want.",
        stacklevel=stacklevel + 1,
    )


def _may_be_sound(path: Path, largest: tuple[int, ...]) -> bool:
    """Whether floats may be a spectrogram or a waveform. A plain list must be named like one, or be as long."""
    if len(largest) == 1:
        return largest[0] >= _SHORTEST_WAVEFORM or any(map(_RECORDING.fullmatch, path))
    return len(largest) == 2


def _audio_field(summary: Summary) -> str | None:
    """A duration, else floats that vary in length and far outnumber the tokens, else a recording, by its name."""
    names = [field.name for field in summary.type if not types.is_null(field.type) and not types.is_string(field.type)]
    durations = sorted(filter(_DURATION.fullmatch, names), key=lambda name: name != "duration_ms")
    tokens = summary.fields.get(("tokens",))
    most = max(tokens.largest, default=0) if tokens else 0
    signals = [
        ".".join(path)
        for path, field in summary.fields.items()
        if types.is_floating(innermost(type_at(summary.type, path)))
        and _may_be_sound(path, field.largest)
        and any(low < high and high > 2 * most for low, high in zip(field.smallest, field.largest, strict=True))
    ]
    return next(iter([*durations, *signals, *filter(_RECORDING.fullmatch, names)]), None)
