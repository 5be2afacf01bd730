"""Folders of files: each file is a sample, labelled by the subfolder that it is in."""

from __future__ import annotations

import functools
import json
import os
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import integers_of
from streamshard.format.summary import Summary
from streamshard.inputs import audio, byte_ranges, splits
from streamshard.inputs.files import MAX_WHOLE_BYTES, File, read_whole
from streamshard.inputs.files.leftovers import leave_out
from streamshard.inputs.files.opening import is_remote
from streamshard.inputs.files.signatures import refuse_pointer
from streamshard.inputs.in_place import contents
from streamshard.inputs.in_place.contents import FileValue
from streamshard.inputs.interface import (
    BadRow,
    Chunk,
    Contents,
    FolderFormat,
    Item,
    LazyChunk,
    Listing,
    Slice,
    spans_of,
)
from streamshard.inputs.media import is_media
from streamshard.inputs.options import Options

_AUDIO = frozenset("aac aif aifc aiff au caf flac m4a mp3 oga ogg opus rf64 sph w64 wav wave wma".split())  # noqa: SIM905
_MEDIA = _AUDIO.union(
    "avif bmp dcm dng exr gif hdr heic heif ico j2k jfif jp2 jpe jpeg jpg jxl pbm pgm png pnm ppm".split(),  # noqa: SIM905
    "svg tga tif tiff webp 3gp avi flv m4v mkv mov mp4 mpeg mpg ogv webm wmv".split(),  # noqa: SIM905
)
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # as Hugging Face names it
_OPENING_BYTES = 4096  # What a file costs besides its content, so that many tiny ones are shared out too.
_NOTES_BYTES = 1 << 20
_FIELDS = ("data", "path", "label", "duration_ms")


@dataclass(frozen=True)
class _Files:
    """A slice's files. They are packed, so that a million are cheap to hold, to send and to compare on a restart."""

    fields: tuple[str, ...]
    packed: bytes
    no_labels: str | None  # why the subfolders give no labels, which matters only if those are wanted


def _extension(path: str) -> str:
    _, dot, extension = path.rpartition(".")
    return extension.lower() if dot else ""


def is_audio(path: str) -> bool:
    return _extension(path) in _AUDIO


def _is_media(path: str) -> bool:
    return _extension(path) in _MEDIA


def _mostly_media(listing: Listing) -> bool:
    """Whether media files outnumber and outweigh the rest. Captions, named like a media file, are not counted."""
    media = [path for path in listing if _is_media(path)]
    if len(media) in (0, len(listing)):
        return bool(media)
    stems = {path.rpartition(".")[0] for path in media}
    others = [file for path, file in listing.items() if not _is_media(path) and path.rpartition(".")[0] not in stems]
    allowed = max(sum(listing[path].size for path in media), _NOTES_BYTES)
    return len(media) > len(others) and sum(file.size for file in others) <= allowed


def split_media(listing: Listing, slice_bytes: int, options: Options) -> Contents:
    """Cuts a folder's images, audio and video into slices. Other files are left out."""
    media = {path: file for path, file in listing.items() if _is_media(path)}
    strays = {path: file.name for path, file in listing.items() if path not in media}
    if not media:
        reason = "its name is not that of an image, audio or video. Pass --format files to store any file."
        raise InputError(reason, file=next(iter(strays.values())))
    if strays:
        if not options.format_named and (path := _annotation(media, strays)):
            reason = (
                "it describes media files, and would be left out. To store both, convert a table of their paths with "
                "--file. To store the media alone, pass --format media."
            )
            raise InputError(reason, file=strays[path])
        advice = "Pass --format files to store every file, or --format media to leave such files out."
        leave_out(list(strays.values()), "images, audio or video", advice, meant=options.format_named)
    return split(media, slice_bytes, options)


