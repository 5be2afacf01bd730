"""How far a training loop has come, and where its next pass starts."""

from __future__ import annotations

from dataclasses import dataclass, field

from streamshard.order.cursor import Position


@dataclass(eq=False)
class Progress:
    """The pass under way, or the last one, began at `origin` and has reached `step`.

    `target` is a position that was loaded or sought. It holds until a pass really starts from it, because frameworks
    call `iter()` more than once before they take a batch.
    """

    origin: Position = field(default_factory=Position)
    step: int = 0
    target: Position | None = None

    @property
    def position(self) -> Position:
        return self.target or self.origin.at(self.step)

    def go_to(self, position: Position) -> None:
        self.target = position

    def set_epoch(self, epoch: int) -> None:
        if self.target is None or self.target.epoch != epoch:
            self.target = Position(epoch)

    def begin(self, position: Position) -> None:
        self.origin, self.step, self.target = position, position.step, None
