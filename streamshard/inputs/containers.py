"""Opening the bytes of a video or a recording with PyAV, which may read those bytes and nothing else."""

from __future__ import annotations

import io
from typing import Any

from streamshard.errors import InputError, SettingsError

# FFmpeg also knows playlists and scripts, such as HLS and concat, which name other files and URLs for it to open.
_VIDEO_FORMATS = "mov,matroska,avi,flv,mpeg,mpegts,asf,ogg,gif,yuv4mpegpipe"
_AUDIO_FORMATS = "wav,w64,flac,mp3,aac,aiff,au,caf,nistsphere,amr,wv"
_RESTRICTIONS = {"format_whitelist": f"{_VIDEO_FORMATS},{_AUDIO_FORMATS}", "protocol_whitelist": "none"}


def open_container(file: bytes | memoryview) -> Any:
    """PyAV's container of a file, for a `with` statement. Raises `InputError` unless it is in an ordinary format."""
    try:
        import av
    except ImportError as error:
        raise SettingsError(f"Reading this file needs PyAV ({error}): pip install 'streamshard[video]'") from error
    try:
        return av.open(io.BytesIO(file), "r", container_options=dict(_RESTRICTIONS), metadata_errors="replace")
    except (av.FFmpegError, OSError, ValueError):
        reason = f"it is damaged, or no video or audio in a known format, and starts with {bytes(file[:12])!r}"
        raise InputError(reason) from None