def _annotation(media: Listing, strays: Collection[str]) -> str | None:
    """A table of the media's metadata, or else a caption or label, if most media files have one of the same name."""
    tables = [path for path in strays if path.rpartition("/")[2] in _METADATA]
    stems = {path.rpartition(".")[0] for path in media}
    captions = [path for path in strays if path.rpartition(".")[0] in stems]
    found = tables + captions if 2 * len(captions) > len(stems) else tables
    return found[0] if found else None


def split(listing: Listing, slice_bytes: int, options: Options) -> Contents:
    """Cuts a folder's files into slices, and finds their classes from its subfolders."""
    classes = _classes(listing, options)
    no_labels = _why_no_labels(listing, options)
    labels = {name: number for number, name in enumerate(classes)}
    has = {"label": bool(classes), "duration_ms": any(is_audio(path) for path in listing)}
    fields = tuple(name for name in _FIELDS if has.get(name, True))
    paths = list(listing)
    files = list(listing.values())
    slices = []
    for some in _spans(files, slice_bytes):
        rows = [
            (path, labels.get(path[: path.find("/") + 1][:-1]), file.name, file.url, file.size, file.version)
            for path, file in zip(paths[some], files[some], strict=True)
        ]
        detail = _Files(fields, zlib.compress(json.dumps(rows).encode(), 1), no_labels)
        slices.append(Slice(files[some.start], 0, len(rows), sum(file.size for file in files[some]), detail))
    return Contents(slices, classes, ("label",) if classes else ())


def _classes(listing: Listing, options: Options) -> tuple[str, ...]:
    """The classes in the order of their labels: those that are numbered already, then new subfolders, sorted."""
    examples = {path.partition("/")[0]: file for path, file in listing.items() if "/" in path}
    new = sorted(examples.keys() - set(options.classes))
    for name in new:
        if not _is_text(name):
            raise InputError("its subfolder's name is not UTF-8. Rename it.", file=ascii(examples[name].name))
        if not options.more_classes:
            known = ", ".join(options.classes[:10])
            if len(options.classes) > 10:
                known += ", ..."
            reason = f'its subfolder "{name}" is not a class of --classes-from ({known}). Rename or remove it.'
            raise InputError(reason, file=examples[name].name, field="label")
    return (*options.classes, *new) if examples else ()


def _why_no_labels(listing: Listing, options: Options) -> str | None:
    """The reason to give if the top subfolders are not the classes. Those that have their numbers already are."""
    top = splits.above_classes(listing)
    if top is None or top in options.classes:
        return None
    path, file = next(item for item in listing.items() if item[0].startswith(f"{top}/"))
    tops = sorted({path.partition("/")[0] for path in listing if "/" in path})
    return (
        f"the labels would be the top subfolders ({', '.join(tops[:10])}), which do not look like classes. Convert one "
        f"at a time, such as {file.name.removesuffix(path)}{top}, and give any others --classes-from. To store all "
        "the files without labels, pass --drop label."
    )


def _is_text(name: str) -> bool:
    """Whether a file's name is valid Unicode."""
    return name.encode(errors="ignore").decode() == name


def _spans(files: Sequence[File], size: int) -> Iterator[slice]:
    """Cuts a list of files into ranges of about `size` bytes, counting some for opening each."""
    return spans_of((file.size + _OPENING_BYTES for file in files), size)


