"""The decoder of video."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from streamshard.arguments import is_real, whole_number
from streamshard.batching.allocation import empty
from streamshard.batching.keys import LENGTHS, OFFSETS
from streamshard.decode.decoder import Column, Decoder
from streamshard.decode.frames import FrameTimes, read_frames
from streamshard.decode.framing import DEFAULT_RATIO, DEFAULT_SCALE, FRAMING_DRAWS, Framing, Size
from streamshard.decode.pixels import write_crop
from streamshard.errors import SettingsError
from streamshard.format.nested import Ints, offsets_of
from streamshard.source.views.counted import Count

_START = FRAMING_DRAWS  # The place of this draw.
_MOST_FRAMES = 65_536
_LEAST_FPS, _MOST_FPS = 0.001, 1000


class Video(Decoder):
    """Decodes a clip of each video to uint8 RGB, as `[batch, frames, 3, height, width]`, with `<name>_lengths`.

    All frames of a clip have one crop and flip. A video that is too short is padded with zeros, and `<name>_lengths`
    has the number of real frames.

    Args:
        frames: The frames in a clip.
        size: A side, a height and a width, or a dict of those by the value of the Dataset's `group_by`.
        fps: The clip's frames a second, whatever the video's own rate. Without it, the frames span the video.
        start: With `fps`, where the clip lies: "random", "center", or at so many seconds. Without `fps`, only
            seconds have an effect, and the frames span the rest.
        crop: "center" scales a frame to cover `size`, and takes the middle. "random" is torchvision's
            `RandomResizedCrop`. None stretches the whole frame.
        resize: With "center", the short side of the scaled frame.
        flip: Whether half of the clips are mirrored.
        scale: With "random", the least and the most of a frame's area that a crop takes.
        ratio: With "random", the least and the most that a crop's width is over its height.

    Example:
        ss.Dataset(url, batch_size=8, decode={"data": ss.decode.Video(16, 224, fps=8, crop="random", flip=True)})
    """

    extra = "video"
    libraries = ("av",)

    def __init__(
        self,
        frames: int,
        size: Size | Mapping[Any, Size],
        fps: float | None = None,
        start: Literal["random", "center"] | float = "random",
        crop: Literal["center", "random"] | None = "center",
        resize: int | None = None,
        flip: bool = False,
        scale: tuple[float, float] = DEFAULT_SCALE,
        ratio: tuple[float, float] = DEFAULT_RATIO,
    ) -> None:
        self.frames = whole_number(frames, "frames", most=_MOST_FRAMES)
        if fps is not None and not (is_real(fps) and _LEAST_FPS <= fps <= _MOST_FPS):
            raise SettingsError(f"fps must be a number from {_LEAST_FPS} to {_MOST_FPS:,}, not {fps!r:.80}.")
        if not (start in ("random", "center") if isinstance(start, str) else is_real(start) and 0 <= start < math.inf):
            raise SettingsError(f'start must be "random", "center" or seconds from 0 up, not {start!r:.80}.')
        self.fps = None if fps is None else float(fps)
        self.start = start if isinstance(start, str) else float(start)
        self.framing = Framing.of(size, crop, resize, flip, scale, ratio)
        self.groups = self.framing.groups

    def counts(self, multiple: int) -> Mapping[str, Count]:
        """The frames and milliseconds that a budget counts for a clip, however short its video is."""
        span = None if self.fps is None else math.ceil(round(1000 * self.frames / self.fps, 6))
        return {"frames": Count(self.frames, self.frames), "duration_ms": Count(span or 0, span)}

    def __call__(self, column: Column) -> dict[str, Any]:
        clips = empty((len(column.values), self.frames, 3, *self.framing.size(column.group)), np.dtype(np.uint8))
        decoded = column.each(lambda row: self._decode_row(column, row, clips[row]))
        lengths = np.array([decoded.get(row, 0) for row in range(len(clips))], np.int64)
        if column.jagged:
            return {"": clips[np.arange(self.frames) < lengths[:, None]], OFFSETS: offsets_of(lengths)}
        for clip, length in zip(clips, lengths.tolist(), strict=True):
            clip[length:] = 0
        return {"": clips, LENGTHS: lengths}

    def _decode_row(self, column: Column, row: int, out: NDArray[np.uint8]) -> int:
        """Fills the first frames of `out`, and returns how many."""
        draws = column.draws[row].tolist()
        size = self.framing.size(column.group)

        def write(places: Ints, pixels: NDArray[np.uint8]) -> None:
            write_crop(pixels, self.framing.crop(len(pixels), pixels.shape[1], size, draws), out[places[0]])
            out[places[1:]] = out[places[0]]

        return read_frames(column.file(row), lambda timeline: self._choose(timeline, draws[_START]), write)

    def _choose(self, timeline: FrameTimes, draw: float) -> Ints:
        """The numbers of the clip's frames in the video."""
        if self.fps is None:
            return self._spanning(timeline)
        offsets = np.arange(self.frames) / self.fps
        if isinstance(self.start, str):
            random, center = draw * (timeline.end - offsets[-1]), (timeline.end - self.frames / self.fps) / 2
            latest = timeline.end - offsets[-1] - 3 * timeline.tolerance  # From there, the last frame is still shown.
            about = max(0, min(random if self.start == "random" else center, latest))
            # From the start of a frame, a clip at the video's own rate neither repeats nor misses any.
            return timeline.shown_at(timeline.starts[timeline.shown_at(np.array([about]))] + offsets)
        return timeline.shown_at(self.start + offsets)

    def _spanning(self, timeline: FrameTimes) -> Ints:
        """The numbers of frames spread evenly from the start to the video's end, or of all if they are too few."""
        start = 0 if isinstance(self.start, str) else self.start
        shown = timeline.shown_at(np.array([start]))
        rest = np.arange(shown[0], len(timeline.starts)) if len(shown) else shown
        if len(rest) <= self.frames:
            return rest
        first, last = timeline.starts[rest[[0, -1]]]
        times = np.linspace(first, last, self.frames) if self.frames > 1 else np.array([(first + last) / 2])
        return timeline.shown_at(times)
