"""The exceptions. Each can be built from one string, which is how a DataLoader brings it back from a worker."""

from __future__ import annotations


class StreamshardError(Exception):
    """The base of every error that streamshard raises on purpose."""


class SettingsError(StreamshardError, ValueError):
    """An argument, or a combination of arguments, that cannot work."""


class InputError(StreamshardError, ValueError):
    """A raw file or a sample that cannot be stored as it is.

    Code that sees only a table sets `row`; the caller that knows where the table came from turns that into a file and
    a line with `at`.
    """

    def __init__(
        self,
        reason: str,
        *,
        file: str | None = None,
        line: int | None = None,
        field: str | None = None,
        row: int | None = None,
        unit: str = "line",
    ) -> None:
        place = " ".join(part for part in (file, None if line is None else f"{unit} {line}") if part)
        super().__init__(f"{place}: {reason}" if place else reason)
        self.reason = reason
        self.file = file
        self.line = line
        self.field = field
        self.row = row

    def at(self, file: str | None, line: int | None, unit: str = "line", advice: str = "") -> InputError:
        """The same error with its place; `unit` is what `line` counts, such as "row" or "sample"."""
        reason = f"{self.reason} {advice}".rstrip()
        return InputError(reason, file=file, line=line, field=self.field, row=self.row, unit=unit)


class CorruptDataError(StreamshardError):
    """Stored bytes that fail their checksum or contradict the manifest."""

    def __init__(self, reason: str, *, shard: str | None = None, offset: int | None = None) -> None:
        place = shard if offset is None else f"{shard} at byte {offset}"
        super().__init__(f"{place}: {reason}" if shard else reason)
        self.reason = reason
        self.shard = shard
        self.offset = offset


class StorageError(StreamshardError):
    """A read or write that the storage refused or could not finish."""


class NotFoundError(StorageError, FileNotFoundError):
    """A dataset or a shard that is not there."""


class ExistsError(StorageError, FileExistsError):
    """A dataset that is in the way of a new one."""


class CursorMismatchError(StreamshardError):
    """A cursor that is damaged, or was taken with other data or settings."""
