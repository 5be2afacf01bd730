"""Telling sound, images and video by their first bytes, since a name can say anything."""

from __future__ import annotations

import re

HEAD_BYTES = 1024
_AUDIO = (
    rb"(RIFF|RIFX|RF64|BW64)....WAVE|riff\x2e\x91\xcf\x11",
    rb"fLaC[\x00\x80]",
    rb"OggS.{24}(\x01vorbis|OpusHead|\x7fFLAC|Speex)",
    rb"ID3[\x02-\x04]\x00",
    # A frame of MP2 or MP3 with a valid bit rate and sample rate, or one of AAC.
    rb"\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd][%s]" % re.escape(bytes(n for n in range(0x10, 0xF0) if n & 12 != 12)),
    rb"\xff[\xf1\xf9][\x40-\x73]",
    rb"....ftypM4[ABP] ",
    rb"FORM....AIF[FC]|\.snd\x00|caff\x00\x01|NIST_1A\n|#!AMR|wvpk...\x00",
)
_OTHER_MEDIA = (
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....(WEBP|AVI )|II[*+]\x00|MM\x00[*+]",
    rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00",
    rb"P[1-6Ff]\s+(#[^\n]*\n\s*)*\d+\s+\d+\s",
    rb"\x00\x00\x00\x0c(jP  |JXL )|\xff\x4f\xff\x51|\xff\x0a",  # JPEG 2000 and JPEG XL
    rb"v/1\x01|#\?(RADIANCE|RGBE)\n|qoif\x00|8BPS\x00|\x00\x00\x01\x00[^\x00]\x00|.{128}DICM",
    rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg[\s>]",
    rb"\x00...(ftyp|moov|wide)|....mdat",  # MP4, QuickTime, HEIF and AVIF
    rb"\x1a\x45\xdf\xa3|OggS\x00|FLV\x01|\x30\x26\xb2\x75\x8e\x66|YUV4MPEG2 |MThd\x00",
    rb"\x00\x00\x01[\xba\xb3]|G[\x00-\x1f\x40-\x5f].[\x10-\x3f].{184}(G[\x00-\x1f\x40-\x5f].{186}){3}",  # MPEG streams
)
_IS_AUDIO = re.compile(b"|".join(_AUDIO), re.DOTALL)
_IS_MEDIA = re.compile(b"|".join(_AUDIO + _OTHER_MEDIA), re.DOTALL)


def is_sound(content: bytes) -> bool:
    return bool(_IS_AUDIO.match(content, 0, HEAD_BYTES))


def is_media(content: bytes) -> bool:
    """Whether this is the start of a recording, an image or a video."""
    return bool(_IS_MEDIA.match(content, 0, HEAD_BYTES))
