"""Cutting clips out of a recording, by reading only the stretches that they need."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

from streamshard.errors import InputError, SettingsError
from streamshard.inputs.audio import frames_of, is_lossy, read_stretch
from streamshard.inputs.files import MAX_WHOLE_BYTES, File, opened, read_whole

_OVERHANG_SECONDS = 0.5  # By which a clip may seem to end after its recording, as Lhotse allows.
_ROUNDING_SECONDS = 0.01  # Tables give times to two decimals, so a clip may seem to end this much too early.
_READ_BYTES = 128 << 10
_WIDE = {"PCM_24": "PCM_24", "PCM_32": "PCM_32", "ALAC_20": "PCM_24", "ALAC_24": "PCM_24", "ALAC_32": "PCM_32"}


class Cut(NamedTuple):
    """A clip's start and length in seconds. With no `duration` it lasts to the recording's end."""

    offset: float
    duration: float | None


class _Watched(io.BufferedReader):
    """Keeps a failure of the storage, which libsndfile would take for the end of the file."""

    failure: Exception | None = None

    def readinto(self, buffer: Any) -> int:
        """Reads into the buffer. After an error, it keeps that in `failure` and reads nothing."""
        try:
            return 0 if self.failure else super().readinto(buffer)
        except Exception as error:
            self.failure = error
            return 0


def cut_out(file: File, cuts: Sequence[Cut]) -> list[bytes | InputError]:
    """Each clip as a file of its own with the recording's very samples, or the reason why it cannot be cut."""
    try:
        import soundfile
    except (ImportError, OSError) as error:
        reason = f"--offset and --duration need soundfile ({error}). pip install 'streamshard[audio]'."
        raise SettingsError(reason) from error

    class Recording(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False  # Or soundfile would seek after each read, which restarts a lossy decoder.

    clips: list[bytes | InputError] = []
    with opened(file) as stream:
        source = _Watched(stream.raw, _READ_BYTES)
        # A decoder that has met damage may not recover, so the next clip gets a new one.
        while len(clips) < len(cuts):
            source.seek(0)
            try:
                with Recording(source) as sound:
                    for cut in cuts[len(clips) :]:
                        _check_end_is_known(sound, cut, file)
                        _check_fits(sound, cut)
                        is_whole = _is_whole_lossy(sound, cut) and file.size <= MAX_WHOLE_BYTES
                        clips.append(read_whole([file])[0] if is_whole else _clip(sound, cut))
            except InputError as error:
                if error.file:  # The file changed, which is no fault of the clip.
                    raise
                clips.append(error)
            except RuntimeError as error:
                clips.append(_undecodable(getattr(error, "error_string", str(error)).rstrip(".")))
            if source.failure:
                raise source.failure
    return clips


def _undecodable(detail: str) -> InputError:
    """The error for a recording from which soundfile cannot cut a clip."""
    return InputError(f"is damaged, or in a codec that soundfile cannot cut ({detail}). Write it again as WAV or FLAC")


def _check_end_is_known(sound: Any, cut: Cut, file: File) -> None:
    """Refuses a clip that reaches where libsndfile takes an MP3 to end, if that is only its guess and too early."""
    guessed = sound.frames / sound.samplerate
    stops_before = cut.duration is not None and cut.offset + cut.duration < guessed - _ROUNDING_SECONDS
    if sound.subtype != "MPEG_LAYER_III" or stops_before or file.size > MAX_WHOLE_BYTES:
        return
    length = frames_of(sound, read_whole([file])[0]) / sound.samplerate
    is_all = cut.offset == 0 and cut.duration is None
    if length - guessed > _OVERHANG_SECONDS and not is_all:
        raise InputError("is an MP3 that does not state its length, so it cannot be cut. Write it again as FLAC")


def _check_fits(sound: Any, cut: Cut) -> None:
    """Refuses a clip that starts after the recording's end, or ends too far beyond it."""
    length = sound.frames / sound.samplerate
    end = length if cut.duration is None else cut.offset + cut.duration
    if cut.offset >= length or round(end - length, 6) > _OVERHANG_SECONDS:
        wanted = f"from {cut.offset:.10g} s" + ("" if cut.duration is None else f" to {end:.10g} s")
        raise InputError(f"ends at {length:.10g} s, so it has no clip {wanted}. Give the times in seconds, fix the row")


def _is_whole_lossy(sound: Any, cut: Cut) -> bool:
    """Whether the clip is all of a recording that would grow many times if it were decoded."""
    reaches_end = cut.duration is None or cut.duration >= sound.frames / sound.samplerate - _ROUNDING_SECONDS
    return cut.offset == 0 and reaches_end and is_lossy(sound)


def _clip(sound: Any, cut: Cut) -> bytes:
    """One clip of an open recording, as the bytes of an audio file."""
    rate = sound.samplerate
    start = round(cut.offset * rate)
    count = min(sound.frames - start, sound.frames if cut.duration is None else round(cut.duration * rate))
    if not 0 < count * sound.channels * 4 <= MAX_WHOLE_BYTES:
        raise InputError(f"gives a clip that is empty, or above {MAX_WHOLE_BYTES >> 30} GiB once decoded. Fix the row")
    lossy = is_lossy(sound)
    subtype = "FLOAT" if lossy else sound.subtype
    if subtype not in ("FLOAT", "DOUBLE"):
        subtype = _WIDE.get(subtype)
    samples = read_stretch(sound, start, count, {"FLOAT": "float32", "DOUBLE": "float64"}.get(subtype or "", "int32"))
    if len(samples) < count:
        raise _undecodable("it is shorter than its header says")
    return _encoded(samples, rate, subtype or "PCM_16", "FLAC" if sound.format == "FLAC" else "WAV")


def _encoded(samples: Any, rate: int, subtype: str, container: str) -> bytes:
    """Audio samples as a file's bytes, which are the same in every run."""
    import soundfile

    soundfile.write(clip := io.BytesIO(), samples, rate, subtype, format=container)
    content = clip.getvalue()
    if subtype in ("FLOAT", "DOUBLE") and (peak := content.find(b"PEAK", 0, content.find(b"data"))) >= 0:
        # This header holds the time of writing, which would give each conversion another fingerprint.
        return content[: peak + 12] + bytes(4) + content[peak + 16 :]
    return content
