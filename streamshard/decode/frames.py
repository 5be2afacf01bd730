"""Reading some frames of a video, with as little decoding as they need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streamshard.decode.containers import CODEC_OPTIONS, format_of, open_container
from streamshard.decode.decoder import Encoded
from streamshard.decode.framing import check_pixels
from streamshard.decode.pixels import Pixels
from streamshard.errors import InputError
from streamshard.format.nested import Ints
from streamshard.inputs.images import MOST_PIXELS

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

MOST_FRAMES = 2_000_000  # Of a video, which is 18 hours at 30 a second.
_MOST_REPEATED = 2**30  # Bytes by which the frames that an index lists may exceed the file, as an edit list can loop.
_ROUNDING = 0.0011  # Seconds by which the time between two frames is off where a container keeps milliseconds.
_USUAL_FPS = 25  # FFmpeg's own guess.


@dataclass(frozen=True)
class FrameTimes:
    """When each frame starts to be shown, and when the last one ends, in seconds from the first."""

    starts: NDArray[np.float64]
    end: float

    @property
    def tolerance(self) -> float:
        """The seconds by which a time may fall short of a frame's start and still count as that frame's."""
        return min(_ROUNDING, (self.end - float(self.starts[-1])) / 4)

    def shown_at(self, times: NDArray[np.float64]) -> Ints:
        """The number of the frame that is shown at each of these times, without those after the end."""
        late = times + self.tolerance
        return np.searchsorted(self.starts, late[late < self.end], "right") - 1


def read_frames(file: Encoded, choose: Callable[[FrameTimes], Ints], write: Callable[[Ints, Pixels], None]) -> int:
    """Decodes the frames that `choose` picks, calls `write(places, pixels)` for each, and returns the clip's length."""
    with open_container(file) as container:
        stream = _video_stream(container)
        packets = _packets(container, stream, len(file))
        shown = [packet for packet in packets if not packet.is_discard]  # An edit list hides the others.
        # AVI has only the times of decoding, which are not those of showing once frames are reordered.
        is_reordered = format_of(container) == "avi" and stream.codec_context.has_b_frames
        if not is_reordered and (stamps := _stamps([packet.pts for packet in shown])):
            last = next(packet for packet in shown if packet.pts == stamps[-1])
            chosen = choose(_timeline(stream, stamps, last.duration))
            numbers = {stamps[number]: number for number in chosen.tolist()}
            frames = _decode_only(stream, packets, set(numbers))
            if _write_all(stream, ((numbers.get(frame.pts, -1), frame) for frame in frames), chosen, write):
                return len(chosen)
        # Not every packet is a frame with a time, so only decoding them all shows which frames there are.
        times = [frame.pts for frame in _decode(stream, packets)]
        if not times:
            raise InputError("it has no frames")
        chosen = choose(_timeline(stream, _stamps(times), None, len(times)))
        if not _write_all(stream, enumerate(_decode(stream, packets)), chosen, write):
            raise InputError("some of its frames are missing")
        return len(chosen)


def _video_stream(container: InputContainer) -> VideoStream:
    """The first video track that is no cover picture, set up for decoding. Raises if it is missing or too large."""
    import av

    cover = av.stream.Disposition.attached_pic
    stream = next((one for one in container.streams.video if not one.disposition & cover), None)
    if stream is None or not stream.codec_context:
        raise InputError("it has no video track in a known codec")
    codec = stream.codec_context
    check_pixels(codec.height, codec.width)
    if not codec.width:  # FFmpeg forgets a size that it has refused.
        raise InputError(f"its header is damaged, or its frames have more pixels than the limit of {MOST_PIXELS:,}")
    codec.options = dict(CODEC_OPTIONS)
    codec.thread_count = 1
    return stream


def _packets(container: InputContainer, stream: VideoStream, file_size: int) -> list[Any]:
    """The stream's encoded frames, in the order of decoding."""
    packets = []
    size = 0
    for packet in container.demux(stream):
        size += packet.size
        if packet.is_corrupt or size > file_size + _MOST_REPEATED:
            raise InputError("it is damaged or cut short")
        if packet.size:
            packets.append(packet)
        if max(len(packets), stream.frames) > MOST_FRAMES:
            raise InputError(f"it has more frames than the limit of {MOST_FRAMES:,}")
    return packets


