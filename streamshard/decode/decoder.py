"""What a decoder is given, and what it gives back."""

from __future__ import annotations

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import InputError, SettingsError
from streamshard.source.views.counted import Count
from streamshard.storage.threads import run_all

T = TypeVar("T")
Encoded = bytes | memoryview
DRAWS = 32  # Random numbers for each value.


@dataclass(frozen=True)
class Column:
    """One field of a batch, to be decoded.

    Attributes:
        values: For each row, a file's bytes or one of Hugging Face's structs.
        draws: For each row, `DRAWS` numbers from 0 up to 1, which follow from the position alone.
        threads: How many rows may be decoded at once.
        group: The batch's value of `group_by`, if a decoder depends on that.
        pad: The value for padding.
        multiple: What padded axes round up to.
        jagged: Whether the rows are wanted end to end, with their offsets.
        failures: Why each row that could not be decoded has failed. `each` fills it.
    """

    values: Sequence[Any]
    draws: NDArray[np.float64]
    threads: int = 1
    group: Any = None
    pad: float = 0
    multiple: int = 1
    jagged: bool = False
    failures: dict[int, Exception] = field(default_factory=dict)

    def each(self, work: Callable[[int], T], rows: Sequence[int] | None = None) -> dict[int, T]:
        """Runs `work(row)` for these rows or for all, on threads. Returns its result for each that did not fail."""
        results: dict[int, T] = {}

        def attempt(row: int) -> None:
            try:
                results[row] = work(row)
            except (MemoryError, SettingsError):
                raise
            except Exception as error:  # Libraries raise all kinds of errors on a damaged file.
                self.failures[row] = error

        run_all(attempt, range(len(self.values)) if rows is None else rows, self.threads)
        return results

    def file(self, row: int) -> Encoded:
        """A row's encoded bytes."""
        value = self.values[row]
        value = value.get("bytes") if isinstance(value, Mapping) else value
        if value is None:
            raise InputError("it is null")
        try:
            file = memoryview(value)
        except TypeError:
            raise SettingsError(f"decode takes the bytes of files, not {type(value).__name__}.") from None
        if not file.nbytes:
            raise InputError("it is empty")
        return file.cast("B")


class Decoder(ABC):
    """Decodes a column. A subclass holds only its arguments, so that it can be sent to a reader."""

    extra: ClassVar[str]  # The extra that installs its libraries.
    libraries: ClassVar[tuple[str, ...]]  # They are imported only where decoding runs.
    slow_imports: ClassVar[tuple[str, ...]] = ()  # A reader imports these while its first files load.
    takes_lists: ClassVar[bool] = False  # Whether a sample may have several files.
    groups: Sequence[Any] | None = None  # The values of `group_by` that it has a size for, if its size depends on that.

    @abstractmethod
    def __call__(self, column: Column) -> dict[str, Any]:
        """The arrays for the batch, by the suffix of their key: "" and perhaps "_lengths" or "_offsets".

        A failed row is padding.
        """

    def counts(self, multiple: int) -> Mapping[str, Count]:
        """How much of each stored length of a file it delivers, where padded axes round up to `multiple`."""
        return {}

    def check_libraries(self) -> None:
        """Raises if a library that this decoder needs is not installed, and names the extra that has it."""
        if missing := [name for name in self.libraries if importlib.util.find_spec(name) is None]:
            raise SettingsError(
                f"ss.decode.{type(self).__name__} needs {missing[0]}: pip install 'streamshard[{self.extra}]'"
            )
