"""Opening a file of sound or video with FFmpeg, which must read nothing but that file."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

from streamshard.decode.decoder import Encoded
from streamshard.errors import InputError
from streamshard.inputs.images import MOST_PIXELS

if TYPE_CHECKING:
    from av.container import InputContainer

MP4 = "mov"  # FFmpeg's first name for MP4, M4A and QuickTime.
# Among FFmpeg's other formats are playlists and scripts, which name files and URLs to open.
_FORMATS = f"{MP4},matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,aac,ac3,eac3,amr,caf,flac,mp3,wav,wv"
CODEC_OPTIONS = {"max_pixels": str(MOST_PIXELS)}  # A stream's frames may be larger than its header says.


def open_container(file: Encoded) -> InputContainer:
    """A file's bytes opened by FFmpeg, which may open nothing else. Raises unless its format is an allowed one."""
    import av

    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", **CODEC_OPTIONS}
    try:
        return av.open(io.BytesIO(file), "r", options=options, metadata_errors="replace")
    except (av.FFmpegError, OSError):
        raise InputError(
            f"it is damaged, or no sound or video in a known format, and starts with {bytes(file[:12])!r}"
        ) from None


def format_of(container: InputContainer) -> str:
    """FFmpeg's first name for the container's format, such as "mov" or "avi"."""
    return container.format.name.partition(",")[0]