def _stamps(times: Sequence[Any]) -> list[int]:
    """The times in order, or none unless each frame has one of its own."""
    return sorted(times) if len(set(times) - {None}) == len(times) else []


def _timeline(stream: VideoStream, stamps: Sequence[int], last_ticks: int | None, count: int = 0) -> FrameTimes:
    """The frames' times in seconds, from their `stamps`, or without those for `count` frames at the stream's rate."""
    tick = float(stream.time_base or 0)
    gap = 1 / float(stream.guessed_rate or _USUAL_FPS)
    starts = (np.array(stamps) - stamps[0]) * tick if stamps else np.arange(count) * gap
    return FrameTimes(starts.astype(np.float64), float(starts[-1]) + (max(0, last_ticks or 0) * tick or gap))


def _decode_only(stream: VideoStream, packets: Sequence[Any], wanted: set[int]) -> Iterator[VideoFrame]:
    """The frames with the wanted times, and some that they depend on."""
    spans: list[list[int]] = []
    keys = [0]
    for number, packet in enumerate(packets):
        if packet.is_keyframe and packet.pts is not None:
            keys.append(number)
        if packet.pts in wanted:
            # In an open group of pictures, a frame that is shown before its key frame needs the group before too.
            first = next(key for key in reversed(keys) if not key or packets[key].pts <= packet.pts)
            while spans and first <= spans[-1][1]:
                first = min(first, spans.pop()[0])
            spans.append([first, number])
    for first, last in spans:
        yield from _decode(stream, packets[first : last + 1], wanted)


def _decode(stream: VideoStream, packets: Sequence[Any], wanted: set[int] | None = None) -> Iterator[VideoFrame]:
    """Yields the frames of these packets. It may skip those that are neither `wanted` nor needed by others."""
    import av

    codec = stream.codec_context
    codec.flush_buffers()
    # In HEVC, a frame that is marked as no reference may still be one for a higher temporal layer.
    can_skip = codec.name == "h264"
    try:
        for packet in packets:
            codec.skip_frame = "NONREF" if can_skip and wanted and packet.pts not in wanted else "DEFAULT"
            yield from codec.decode(packet)
        yield from codec.decode(None)
    except av.FFmpegError as error:  # It gives no reason of its own for a frame that is too large.
        raise InputError(
            f"a frame is damaged, or has more pixels than the limit of {MOST_PIXELS:,} ({error.strerror})"
        ) from None


def _write_all(
    stream: VideoStream, frames: Iterable[tuple[int, VideoFrame]], chosen: Ints, write: Callable[[Ints, Pixels], None]
) -> bool:
    """Writes the chosen ones of these numbered frames, and says whether all of them came."""
    from av.video.reformatter import VideoReformatter

    missing = set(chosen.tolist())
    colours = VideoReformatter()
    height, width = stream.codec_context.height, stream.codec_context.width
    width = max(1, round(width * (stream.sample_aspect_ratio or 1)))  # Stored pixels need not be square.
    check_pixels(height, width)
    for number, frame in frames:
        if frame.is_corrupt:
            raise InputError("one of its frames is damaged")
        if number in missing:
            rgb = colours.reformat(frame, width, height, "rgb24", threads=1)
            write(np.flatnonzero(chosen == number), _upright(np.asarray(rgb.to_ndarray(), np.uint8), frame))
            missing.remove(number)
        if not missing:
            break
    return not missing


def _upright(pixels: Pixels, frame: VideoFrame) -> Pixels:
    """Turns and mirrors a frame as its display matrix says."""
    if not frame.rotation:
        return pixels
    matrix = frame.side_data.get("DISPLAYMATRIX")
    assert matrix is not None
    (across, to_down, _), (to_across, down, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    if abs(to_down) > abs(across):
        pixels = pixels.transpose(1, 0, 2)
        across = to_across
        down = to_down
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
