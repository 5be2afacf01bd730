"""The decoder of sound."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from streamshard.arguments import is_real, switch, whole_number
from streamshard.batching.allocation import empty
from streamshard.batching.keys import LENGTHS, OFFSETS
from streamshard.decode.decoder import Column, Decoder
from streamshard.decode.waves import Wave, check_size, read_array, read_file
from streamshard.errors import SettingsError
from streamshard.format.nested import Ints, offsets_of, round_up
from streamshard.source.views.counted import Count

_HIGHEST_RATE = 768_000
_MOST_SECONDS = 86_400


class Audio(Decoder):
    """Decodes sound of any usual format to float32, as `[batch, time]` padded to the longest, with `<name>_lengths`.

    Args:
        rate: The samples a second, to which every recording is resampled.
        mono: Whether the channels are averaged. If not, the shape is `[batch, channels, time]`, with at least two
            channels, and a mono recording is repeated in each. A jagged field is `[time]` or `[time, channels]`.
        seconds: The length of a random stretch to take. A shorter recording stays whole. A budget on `duration_ms`
            then counts the stretch.

    Example:
        ss.Dataset(url, max_tokens=600_000, decode={"data": ss.decode.Audio(16_000)})
    """

    extra = "audio"
    libraries = ("soundfile", "soxr", "av")

    def __init__(self, rate: int, mono: bool = True, seconds: float | None = None) -> None:
        self.rate = whole_number(rate, "rate", most=_HIGHEST_RATE)
        self.mono = switch(mono, "mono")
        if seconds is not None and not (is_real(seconds) and 1 / self.rate <= seconds <= _MOST_SECONDS):
            raise SettingsError(f"seconds must be a number from 1 / rate to {_MOST_SECONDS:,}, not {seconds!r:.80}.")
        self.most_samples = None if seconds is None else round(float(seconds) * self.rate)

    def counts(self, multiple: int) -> Mapping[str, Count]:
        most = None if self.most_samples is None else math.ceil(Fraction(1000 * self.most_samples, self.rate))
        step = Fraction(1000 * multiple, self.rate) if multiple > 1 else Fraction(1)
        return {"duration_ms": Count(most=most, step=step)}

    def __call__(self, column: Column) -> dict[str, Any]:
        waves = column.each(functools.partial(self._decode_row, column))
        lengths = np.zeros(len(column.values), np.int64)
        lengths[list(waves)] = [len(wave) for wave in waves.values()]
        channels = 1 if self.mono else max([2, *(wave.shape[1] for wave in waves.values())])
        if column.jagged:
            return self._jagged(waves, offsets_of(lengths), channels)
        time = round_up(int(lengths.max(initial=1)), column.multiple)
        batch = empty((len(lengths), channels, time), np.dtype(np.float32))
        for row, length in enumerate(lengths.tolist()):
            batch[row, :, length:] = column.pad
        for row, wave in waves.items():
            _write(wave, batch[row, :, : len(wave)].T)
        return {"": batch.reshape(len(lengths), time) if self.mono else batch, LENGTHS: lengths}

    def _jagged(self, waves: Mapping[int, Wave], offsets: Ints, channels: int) -> dict[str, Any]:
        """The recordings end to end in one array, with their offsets."""
        batch = empty((int(offsets[-1]), channels), np.dtype(np.float32))
        for row, wave in waves.items():
            _write(wave, batch[offsets[row] : offsets[row + 1]])
        return {"": batch.reshape(-1) if self.mono else batch, OFFSETS: offsets}

    def _decode_row(self, column: Column, row: int) -> Wave:
        """One row's recording or its random stretch, at this decoder's rate, and in mono if that was asked for."""
        import soxr

        value = column.values[row]
        choose = functools.partial(self._stretch, column.draws[row, 0])
        if isinstance(value, Mapping) and value.get("array") is not None:
            wave, rate = read_array(value, choose)
        else:
            wave, rate = read_file(column.file(row), choose)
        if self.mono and wave.shape[1] > 1:  # Numpy's mean is many times slower along so short an axis.
            wave = (functools.reduce(np.add, wave.T) / np.float32(wave.shape[1]))[:, None]
        # Resampling rounds to the nearest sample, which must not take a batch past its budget of milliseconds.
        most = -(-1000 * len(wave) // rate) * self.rate // 1000
        if rate != self.rate:
            wave = soxr.resample(wave, rate, self.rate)
        return wave[:most][: self.most_samples]

    def _stretch(self, draw: float, frames: int, channels: int, rate: int) -> slice:
        """The frames to take of a recording of this size."""
        count = frames if self.most_samples is None else min(frames, -(-self.most_samples * rate // self.rate))
        check_size(max(count, count * self.rate // rate) * channels)
        start = int(draw * (frames - count + 1))
        return slice(start, start + count)


def _write(wave: Wave, out: Wave) -> None:
    """Copies a recording to its place in a batch. A mono one fills every channel, and any other leaves zeros."""
    filled = out.shape[1] if wave.shape[1] == 1 else wave.shape[1]
    out[:, :filled] = wave
    out[:, filled:] = 0
