"""Which part of a picture is taken, and how it is scaled. It is settled before decoding, and so on any device alike."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamshard.arguments import is_real, one_of, switch, whole_number
from streamshard.errors import InputError, SettingsError
from streamshard.inputs.images import MOST_PIXELS

Size = int | Sequence[int]
_LONGEST_SIDE = 16_384  # Of a result.
_TRIES = 10  # As in torchvision.
_X, _Y, _FLIP = range(2 * _TRIES, 2 * _TRIES + 3)  # The places of these draws, after an area and a ratio for each try.
FRAMING_DRAWS = _FLIP + 1
_MOST_WASTE = 16  # A picture is cut before it is scaled if the scaled whole would be this many times the result.
_SHRINKINGS = (8, 4, 2)  # The factors by which a JPEG decoder can shrink an image for less work.
_LEFT_TO_FILTER = 1.3  # A decoder's shrinking is sharper than Pillow's filter, so this much scaling is left for that.


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class Crop(NamedTuple):
    """The `source` box is scaled to the size `scaled`. The result is the `window` of that, maybe flipped."""

    source: Box
    scaled: tuple[int, int]
    window: Box
    flip: bool
    spare: tuple[float, float] = (0, 0)  # The part of the source's last row and column that lies outside the picture.

    @property
    def shrinking(self) -> int:
        """The largest factor by which the picture can be shrunk while it is decoded."""
        top, left, height, width = self.source
        return math.gcd(_shrinking(height, width, self.scaled), top, left)

    def after_shrinking(self, factor: int) -> Crop:
        """The same crop of a picture that was shrunk by this factor, with its size rounded up."""
        top, left, height, width = self.source
        source = Box(top // factor, left // factor, -(-height // factor), -(-width // factor))
        return self._replace(source=source, spare=(-height % factor / factor, -width % factor / factor))


@dataclass(frozen=True)
class Framing:
    """The arguments that images and videos share. `sizes` has one height and width for each group, or for None."""

    sizes: Mapping[Any, tuple[int, int]]
    groups: Sequence[Any] | None  # The values of `group_by` that were given a size.
    kind: str | None
    resize: int | None
    flip: bool
    scale: tuple[float, float]
    ratio: tuple[float, float]

    @staticmethod
    def of(size: Size | Mapping[Any, Size], crop: Any, resize: Any, flip: Any, scale: Any, ratio: Any) -> Framing:
        """Checks a decoder's arguments."""
        given = size if isinstance(size, Mapping) else {None: size}
        sizes = {group: _height_and_width(one) for group, one in given.items()}
        if not sizes:
            raise SettingsError("size is an empty dict. Give a size for each value of group_by.")
        crop = one_of(crop, "crop", ("center", "random", None))
        if resize is not None:
            resize = whole_number(resize, "resize", most=_LONGEST_SIDE)
            if crop != "center":
                raise SettingsError('resize is the short side before crop="center", and has no effect otherwise.')
            if resize < (least := max(map(min, sizes.values()))):
                raise SettingsError(f"resize={resize} would leave the picture smaller than size. Give {least} or more.")
        scale, ratio = _bounds(scale, "scale", 1), _bounds(ratio, "ratio", 1000)
        if crop != "random" and (scale, ratio) != (DEFAULT_SCALE, DEFAULT_RATIO):
            raise SettingsError('scale and ratio are those of crop="random", and have no effect otherwise.')
        groups = list(size) if isinstance(size, Mapping) else None
        return Framing(sizes, groups, crop, resize, switch(flip, "flip"), scale, ratio)

    def size(self, group: Any) -> tuple[int, int]:
        """The height and width of the results in a batch of this group."""
        key = group if self.groups else None
        if key not in self.sizes:
            raise SettingsError(
                f"size has no entry for the group {group!r}. It has {', '.join(map(repr, self.sizes))}."
            )
        return self.sizes[key]

    def crop(self, height: int, width: int, size: tuple[int, int], draws: Sequence[float]) -> Crop:
        """The crop of a picture of this height and width."""
        flip = self.flip and draws[_FLIP] < 0.5
        if self.kind == "center":
            return self._center(height, width, size, flip)
        source = Box(0, 0, height, width) if self.kind is None else self._random_box(height, width, size, draws)
        return Crop(source, size, Box(0, 0, *size), flip)

    def _center(self, height: int, width: int, size: tuple[int, int], flip: bool) -> Crop:
        """The crop that torchvision's `Resize` and then `CenterCrop` would make."""
        factor = max(size[0] / height, size[1] / width, (self.resize or 0) / min(height, width))
        scaled = max(size[0], int(height * factor + 1e-6)), max(size[1], int(width * factor + 1e-6))
        if math.prod(scaled) > _MOST_WASTE * math.prod(size):
            source = _middle(height, width, max(1, round(size[0] / factor)), max(1, round(size[1] / factor)))
            return Crop(source, size, Box(0, 0, *size), flip)
        return Crop(Box(0, 0, height, width), scaled, _middle(*scaled, *size), flip)

    def _random_box(self, height: int, width: int, size: tuple[int, int], draws: Sequence[float]) -> Box:
        """A box as torchvision's `RandomResizedCrop` draws it. A large one lies on the shrunk picture's grid."""
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for attempt in range(_TRIES):
            area = height * width * (least + (most - least) * draws[2 * attempt])
            ratio = narrowest * (widest / narrowest) ** draws[2 * attempt + 1]
            down, across = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < down <= height and 0 < across <= width:
                box = Box(int(draws[_Y] * (height - down + 1)), int(draws[_X] * (width - across + 1)), down, across)
                break
        else:
            ratio = min(max(width / height, narrowest), widest)
            down, across = min(height, round(width / ratio)), min(width, round(height * ratio))
            box = _middle(height, width, max(1, down), max(1, across))
        grid = _shrinking(box.height, box.width, size)
        return Box(*(value - value % grid for value in box))


DEFAULT_SCALE, DEFAULT_RATIO = (0.08, 1.0), (3 / 4, 4 / 3)


def check_pixels(height: int, width: int) -> None:
    """Refuses a picture that is too large, from its header alone."""
    if height * width > MOST_PIXELS:
        raise InputError(f"it has {width:,} by {height:,} pixels, more than the limit of {MOST_PIXELS:,} in all")


def _shrinking(height: int, width: int, scaled: tuple[int, int]) -> int:
    """The largest factor by which a JPEG decoder may shrink a picture that is to be scaled to this size."""
    most = min(height / scaled[0], width / scaled[1]) / _LEFT_TO_FILTER
    return next((factor for factor in _SHRINKINGS if factor <= most), 1)


def _middle(height: int, width: int, down: int, across: int) -> Box:
    """The box of `down` by `across` pixels in the middle of a picture."""
    return Box(round((height - down) / 2), round((width - across) / 2), down, across)


def _height_and_width(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2:
        raise SettingsError(f"size must be a side, or a height and a width, not {size!r:.80}.")
    return whole_number(sides[0], "size", most=_LONGEST_SIDE), whole_number(sides[1], "size", most=_LONGEST_SIDE)


def _bounds(given: Any, name: str, most: float) -> tuple[float, float]:
    """The argument of this name as a lower and an upper bound. Raises unless they are above 0 and up to `most`."""
    is_pair = isinstance(given, list | tuple) and len(given) == 2 and all(map(is_real, given))
    if not (is_pair and 0 < given[0] <= given[1] <= most):
        raise SettingsError(f"{name} must be a lower and an upper bound, above 0 and up to {most}, not {given!r:.80}.")
    return float(given[0]), float(given[1])
