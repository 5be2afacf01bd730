"""Telling sound, images and video by their first bytes, since a name can say anything."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

HEAD_BYTES = 1024
Kind = Literal["audio", "image", "video", "other"]

# Each table gives the start of a file by its usual suffix. The first match wins.
_AUDIO = {
    "wav": rb"(RIFF|RIFX|RF64|BW64)....WAVE",
    "w64": rb"riff\x2e\x91\xcf\x11",
    "flac": rb"fLaC[\x00\x80]",
    "opus": rb"OggS.{24}OpusHead",
    "ogg": rb"OggS.{24}(\x01vorbis|\x7fFLAC|Speex)",
    # A tag, or a frame of MP2 or MP3 with a valid bit rate and sample rate.
    "mp3": rb"ID3[\x02-\x04]\x00|\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd][%s]"
    % re.escape(bytes(n for n in range(0x10, 0xF0) if n & 12 != 12)),
    "aac": rb"\xff[\xf1\xf9][\x40-\x73]",
    "m4a": rb"....ftypM4[ABP] ",
    "aiff": rb"FORM....AIF[FC]",
    "au": rb"\.snd\x00",
    "caf": rb"caff\x00\x01",
    "sph": rb"NIST_1A\n",
    "amr": rb"#!AMR",
    "wv": rb"wvpk...\x00",
}
_IMAGES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG\r\n",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "dcm": rb".{128}DICM",
    "tiff": rb"II[*+]\x00|MM\x00[*+]",
    "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00",
    "pnm": rb"P[1-6Ff]\s+(#[^\n]*\n\s*)*\d+\s+\d+\s",
    "jp2": rb"\x00\x00\x00\x0cjP  ",
    "j2k": rb"\xff\x4f\xff\x51",
    "jxl": rb"\x00\x00\x00\x0cJXL |\xff\x0a",
    "exr": rb"v/1\x01",
    "hdr": rb"#\?(RADIANCE|RGBE)\n",
    "qoi": rb"qoif\x00",
    "psd": rb"8BPS\x00",
    "ico": rb"\x00\x00\x01\x00[^\x00]\x00",
    "svg": rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg[\s>]",
    "avif": rb"\x00...ftypavi[fs]",
    "heic": rb"\x00...ftyp(hei[cmsx]|mif1)",
}
_VIDEOS = {
    "mov": rb"\x00...(ftypqt  |moov|wide)|....mdat",
    "mp4": rb"\x00...ftyp",
    "avi": rb"RIFF....AVI ",
    "webm": rb"\x1a\x45\xdf\xa3.{0,64}webm",
    "mkv": rb"\x1a\x45\xdf\xa3",
    "ogv": rb"OggS\x00",
    "flv": rb"FLV\x01",
    "wmv": rb"\x30\x26\xb2\x75\x8e\x66",
    "y4m": rb"YUV4MPEG2 ",
    "mpg": rb"\x00\x00\x01[\xba\xb3]",
    "ts": rb"G[\x00-\x1f\x40-\x5f].[\x10-\x3f].{184}(G[\x00-\x1f\x40-\x5f].{186}){3}",
}
_STARTS: dict[Kind, dict[str, bytes]] = {
    "audio": _AUDIO,
    "image": _IMAGES,
    "video": _VIDEOS,
    "other": {"mid": rb"MThd\x00"},
}
_KINDS = {suffix: kind for kind, starts in _STARTS.items() for suffix in starts}
_ANY_START = re.compile(
    b"|".join(b"(?P<%s>%s)" % (suffix.encode(), _STARTS[kind][suffix]) for suffix, kind in _KINDS.items()), re.DOTALL
)
_FIELD_NAMES: dict[Kind, re.Pattern[str]] = {
    "audio": re.compile(r"(.*[._])?(audio|speech|wav|waveform|flac|mp3|ogg|opus|m4a|mel|fbank|spectrogram)"),
    "image": re.compile(r"(.*[._])?(images?|img|jpe?g|png|webp)"),
    "video": re.compile(r"(.*[._])?(videos?|mp4|webm|mkv|mov|avi)"),
}


class MediaType(NamedTuple):
    kind: Kind
    suffix: str


def media_type(content: bytes) -> MediaType | None:
    """What kind of file starts like this, if it is a recording, an image or a video."""
    found = _ANY_START.match(content, 0, HEAD_BYTES)
    return MediaType(_KINDS[found.lastgroup], found.lastgroup) if found and found.lastgroup else None


def kind_by_content(content: bytes) -> Kind | None:
    """Whether a file is an "image", "audio" or "video" by its first bytes, or None."""
    found = media_type(content)
    return found.kind if found else None


def kind_by_name(path: tuple[str, ...]) -> Kind | None:
    """What the bytes in a field are meant to be, if it has a name such as `flac` or `image.bytes`."""
    own = path[-2] if len(path) > 1 and path[-1] == "bytes" else path[-1]
    return next((kind for kind, names in _FIELD_NAMES.items() if names.fullmatch(own)), None)


def is_sound(content: bytes) -> bool:
    return kind_by_content(content) == "audio"


def is_media(content: bytes) -> bool:
    return media_type(content) is not None
