"""The exceptions. Each can be built from one string, which is how a DataLoader brings it back from a worker."""

from __future__ import annotations


class StreamshardError(Exception):
    """The base of every error that streamshard raises on purpose.

    Example:
        try:
            source = ss.open("data/train")
        except ss.StreamshardError as error:
            print(error)
    """


class SettingsError(StreamshardError, ValueError):
    """An argument, or a combination of arguments, that cannot work.

    Example:
        try:
            view = source.where("label", "==", 99)
        except ss.SettingsError as error:
            print(error)
    """


class InputError(StreamshardError, ValueError):
    """A raw file or a sample that cannot be stored as it is.

    Args:
        reason: What is wrong, and what to do.
        file: The file that holds the record.
        line: The record's place in that file.
        field: The field that is at fault.
        row: The record's row in a table. The code that knows the table's file turns it into a line with `at`.
        unit: What `line` counts in the message, such as "line" or "row".

    Example:
        try:
            ss.convert("raw.jsonl", "data/converted")
        except ss.InputError as error:
            print(error.file, error.line, error.field)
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
    """Stored bytes that fail their checksum or contradict the manifest.

    Args:
        reason: What is wrong.
        shard: The URL of the damaged file.
        offset: The byte at which the damaged block starts.

    Example:
        try:
            sample = source[0]
        except ss.CorruptDataError as error:
            print(error.shard, error.offset)
    """

    def __init__(self, reason: str, *, shard: str | None = None, offset: int | None = None) -> None:
        place = shard if offset is None else f"{shard} at byte {offset}"
        super().__init__(f"{place}: {reason}" if shard else reason)
        self.reason = reason
        self.shard = shard
        self.offset = offset


class StorageError(StreamshardError):
    """A read or write that the storage refused or could not finish.

    Example:
        try:
            source = ss.open("data/train", retry_deadline=10)
        except ss.StorageError as error:
            print(error)
    """


class NotFoundError(StorageError, FileNotFoundError):
    """A dataset or a shard that is not there.

    Example:
        try:
            validation = ss.open("data/validation")
        except ss.NotFoundError:
            validation = None
    """


class ExistsError(StorageError, FileExistsError):
    """A dataset that is in the way of a new one.

    Example:
        try:
            ss.convert("raw.jsonl", "data/train")
        except ss.ExistsError:
            print("Already converted.")
    """


class CursorMismatchError(StreamshardError):
    """A cursor that is damaged, or was taken with other data or settings. The message says what differs.

    Example:
        state = ss.Dataset("data/train", batch_size=8, seed=1).state_dict(step=2)
        try:
            ss.Dataset("data/train", batch_size=8, seed=2).load_state_dict(state)
        except ss.CursorMismatchError as error:
            print(error)
    """
