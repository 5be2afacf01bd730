"""Reading a stretch of a recording, at its own rate and with its own channels."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streamshard.decode.containers import MP4, format_of, open_container
from streamshard.decode.decoder import Encoded
from streamshard.errors import InputError

if TYPE_CHECKING:
    from av import AudioStream
    from av.container import InputContainer

Wave = NDArray[np.float32]  # [time, channels]
Choose = Callable[[int, int, int], slice]  # The stretch to read, given a recording's frames, channels and rate.
MOST_SAMPLES = 2**29  # Of one recording in all its channels, which is 2 GiB.


def check_size(samples: int) -> None:
    """Raises if a recording has too many samples, counted over all its channels."""
    if samples > MOST_SAMPLES:
        raise InputError(
            f"it has more samples in all its channels than the limit of {MOST_SAMPLES:,}. Take a stretch with "
            "seconds=, or convert with --offset and --duration"
        )


def read_array(value: Mapping[str, Any], choose: Choose) -> tuple[Wave, int]:
    """The chosen stretch and the rate of sound that Hugging Face Datasets has decoded already."""
    array = np.asarray(value["array"])
    rate = int(value.get("sampling_rate") or 0)
    if rate <= 0:
        raise InputError("it has an array, but no sampling_rate")
    if array.dtype.kind != "f" or array.ndim not in (1, 2) or not array.size:
        raise InputError(f"its array must hold floats on one or two axes, not {array.dtype} of shape {array.shape}")
    wave = np.atleast_2d(array)
    wave = wave.T if len(wave) < wave.shape[1] else wave  # Channels come first or last, and are fewer than the frames.
    return np.ascontiguousarray(wave[choose(len(wave), wave.shape[1], rate)], np.float32), rate


def read_file(file: Encoded, choose: Choose) -> tuple[Wave, int]:
    """The chosen stretch of a sound file and its rate, read by libsndfile or else by FFmpeg."""
    wave, rate = _by_libsndfile(file, choose) or _by_ffmpeg(file, choose)
    if not len(wave):
        raise InputError("it holds no sound")
    return wave, rate


def _by_libsndfile(file: Encoded, choose: Choose) -> tuple[Wave, int] | None:
    """The chosen stretch and its rate, or None if libsndfile cannot open the file or tell where it ends."""
    import soundfile

    from streamshard.inputs.audio import UNKNOWN_FRAMES, frames_of, is_lossy, read_stretch

    try:
        sound = soundfile.SoundFile(_readable(file))
    except soundfile.LibsndfileError:
        return None
    with sound:
        frames = frames_of(sound, file)
        if not (frames <= sound.frames < UNKNOWN_FRAMES and sound.seekable()):
            return None
        stretch = choose(frames, sound.channels, sound.samplerate)
        count = stretch.stop - stretch.start
        wave = read_stretch(sound, stretch.start, count, "float32")
        if len(wave) < count and not is_lossy(sound):
            raise InputError("it is shorter than its header says")
        # Recordings of a stream often stop before the length that they state, so a stretch can lie past the end.
        return None if len(wave) < count < frames else (wave, sound.samplerate)


def _readable(file: Encoded) -> int | io.BytesIO:
    """A descriptor for libsndfile to read and close. Each read of a Python object would take the GIL."""
    if not hasattr(os, "memfd_create"):
        return io.BytesIO(file)
    with open(os.memfd_create("sound"), "wb") as memory:
        memory.write(file)
        memory.seek(0)
        return os.dup(memory.fileno())


def _by_ffmpeg(file: Encoded, choose: Choose) -> tuple[Wave, int]:
    """The chosen stretch of the file's first sound track, and its rate."""
    with open_container(file) as container:
        stream = next(iter(container.streams.audio), None)
        if stream is None or not stream.codec_context or not stream.rate:
            raise InputError("it has no sound track in a known codec")
        rate, channels = stream.rate, stream.channels
        # Only MP4 states a track's exact length, which leaves out the silence that fills the codec's last frame.
        frames = round((stream.duration or 0) * (stream.time_base or 0) * rate) if format_of(container) == MP4 else 0
        stretch = choose(frames, channels, rate) if frames else slice(0, MOST_SAMPLES + 1)
        pieces = [np.zeros((0, channels), np.float32)]
        at = 0
        for piece in _pieces(container, stream):
            if at + len(piece) > stretch.start:
                pieces.append(piece[max(0, stretch.start - at) : stretch.stop - at])
            at += len(piece)
            check_size((min(at, stretch.stop) - stretch.start) * channels)
            if at >= stretch.stop:
                break
    wave = np.concatenate(pieces)
    return wave if frames else wave[choose(len(wave), channels, rate)], rate


def _pieces(container: InputContainer, stream: AudioStream) -> Iterator[Wave]:
    """Yields a sound track's decoded frames as float32 [time, channels]."""
    import av

    channels = stream.channels
    to_floats = av.AudioResampler("flt", stream.layout, stream.rate)
    for frame in container.decode(stream):
        for converted in to_floats.resample(frame):
            yield np.asarray(converted.to_ndarray(), np.float32).reshape(-1, channels)
