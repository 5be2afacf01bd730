"""`cat --sheet`: a contact sheet, with a tile for each media file."""

from __future__ import annotations

import importlib.util
import math
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.cli.cat_media import FieldPath, map_files
from streamshard.cli.terminal import counted, echo
from streamshard.decode.pixels import read_pixels
from streamshard.errors import InputError, SettingsError
from streamshard.format.manifest import Manifest
from streamshard.format.nested import pick
from streamshard.inputs import video
from streamshard.inputs.media import kind_by_content, kind_by_name
from streamshard.inputs.video import open_container

LABELS = ("label", "cls")  # The second is WebDataset's usual name.
_MOST_TILES = 256
_SIDE = 160  # In pixels, as are the next three.
_CAPTION_HEIGHT = 20
_GAP = 6
_FONT_SIZE = 13
_LONGEST_CAPTION = 60
_PAPER = "white"
_BACKGROUND = "#e8e8e8"
_INK = "black"
_WAVE = "#1f5fa8"
_FAILED = "#b3261e"
_SAMPLES_PER_PEAK = 32


class Sheet:
    """Collects tiles, and then writes them to `file`. `asked` is the number of samples that the user has named."""

    def __init__(self, file: Path, dataset: Manifest, asked: int) -> None:
        if file.suffix.lower() != ".png":
            raise SettingsError(f"--sheet writes a PNG, so give a name that ends in .png, not {file}.")
        if asked > _MOST_TILES:
            raise SettingsError(
                f"A sheet holds {_MOST_TILES} tiles, not {asked:,}. Lower --limit, or give fewer --ids."
            )
        if importlib.util.find_spec("PIL") is None:
            raise SettingsError("--sheet needs Pillow: pip install 'streamshard[images]'")
        self.has_overflowed = False
        self._file = file
        self._dataset = dataset
        self._tiles: list[tuple[Any, str]] = []

    def labels(self, rows: pa.Array) -> list[Any]:
        """Each sample's class name or label, or None."""
        name = next((name for name in LABELS if name in self._dataset.summary.schema.names), LABELS[0])
        classes = self._dataset.classes
        labels = pick(rows, (name,)).to_pylist()
        return [classes[one] if type(one) is int and 0 <= one < len(classes) else one for one in labels]

    def add(self, id: int, label: Any, sample: dict[str, Any]) -> None:
        """Adds a tile for each media file of a sample, captioned with its id and label, until the sheet is full."""
        label = label.decode(errors="replace").strip() if isinstance(label, bytes) else label
        caption = str(id) if label is None else f"{id}: {label}"
        files: list[tuple[FieldPath, bytes] | None] = []
        map_files(sample, lambda path, content: files.append((path, content)))
        for file in files or [None]:
            if len(self._tiles) == _MOST_TILES:
                self.has_overflowed = True
                return
            self._tiles.append((_picture_or_mark(id, *file) if file else _mark("no media"), caption))

    def write(self) -> None:
        """Lays the tiles out in a grid, and saves the picture."""
        from PIL import Image

        if not self._tiles:
            raise SettingsError("There are no samples to draw, so no sheet was written.")
        columns = math.ceil(math.sqrt(len(self._tiles)))
        rows = math.ceil(len(self._tiles) / columns)
        width, height = _SIDE + _GAP, _SIDE + _CAPTION_HEIGHT + _GAP
        sheet = Image.new("RGB", (_GAP + columns * width, _GAP + rows * height), _PAPER)
        for number, (picture, caption) in enumerate(self._tiles):
            row, column = divmod(number, columns)
            sheet.paste(_captioned(picture, caption), (_GAP + column * width, _GAP + row * height))
        self._file.parent.mkdir(parents=True, exist_ok=True)
        sheet.save(self._file, "PNG")
        rest = " That is all that a sheet holds. Choose others with --ids." if self.has_overflowed else ""
        echo(f"Drew {counted(len(self._tiles), 'tile')} in {self._file}.{rest}", err=True)


