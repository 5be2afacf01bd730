"""The formats, and which of them an input is in."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from streamshard.errors import InputError, SettingsError
from streamshard.inputs import arrow, folder, huggingface, parquet, text, webdataset
from streamshard.inputs.csv import reader as csv
from streamshard.inputs.files import File, for_each, head, signatures
from streamshard.inputs.interface import FolderFormat, Format, Listing
from streamshard.inputs.json import reader as jsonl
from streamshard.inputs.mds import reader as mds
from streamshard.inputs.numpy import array_files, npy, npz
from streamshard.inputs.options import FLAGS, Options
from streamshard.inputs.protobuf import reader as protobuf
from streamshard.inputs.tfrecord import reader as tfrecord
from streamshard.inputs.tokens import reader as tokens

# Where two could match, the earlier wins.
_ALL: tuple[Format | FolderFormat, ...] = (
    tokens.MEGATRON,
    tokens.TOKENS,
    parquet.FORMAT,
    webdataset.FORMAT,
    tfrecord.FORMAT,
    protobuf.FORMAT,
    protobuf.STREAM_FORMAT,
    arrow.FORMAT,
    npy.FORMAT,
    npz.FORMAT,
    huggingface.FORMAT,
    jsonl.FORMAT,
    jsonl.DOCUMENT_FORMAT,
    text.FORMAT,
    *csv.FORMATS,
    mds.FORMAT,
    folder.MEDIA,
    folder.FILES,
    array_files.FORMAT,
)
FORMATS = {format.name: format for format in _ALL}
_OF_FILES = [format for format in _ALL if isinstance(format, Format)]


def named(name: str) -> Format | FolderFormat:
    """The format that `--format` names."""
    if name not in FORMATS:
        raise SettingsError(f'There is no format "{name}". Pass --format {"|".join(sorted(FORMATS))}.')
    return FORMATS[name]


def may_have_index(listing: Listing) -> bool:
    """Whether these first files may belong to a folder that is read by its index, and so needs all its files."""
    return mds.FORMAT.claims(listing) or any(".arrow" in path for path in listing)


def format_of_input(name: str, listing: Listing, options: Options, opened: Listing) -> Format | FolderFormat:
    """The format of the folder, or else the one that all the files to be `opened` share.

    A mix is refused, so that notes beside the data do not become samples.
    """
    files = list(opened.values())
    if options.proto:
        return _format_with_schema(files, options)
    for format in _ALL:
        if isinstance(format, FolderFormat) and format.claims(listing):
            return format
    formats = for_each(format_of, files)
    examples = {format.name: file.name for file, format in zip(files, formats, strict=True)}
    if len(examples) > 1:
        kinds = ", ".join(f"{example} is {kind}" for kind, example in examples.items())
        reason = f"it has files of several formats ({kinds}). Give each kind to convert a glob of its own."
        raise InputError(reason, file=name)
    return formats[0]


def format_of(file: File) -> Format:
    """The file's format, found by its extension, or by its first bytes where the extension does not settle it."""
    if file.suffix in signatures.PICKLE_SUFFIXES:
        raise signatures.pickle_refusal(file.name)
    by_name = [format for format in _OF_FILES if file.suffix in format.suffixes]
    if len(by_name) == 1:
        return by_name[0]
    if of_tokens := tokens.format_of(file):
        return of_tokens
    start = head(file)
    # Beam leaves empty shards, with names such as data_tfrecord-00003-of-00008.gz.
    if not start and not by_name and "tfrecord" in file.name.rpartition("/")[2]:
        return tfrecord.FORMAT
    for format in by_name or _OF_FILES:
        if format.recognises and format.recognises(start):
            return format
    if by_name:
        return by_name[-1]
    if signatures.is_pickle(start):
        raise signatures.pickle_refusal(file.name)
    if file.suffix == ".bin":
        return tokens.MEGATRON  # It reports the missing index, as a fault that can be skipped.
    raise InputError(
        "neither its name nor its content shows a format that can be converted. Pass --format "
        f"{'|'.join(sorted(FORMATS))}, or leave the file out with a glob such as 'folder/*.jsonl'.",
        file=file.name,
    )


def check_flags(options: Options, formats: Collection[str]) -> None:
    """Refuses a flag that none of the inputs' formats reads, unless it only says what holds anyway."""
    for name, flag in sorted(FLAGS.items(), key=lambda item: item[1].name):
        readers = sorted(format.name for format in _ALL if flag.name in format.flags)
        value = getattr(options, name)
        is_needless = value == getattr(Options(), name) or (name, value) in (("encoding", "utf-8"), ("skip_lines", 0))
        if is_needless or not readers or set(readers) & set(formats):
            continue
        applies = f"{flag.name} applies only to files in these formats: {', '.join(readers)}."
        if "python" in formats:
            raise SettingsError(f"{applies} The inputs are samples from Python, so leave it out.")
        raise SettingsError(f"{applies} The inputs are {' and '.join(formats)}. Leave it out, or pass --format.")


def _format_with_schema(files: Sequence[File], options: Options) -> Format:
    """The format of files given with --proto, whatever their names: TFRecord, single messages or streams."""
    start = next(filter(None, map(head, files)), b"")
    return tfrecord.FORMAT if tfrecord.recognises(start) else protobuf.format_of(files, options)