def read(slice: Slice, options: Options, only_media: bool = False) -> Iterator[Item]:
    """Yields the chunks of a slice of a folder, with a sample for each file."""
    rows = json.loads(zlib.decompress(slice.detail.packed))
    files = [File(name, url, size, slice.file.storage_options) for _, _, name, url, size, _ in rows]
    wanted = [name for name in slice.detail.fields if options.wants(name)]
    if slice.detail.no_labels and "label" in wanted and "label" not in options.fields.optional:
        raise InputError(slice.detail.no_labels, file=slice.file.name, field="label")

    def read_chunk(rows: Sequence[Any], files: Sequence[File], done: int, earlier: Summary) -> Iterator[BadRow | Chunk]:
        samples = []
        names = []
        places = []
        for file, sample in zip(files, _samples(rows, files, wanted, options, only_media), strict=True):
            if isinstance(sample, BadRow):
                yield sample
            else:
                samples.append(sample)
                names.append(file.name)
                places.append([FileValue("data", file.url, file.size, 0, sample.get("data", b""))])
        table = _table_of(samples).select(wanted)
        placed = contents.placed(table.select(list({"data"} & {*wanted})), places) if options.in_place else None
        fields = slice.detail.fields
        yield Chunk(table, slice.file.name, lambda row: row + 1, "file", fields, done, names.__getitem__, placed=placed)

    done = 0
    for some in _spans(files, options.chunk_bytes):
        done += sum(file.size for file in files[some])
        yield LazyChunk(functools.partial(read_chunk, rows[some], files[some], done))


def _table_of(samples: Sequence[dict[str, Any]]) -> pa.Table:
    """The samples as a table of every field that a folder can have. `from_pylist` would import pandas."""
    columns = {
        "data": byte_ranges.of_values([sample.get("data") for sample in samples]),
        "path": byte_ranges.of_values([sample["path"].encode() for sample in samples]).cast(pa.string()),
        "label": integers_of([sample["label"] for sample in samples]),
        "duration_ms": integers_of([sample.get("duration_ms") for sample in samples]),
    }
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def _samples(
    rows: Sequence[Any], files: Sequence[File], wanted: Sequence[str], options: Options, only_media: bool
) -> Iterator[dict[str, Any] | BadRow]:
    """Each file's sample, or what is wrong with it."""
    needs_content = "data" in wanted or "duration_ms" in wanted
    fetched = iter(read_whole([file for file in files if needs_content and file.size <= MAX_WHOLE_BYTES]))
    for (path, label, *_), file in zip(rows, files, strict=True):
        sample = {"path": path, "label": label}
        try:
            if needs_content:
                if file.size > MAX_WHOLE_BYTES:
                    raise InputError(f"it is larger than {MAX_WHOLE_BYTES >> 30} GiB. Cut it into pieces.")
                sample["data"] = next(fetched)
                refuse_pointer(sample["data"])
                if only_media and not is_media(sample["data"]):
                    _check_inside(file, path)
            if not _is_text(path):
                raise InputError("its name is not UTF-8. Rename it.", field="path")
            if label is None and "label" in wanted and "label" not in options.fields.optional:
                reason = "it is in no subfolder, so it has no label. Move it into one, or pass --drop label."
                raise InputError(reason, field="label")
            if "duration_ms" in wanted and is_audio(path):
                sample["duration_ms"] = _duration(sample["data"], file, options)
        except InputError as error:
            # The file itself stays where it is, so its path is record enough.
            yield BadRow(error.at(file.name if _is_text(file.name) else ascii(file.name), None), {"path": path})
        else:
            yield sample


def _duration(content: bytes, file: File, options: Options) -> int | None:
    """A recording's milliseconds, or None if those cannot be read and the field is optional."""
    try:
        return audio.duration_ms(content, file.name)
    except (InputError, SettingsError):
        if "duration_ms" in options.fields.optional:
            return None
        raise


def _check_inside(file: File, path: str) -> None:
    """Refuses a link that leads out of the folder, so that a stranger's archive cannot have a private file stored."""
    folder = file.url.removesuffix(path)
    if not is_remote(file.url) and not Path(os.path.realpath(file.url)).is_relative_to(os.path.realpath(folder)):
        raise InputError(
            "a link leads from it out of the folder, to a file that is not sound, an image or a video. Remove the "
            "link, or pass --on-error skip, or --format files to store any file."
        )


FILES = FolderFormat("files", lambda listing: False, split, read, in_place=True)
MEDIA = FolderFormat("media", _mostly_media, split_media, functools.partial(read, only_media=True), in_place=True)
