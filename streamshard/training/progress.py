"""How far a training loop has come, and where its next iteration starts."""

from __future__ import annotations

from dataclasses import dataclass

from streamshard.arguments import whole_number
from streamshard.loading.planner import Planner
from streamshard.order.cursor import Position


@dataclass(eq=False)
class Progress:
    """One rank's way through a planner's epochs. A Dataset has one, and so has each Loader.

    Attributes:
        planner: Knows the epochs and their lengths.
        rank: The rank whose steps are counted.
        origin: Where the latest iteration began.
        step: How far that iteration has come.
        target: A position that was chosen since. It holds until an iteration really starts from it, because frameworks
            call `iter()` more than once before they take a batch.
        rolls_over: Whether the position moves on to the next epoch as soon as an iteration has ended.
        ended: Whether the latest iteration has given its last batch.
        redirections: The count of the targets that an iteration under way must go on from too.
    """

    planner: Planner
    rank: int
    origin: Position
    step: int = 0
    target: Position | None = None
    rolls_over: bool = False
    ended: bool = False
    redirections: int = 0

    @property
    def position(self) -> Position:
        """The position that was chosen, or else the one that the latest iteration has reached."""
        if self.target:
            return self.target
        reached = self.origin.at(self.step)
        return self.planner.after_epoch(reached) if self.ended and self.rolls_over else reached

    @property
    def next_start(self) -> Position:
        """Where a new iteration starts: at the position that was chosen, or else at the top of the epoch."""
        return self.target or self.planner.restart(self.position)

    def fix_start(self) -> Position:
        """Chooses where a new iteration starts, and returns it. A second call before any batch gives the same."""
        self.target = self.next_start
        return self.target

    def length(self, epoch: int | None = None) -> int:
        """This rank's steps in the whole of the current epoch, or in another that starts afresh."""
        return self.planner.length(
            self.position if epoch is None else self.planner.at_epoch(self.position, epoch), self.rank
        )

    def at(self, step: int) -> Position:
        """The position at this step of the current epoch, which must have such a step."""
        return self.position.at(whole_number(step, "step", 0, self.length()))

    def state_dict(self, step: int | None = None) -> dict[str, str]:
        """The cursor of the current position, or of another step of its epoch."""
        return self.planner.state_at(self.position if step is None else self.at(step))

    def set_epoch(self, epoch: int, afresh: bool = False) -> None:
        """Chooses the top of an epoch. A position already chosen in that epoch is kept, unless `afresh`."""
        epoch = whole_number(epoch, "epoch", 0)
        if afresh or self.target is None or self.target.epoch != epoch:
            self.target = self.planner.at_epoch(self.position, epoch)

    def seek(self, step: int) -> None:
        """Makes the next iteration start at this step of the current epoch. Raises if the run cannot go there."""
        self.planner.check_seek(target := self.at(step))
        self.target = target

    def resume(self, position: Position) -> None:
        """Chooses a saved position, or what follows it if that epoch was finished and this Progress rolls over."""
        finished = self.rolls_over and position.step and position.step >= self.planner.length(position, 0)
        self.target = self.planner.after_epoch(position) if finished else position

    def redirect(self, position: Position) -> None:
        """Chooses a position, also for the iteration under way."""
        self.target = position
        self.redirections += 1

    def move_to(self, planner: Planner, rank: int) -> None:
        """Goes on from the same position as another rank, or with another world size."""
        position = planner.position_of(self.state_dict())
        self.planner = planner
        self.rank = rank
        self.origin = position
        self.step = position.step
        self.ended = False
        self.resume(position)

    def begin(self, start: Position) -> int:
        """Notes that an iteration has begun, and returns the step at which it ends."""
        length = self.planner.length(start, self.rank)
        self.target = None
        self.advance(start, start.step, length)
        return length

    def advance(self, start: Position, step: int, length: int) -> None:
        """Notes that the iteration from `start` has come to `step`. If several overlap, the last to move counts."""
        self.origin = start
        self.step = step
        self.ended = step >= length