def _captioned(picture: Any, caption: str) -> Any:
    """A tile: the picture with its caption below."""
    from PIL import Image

    tile = Image.new("RGB", (_SIDE, _SIDE + _CAPTION_HEIGHT), _PAPER)
    tile.paste(picture)
    # Pillow's own font has few letters beyond ASCII, so the others are spelt as escapes.
    text = caption[:_LONGEST_CAPTION].encode("unicode_escape").decode()
    _write_text(tile, (1, _SIDE + _CAPTION_HEIGHT // 2), text, _INK, "lm")
    return tile


def _write_text(image: Any, place: tuple[int, int], text: str, colour: str, anchor: str) -> None:
    """Draws text on an image, with its `anchor` at this place."""
    from PIL import ImageDraw

    ImageDraw.Draw(image).text(place, text, fill=colour, anchor=anchor, font_size=_FONT_SIZE)


def _mark(text: str) -> Any:
    """A plain square with this text, in place of a picture."""
    from PIL import Image

    picture = Image.new("RGB", (_SIDE, _SIDE), _FAILED)
    _write_text(picture, (_SIDE // 2, _SIDE // 2), text, _PAPER, "mm")
    return picture


def _picture_or_mark(id: int, path: FieldPath, content: bytes) -> Any:
    """A media file's picture, or else a square that says that it cannot be decoded."""
    try:
        return _picture(path, content)
    except (MemoryError, SettingsError):
        raise
    except Exception as error:  # Libraries raise all kinds of errors on a damaged file.
        echo(f'"{".".join(path)}" of sample {id} cannot be decoded: {str(error).rstrip(".")}.', err=True)
        return _mark("cannot be decoded")


def _picture(path: FieldPath, content: bytes) -> Any:
    """A square picture of a media file: the image, a video's first frame, or a recording's waveform."""
    kind = kind_by_content(content) or kind_by_name(path)
    if kind is None:
        raise InputError(f"it is no image, video or audio in a known format, and starts with {content[:12]!r}")
    if kind == "image":
        return _fitted(read_pixels(content))
    with open_container(content) as container:
        if container.streams.audio and (kind == "audio" or not container.streams.video):
            return _waveform(container)
    frame = video.first_frame(content)
    return _fitted(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))


def _fitted(pixels: Any) -> Any:
    """The pixels scaled to fit a tile, and centred in it."""
    from PIL import Image

    height, width, _ = pixels.shape
    scale = _SIDE / max(height, width)
    small = Image.fromarray(pixels).resize((max(1, round(width * scale)), max(1, round(height * scale))))
    picture = Image.new("RGB", (_SIDE, _SIDE), _BACKGROUND)
    picture.paste(small, ((_SIDE - small.width) // 2, (_SIDE - small.height) // 2))
    return picture


def _waveform(container: Any) -> Any:
    """A picture of a recording: the loudest value of any channel over time, where the tile's height is full scale."""
    import av
    from PIL import Image, ImageDraw

    to_floats = av.AudioResampler(format="flt")
    pieces = []
    for frame in container.decode(audio=0):
        for converted in to_floats.resample(frame):
            values = np.abs(converted.to_ndarray().ravel())
            pieces.append(np.maximum.reduceat(values, np.arange(0, len(values), _SAMPLES_PER_PEAK)))
    if not pieces:
        raise InputError("it has no sound")
    peaks = np.nan_to_num(np.concatenate(pieces)).clip(0, 1)
    columns = np.maximum.reduceat(peaks, np.arange(_SIDE) * len(peaks) // _SIDE)
    picture = Image.new("RGB", (_SIDE, _SIDE), _BACKGROUND)
    middle = _SIDE // 2
    pen = ImageDraw.Draw(picture)
    for x, peak in enumerate(columns.tolist()):
        pen.line((x, middle * (1 - peak), x, middle * (1 + peak)), fill=_WAVE)
    return picture
