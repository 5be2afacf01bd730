"""The arguments of `convert` as one value, which `ss.convert`, the command and `add_fields` each make."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streamshard.arguments import is_real
from streamshard.errors import SettingsError
from streamshard.inputs.files.named import checked_root
from streamshard.inputs.listed.columns import PathColumns
from streamshard.inputs.listed.times import Times
from streamshard.inputs.options import Options, read_options
from streamshard.storage.store import Url
from streamshard.writing.arguments import field_names, fsspec_options, location, one_name
from streamshard.writing.conversion import Conversion
from streamshard.writing.pipeline import SampleTransform
from streamshard.writing.shards import BLOCK_SIZE, SHARD_SIZE


@dataclass(frozen=True, kw_only=True)
class ConvertArguments:
    """The arguments of `convert` as the user gave them, with the formats' own in `reading`. `convert` explains each."""

    inputs: Url | Iterable[Any] | Any
    url: Url
    sample_transform: SampleTransform | Sequence[SampleTransform] | None = None
    length: str | Sequence[str] | None = None
    length_scale: float | None = None
    index: str | Sequence[str] = ()
    text: str | Sequence[str] | None = None
    chat: str | Sequence[str] | None = None
    tools: str | None = None
    prompt: str | None = None
    system: str | None = None
    chat_template: Url | None = None
    tokenizer: Url | None = None
    processor: Url | None = None
    eos: bool = False
    eos_token: str | None = None
    special_tokens: bool | None = None
    no_special_tokens: bool = False
    literal_specials: bool | None = None
    no_literal_specials: bool = False
    reference_tokenizer: bool = False
    keep: str | Sequence[str] = ()
    drop: str | Sequence[str] = ()
    apart: str | Sequence[str] = ()
    in_place: bool = False
    format: str | None = None
    file: str | Sequence[str] = ()
    root: Url | None = None
    suffix: str | None = None
    offset: str | None = None
    duration: str | None = None
    classes_from: Url | None = None
    limit: int | None = None
    on_error: str = "stop"
    max_skipped: float | None = None
    append: bool = False
    overwrite: bool = False
    resume: bool | None = None
    workers: int | None = None
    engine: str = "local"
    storage_options: Mapping[str, Any] | None = None
    block_size: int | str = BLOCK_SIZE
    shard_size: int | str = SHARD_SIZE
    progress: Callable[[Conversion], None] | None = None
    reading: Options = dataclasses.field(default_factory=Options)

    @classmethod
    def from_keywords(cls, **keywords: Any) -> ConvertArguments:
        """The arguments that these keywords of `convert` stand for. Those of the formats are checked here."""
        names = {field.name for field in dataclasses.fields(cls)} - {"reading"}
        own = {name: value for name, value in keywords.items() if name in names}
        of_formats = {name: value for name, value in keywords.items() if name not in names}
        storage_options = fsspec_options(own.get("storage_options"))
        return cls(**own, reading=read_options(storage_options, **of_formats))

    def path_columns(self) -> PathColumns | None:
        """Which fields of an input table name the files to store, and their clips. None if `file` names no field."""
        files = tuple(dict.fromkeys(field_names(self.file, "file")))
        offset = one_name(self.offset, "offset")
        duration = one_name(self.duration, "duration")
        if self.suffix is not None and not isinstance(self.suffix, str):
            raise SettingsError(f"suffix takes the end of a file's name, such as .wav, not {self.suffix!r:.80}.")
        if files:
            root = None if self.root is None else checked_root(location(self.root, "root"))
            times = Times(None, duration, has_no_offset=True) if offset == "none" else Times(offset, duration)
            return PathColumns(files, root, self.suffix or "", times, self.storage_options)
        if (self.root, offset, duration, self.suffix) != (None, None, None, None):
            raise SettingsError(
                "--root, --suffix, --offset and --duration need the field that holds the paths. Add --file FIELD."
            )
        return None

    def share_to_skip(self, strict: bool) -> float:
        """The share of the records that may be bad. By default that is half if `strict`, and otherwise any."""
        share = self.max_skipped
        if share is None:
            return 0.5 if strict else 1
        if not (is_real(share) and 0 <= float(share) <= 1):
            raise SettingsError(f"max_skipped (--max-skipped) takes a share between 0 and 1, not {share!r:.80}.")
        return float(share)
