"""The fast way for ordinary JPEGs: libjpeg-turbo decodes only as finely, and as far down, as the crop needs."""

from __future__ import annotations

import io
import struct
from typing import NamedTuple

from streamshard.decode.decoder import Encoded
from streamshard.decode.framing import Crop, check_pixels
from streamshard.decode.pixels import Pixels

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_METADATA, _SCAN = 0xE1, 0xDA
_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")
_ORIENTATION = 0x0112
_MARGIN = 32  # Rows below a crop that are decoded too, since colour is interpolated from neighbouring blocks.


class JpegHeader(NamedTuple):
    height: int
    width: int
    channels: int
    height_at: int | None  # Where the file states its height, if its rows come from the top in one scan.


def ordinary_header(file: Encoded) -> JpegHeader | None:
    """The header of a JPEG that is complete, upright, of 8 bits, and grey or in colour. For any other file, None."""
    if file[:2] != _START or file[-2:] != _END:
        return None
    place, header, has_metadata = 2, None, False
    while place + _SEGMENT.size + _FRAME.size <= len(file):
        mark, kind, size = _SEGMENT.unpack_from(file, place)
        if mark != 0xFF or kind == 0xFF:
            return None
        if kind == _SCAN:
            return None if header is None or (has_metadata and _is_turned(file)) else header
        if kind in _BASELINE or kind == _PROGRESSIVE:
            bits, height, width, channels = _FRAME.unpack_from(file, place + _SEGMENT.size)
            if header or bits != 8 or channels not in (1, 3) or not height * width:
                return None
            check_pixels(height, width)
            header = JpegHeader(height, width, channels, place + 5 if kind in _BASELINE else None)
        has_metadata |= kind == _METADATA
        place += 2 + size
    return None


def _is_turned(file: Encoded) -> bool:
    from PIL import Image

    exif = Image.open(io.BytesIO(file), formats=["JPEG"]).getexif()
    return bool(exif.get(_ORIENTATION, 1) != 1)


def read_jpeg(file: Encoded, header: JpegHeader, crop: Crop) -> tuple[Pixels, Crop]:
    """Enough pixels for a crop, and that crop among them."""
    import simplejpeg

    height = crop.source.top + crop.source.height + _MARGIN
    if header.height_at is None or height >= header.height:
        height = header.height
    else:  # The decoder stops where it takes the image to end.
        file = b"".join([file[: header.height_at], height.to_bytes(2, "big"), file[header.height_at + 2 :]])
    factor = crop.shrinking
    least = {"min_height": -(-height // factor), "min_width": -(-header.width // factor)} if factor > 1 else {}
    # Like Pillow, it passes over stray bytes, which the rows that were left out now are.
    pixels: Pixels = simplejpeg.decode_jpeg(file, strict=False, min_factor=factor, **least)
    if pixels.shape[:2] != (-(-height // factor), -(-header.width // factor)):  # Several factors give a tiny size.
        return simplejpeg.decode_jpeg(file, strict=False), crop
    return pixels, crop.after_shrinking(factor)
