"""Refusing images that differ in their channels, which padding would turn into other colours."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from streamshard.errors import SettingsError

_MOST_CHANNELS = 4
_SIDES = {-3: (-2, -1), -1: (-3, -2)}  # The axes of the height and the width, for each place of the channels.


def varying_channel_axis(smallest: Sequence[int], largest: Sequence[int]) -> int | None:
    """The axis of the channels, if arrays with this range of shapes look like images that differ in those."""
    if len(largest) < 3:
        return None
    for axis, sides in _SIDES.items():
        varies = 0 < smallest[axis] < largest[axis] <= _MOST_CHANNELS
        if varies and all(largest[side] >= largest[axis] for side in sides):
            return axis
    return None


def check_channels(name: str, shapes: Collection[tuple[int, ...]]) -> None:
    """Refuses a batch of these shapes if they are images with different channels. A grey one may lack that axis."""
    ranks = set(map(len, shapes))
    if ranks == {2, 3}:
        flat, deep = min(shapes, key=len), max(shapes, key=len)
        if min(deep[0], deep[-1]) <= _MOST_CHANNELS <= min(flat):
            raise _different_channels(name, flat, deep)
    elif len(ranks) == 1:
        sizes = list(zip(*shapes, strict=True))
        if axis := varying_channel_axis(list(map(min, sizes)), list(map(max, sizes))):
            by_channels = sorted(shapes, key=lambda shape: shape[axis])
            raise _different_channels(name, by_channels[0], by_channels[-1])


def _different_channels(name: str, first: Sequence[int], second: Sequence[int]) -> SettingsError:
    return SettingsError(
        f'The images in "{name}" differ in their channels: one is {list(first)} and another {list(second)}. Give them '
        f'all the same channels in a sample_transform, as with image.convert("RGB"). If they are not images and may '
        f'differ so, pass pad={{"{name}": 0}}.'
    )
