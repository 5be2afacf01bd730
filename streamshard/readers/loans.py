"""Keeping a region of shared memory from its writer for as long as anything can still read it."""

from __future__ import annotations

import os
import threading
import weakref
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

FREE, WRITTEN, BORROWED = range(3)  # What a region's first byte says.
_MOST_KEPT = 16  # In one process. It bounds the memory and the open files that a loop can tie up by keeping batches.
_loans: set[Loan] = set()
_lock = threading.RLock()  # Held across a fork. Garbage collection can end a loan at any time, so that takes no lock.
_pipes_to_close: list[int] = []


@dataclass(eq=False)
class Loan:
    """A region that this process reads, in the `memory` of its file."""

    file: int
    memory: memoryview
    start: int
    end: int
    kept: bool = False  # Whether user code may have views of it.
    dropped: bool = False
    children: list[_Child] = field(default_factory=list)  # Those that were forked with such views.

    def begin(self) -> NDArray[np.uint8]:
        """The region's bytes. The loan lasts until the last view of this array is gone, here and in forked children."""
        view = np.frombuffer(self.memory, np.uint8, self.end - self.start, self.start)
        self.memory[self.start] = BORROWED
        _loans.add(self)
        weakref.finalize(view, self._drop).atexit = False
        return view

    def may_be_kept(self) -> bool:
        """Whether views of the region may go to user code. If not, the reader must copy what it needs."""
        with _lock:
            self.kept = len(_kept_loans()) < _MOST_KEPT
        return self.kept

    def _drop(self) -> None:
        """Notes that this process's last view of the region is gone, and gives the region back if it can."""
        self.dropped = True
        self.settle()

    def settle(self) -> None:
        """Gives the region back to its writer, once neither this process nor a forked child can read it."""
        if self.dropped and not any(map(_Child.is_alive, self.children)):
            try:
                _loans.remove(self)
            except KeyError:  # Another thread was first, or this is a forked child, whose parent has the loan.
                return
            self.memory[self.start] = FREE


def on_loan(file: int) -> list[tuple[int, int]]:
    """The start and the end of each region of a file that this process has not given back, in order."""
    return sorted((loan.start, loan.end) for loan in _loans.copy() if loan.file == file)


def _kept_loans() -> list[Loan]:
    """The loans of which user code may still have views. Those that have ended are given back first."""
    for loan in [loan for loan in _loans.copy() if loan.dropped]:
        loan.settle()
    return [loan for loan in _loans.copy() if loan.kept]


class _Child:
    """A forked process, known by a pipe that stays open until it and its own forks have ended or run a program."""

    def __init__(self) -> None:
        self._pipe: int | None = None
        try:
            self._pipe, childs_end = os.pipe()
        except OSError:
            return
        _pipes_to_close.append(childs_end)
        os.set_blocking(self._pipe, False)
        weakref.finalize(self, os.close, self._pipe).atexit = False

    def is_alive(self) -> bool:
        try:
            return self._pipe is None or os.read(self._pipe, 1) != b""
        except BlockingIOError:
            return True


def _before_fork() -> None:
    """Makes each loan that user code holds last as long as the child that is about to be forked."""
    if loans := [loan for loan in _kept_loans() if not loan.dropped]:
        child = _Child()
        for loan in loans:
            loan.children = [*filter(_Child.is_alive, loan.children), child]


def _after_fork_in_parent() -> None:
    """Closes the parent's copies of the child's pipe ends, so that the pipes close when the child ends."""
    while _pipes_to_close:
        os.close(_pipes_to_close.pop())


def _after_fork_in_child() -> None:
    """Forgets the inherited loans, which only the parent may give back."""
    _pipes_to_close.clear()
    inherited = _loans.copy()
    _loans.clear()
    for loan in inherited:
        loan.children = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
    # The lock's own methods are the hooks, since Ctrl-C can end a Python function before it has released the lock.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
