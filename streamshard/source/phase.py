"""One phase of a recipe."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streamshard.arguments import whole_number
from streamshard.errors import SettingsError

MAX_STEPS = 2**31 - 1
SIZE_ARGUMENTS = ("batch_size", "max_tokens", "pack")  # They set the size of a batch, and a phase may replace them.


@dataclass(frozen=True, kw_only=True)
class Phase:
    """A stretch of a Recipe's run. Weights and batching that it leaves out stay as in the phase before.

    Args:
        steps: The phase's length in steps. Give either this or `tokens`.
        tokens: Its length in tokens, over all ranks, which is rounded up to whole steps.
        weights: Each source's weight, by name. A source that is left out rests.
        ramp: The steps over which the weights move in a line from those of the phase before.
        batch_size: Replaces the Dataset's from this phase on.
        max_tokens: Replaces the Dataset's from this phase on.
        pack: Replaces the Dataset's from this phase on.

    Example:
        phase = ss.Phase(tokens=5e9, weights={"web": 1, "code": 1}, ramp=200, pack=8192)
    """

    steps: int | None = None
    tokens: float | None = None
    weights: Mapping[str, float] | None = None
    ramp: int = 0
    batch_size: int | Sequence[int] | None = None
    max_tokens: int | Mapping[str, int] | None = None
    pack: int | None = None

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.tokens is None):
            raise SettingsError("A phase needs its length, as either steps or tokens.")
        for name, least, most in (("steps", 1, MAX_STEPS), ("tokens", 1, 2**62), ("ramp", 0, MAX_STEPS)):
            if (value := getattr(self, name)) is not None or name == "ramp":
                whole = int(value) if isinstance(value, float) and value.is_integer() else value  # As in 5e9.
                object.__setattr__(self, name, whole_number(whole, name, least, most))
        if self.steps and self.ramp > self.steps:
            raise SettingsError(f"A ramp of {self.ramp:,} steps does not fit in a phase of {self.steps:,}.")

    @property
    def batching(self) -> dict[str, Any]:
        """The arguments of the Dataset that it replaces."""
        given = {name: getattr(self, name) for name in SIZE_ARGUMENTS}
        return {name: value for name, value in given.items() if value is not None}
