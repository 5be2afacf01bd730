"""The fast way for ordinary JPEGs: libjpeg-turbo decodes only as finely, and as far down, as the crop needs."""

from __future__ import annotations

import io
import struct
from typing import NamedTuple

import numpy as np

from streamshard.decode.decoder import Encoded
from streamshard.decode.framing import Crop, check_pixels
from streamshard.decode.pixels import Pixels, read_pixels
from streamshard.inputs.images import transpose_of

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_METADATA, _SCAN = 0xE1, 0xDA
_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")
_MARGIN = 32  # Rows below a crop that are decoded too, since colour is interpolated from neighbouring blocks.
_MOST_CONTRAST = 11  # In levels. Past this, a shrunk picture's crop can be 3 levels away from the whole picture's.


class JpegHeader(NamedTuple):
    height: int
    width: int
    channels: int
    height_at: int | None  # Where the file states its height, if its rows come from the top in one scan.


def ordinary_header(file: Encoded) -> JpegHeader | None:
    """The header of a JPEG that is complete, upright, of 8 bits, and grey or in colour. For any other file, None."""
    if file[:2] != _START or file[-2:] != _END:
        return None
    place = 2
    header = None
    has_metadata = False
    while place + _SEGMENT.size + _FRAME.size <= len(file):
        mark, kind, size = _SEGMENT.unpack_from(file, place)
        if mark != 0xFF or kind == 0xFF:
            return None
        if kind == _SCAN:
            return None if header is None or (has_metadata and _is_reoriented(file)) else header
        if kind in _BASELINE or kind == _PROGRESSIVE:
            bits, height, width, channels = _FRAME.unpack_from(file, place + _SEGMENT.size)
            if header or bits != 8 or channels not in (1, 3) or not height * width:
                return None
            check_pixels(height, width)
            header = JpegHeader(height, width, channels, place + 5 if kind in _BASELINE else None)
        has_metadata |= kind == _METADATA
        place += 2 + size
    return None


def _is_reoriented(file: Encoded) -> bool:
    """Whether a JPEG's metadata says to turn or mirror it."""
    from PIL import Image

    return transpose_of(Image.open(io.BytesIO(file), formats=["JPEG"])) is not None


def read_jpeg(file: Encoded, header: JpegHeader, crop: Crop) -> tuple[Pixels, Crop]:
    """Enough pixels for a crop, and that crop among them."""
    height = crop.source.top + crop.source.height + _MARGIN
    try:
        if (factor := crop.shrinking) > 1:
            pixels = _decode(file, header, height, factor)
            shrunk = crop.after_shrinking(factor)
            # Several factors give one size to a tiny picture.
            if pixels.shape[1] == -(-header.width // factor) and _contrast(pixels, shrunk) <= _MOST_CONTRAST:
                return pixels, shrunk
        return _decode(file, header, height, 1), crop
    except ValueError:  # Pillow tells a blemish from damage that leaves no picture.
        return read_pixels(file), crop


def _decode(file: Encoded, header: JpegHeader, height: int, factor: int) -> Pixels:
    """At least the first `height` rows, shrunk by a factor."""
    import simplejpeg

    if header.height_at is None or height >= header.height:
        height = header.height
    else:  # The decoder stops where it takes the image to end.
        file = b"".join([file[: header.height_at], height.to_bytes(2, "big"), file[header.height_at + 2 :]])
    least = {"min_height": -(-height // factor), "min_width": -(-header.width // factor)} if factor > 1 else {}
    # Unless it is strict, an error that follows a warning goes unreported. But rows that are left out cause a warning.
    pixels: Pixels = simplejpeg.decode_jpeg(file, strict=height == header.height, min_factor=factor, **least)
    return pixels


def _contrast(pixels: Pixels, crop: Crop) -> float:
    """How much a few of the crop's pixels differ from their diagonal neighbours, less what scaling will smooth."""
    source = pixels[crop.source.slices]
    differences = source[1::7, 1::5].astype(np.int16) - source[:-1:7, :-1:5]
    scaling = min(crop.source.height / crop.scaled[0], crop.source.width / crop.scaled[1])
    return float(np.abs(differences).mean()) / scaling
