"""Spreading the loading of windows over the steps that are already in memory.

A thread that loads at full speed takes the GIL from the training loop hundreds of times in one step. The same work,
done a block at a time with pauses between, costs each step next to nothing.
"""

from __future__ import annotations

import itertools
import operator
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterable

_HASTE = 1.5  # Loading goes this many times faster than would just be in time, which leaves room for a slow server.
_LONGEST_PAUSE = 0.1  # Seconds. It lets loading end while the loop rests.
_LONGEST_SLEEP = 0.02  # A pause is worked out again this often, which bounds the cost of a wrong estimate.
_SHORTEST_SLEEP = 0.0005
_STEPS_TIMED = 32  # The time of a step is the mean of at least this many of the latest.


class Pace:
    """Compares the steps that the training loop has taken with those that are loaded, and pauses loading to suit.

    The loop takes one of the `ticks` for each step. `due` has the first step that each lane has yet to load.
    """

    def __init__(self, steps: int, lanes: Iterable[Hashable], cancelled: threading.Event) -> None:
        self.ticks, self.due = itertools.repeat(True, steps), dict.fromkeys(lanes, 0)
        self._earlier: Pace | None = None
        self._steps, self._cancelled, self._lock = steps, cancelled, threading.Lock()
        self._last_turn = time.perf_counter()
        self._marks = deque([(self._last_turn, 0)], 2)  # Times, with the steps taken by then.

    def follow(self, earlier: Pace) -> None:
        """Notes that the loop will finish another pass before it begins this one."""
        self._earlier, earlier._earlier = earlier, None

    def pause(self, blocks: int) -> None:
        """Waits after a block of a window that has this many, unless the loop may soon need them."""
        with self._lock:  # However many threads load, they keep one pace.
            while True:
                now = time.perf_counter()
                spare = self._seconds_in_stock(now) / (_HASTE * blocks * max(1, len(self.due)))
                turn = self._last_turn + min(spare, _LONGEST_PAUSE)
                if turn - now < _SHORTEST_SLEEP or self._cancelled.wait(min(turn - now, _LONGEST_SLEEP)):
                    break
            # Time lost in waiting for storage counts as a pause, so that loading which is behind never slows further.
            self._last_turn = max(turn, now - _LONGEST_SLEEP)

    def _seconds_in_stock(self, now: float) -> float:
        """How long the loop will take to use up what is loaded."""
        taken = self._steps - operator.length_hint(self.ticks)
        if (earlier := self._earlier) and not taken:
            self._marks.extend([(now, 0)] * 2)
            return earlier._seconds_in_stock(now)
        if taken - self._marks[-1][1] >= _STEPS_TIMED:
            self._marks.append((now, taken))
        since, taken_then = self._marks[0]
        stock = min(list(self.due.values()), default=self._steps) - taken
        return max(0, stock) * (now - since) / max(1, taken - taken_then)
