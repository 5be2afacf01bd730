"""Converting raw files, stored datasets or samples from Python, to a dataset."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamshard.arguments import one_of, switch, whole_number
from streamshard.converting.arguments import ConvertArguments
from streamshard.converting.in_place import own_files, staying_of
from streamshard.converting.inputs import read_inputs, with_records_of
from streamshard.converting.tokens import load_token_fields
from streamshard.errors import NotFoundError, SettingsError, StreamshardError
from streamshard.format.indexing import NotIndexable
from streamshard.format.manifest import Manifest, read_manifest
from streamshard.inputs import registry
from streamshard.inputs.listed.reader import with_files
from streamshard.inputs.options import FieldChoice
from streamshard.inputs.processor import IMAGES
from streamshard.inputs.splitting import Inputs
from streamshard.storage.sizes import parse_size
from streamshard.storage.store import Store, Url
from streamshard.writing import engines
from streamshard.writing.arguments import (
    asked_groups,
    asked_indexing,
    field_names,
    functions,
    mode_of,
    one_name,
    optional_switch,
    store_at,
)
from streamshard.writing.conversion import Conversion, RunSettings, carry_out
from streamshard.writing.encoders import IdsDiffer
from streamshard.writing.fields_seen import watched
from streamshard.writing.pipeline import Pipeline, SampleTransform, stored_fields
from streamshard.writing.segments import Setup
from streamshard.writing.shards import BLOCK_SIZE, SHARD_SIZE
from streamshard.writing.token_fields import TokenFields


def convert(
    inputs: Url | Iterable[Any] | Any,
    url: Url,
    sample_transform: SampleTransform | Sequence[SampleTransform] | None = None,
    *,
    length: str | Sequence[str] | None = None,
    length_scale: float | None = None,
    index: str | Sequence[str] = (),
    text: str | Sequence[str] | None = None,
    chat: str | Sequence[str] | None = None,
    tools: str | None = None,
    prompt: str | None = None,
    system: str | None = None,
    chat_template: Url | None = None,
    tokenizer: Url | None = None,
    processor: Url | None = None,
    eos: bool = False,
    eos_token: str | None = None,
    special_tokens: bool | None = None,
    no_special_tokens: bool = False,
    literal_specials: bool | None = None,
    no_literal_specials: bool = False,
    reference_tokenizer: bool = False,
    keep: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    apart: str | Sequence[str] = (),
    in_place: bool = False,
    format: str | None = None,
    file: str | Sequence[str] = (),
    root: Url | None = None,
    suffix: str | None = None,
    offset: str | None = None,
    duration: str | None = None,
    classes_from: Url | None = None,
    limit: int | None = None,
    on_error: str = "stop",
    max_skipped: float | None = None,
    append: bool = False,
    overwrite: bool = False,
    resume: bool | None = None,
    workers: int | None = None,
    engine: str = "local",
    storage_options: Mapping[str, Any] | None = None,
    block_size: int | str = BLOCK_SIZE,
    shard_size: int | str = SHARD_SIZE,
    progress: Callable[[Conversion], None] | None = None,
    **reading: Any,
) -> Conversion:
    """Converts raw files, stored datasets or samples from Python to a dataset, in input order.

    Each sample goes through `sample_transform`, is tokenized, and is then cut down by `keep` and `drop`. On an error
    nothing is published, and finished work is kept for the next attempt. Where a field is asked for, `length`, `index`,
    `text`, `chat`, `keep`, `drop`, `apart` and `file` also take a list.

    Args:
        inputs: A file, folder, glob or URL, or a list of them. Also a Source, or an iterable of dicts.
        url: The folder of the new dataset, as a path or a URL.
        sample_transform: A function from a sample to a sample, or a list of such. Returning None leaves it out.
        length: The field that gives a sample's length. By default "duration_ms" for audio, else "tokens", else the
            largest field of varying length.
        length_scale: A factor for a numeric length, such as 1000 for seconds. The product is rounded up.
        index: Small fields that views can use without reading the samples.
        text: The field to tokenize. By default "text".
        chat: A field with a conversation, which is tokenized and gets a loss mask.
        tools: The field with a chat's tool definitions.
        prompt: The field with the turns that go before each chat.
        system: The field with each chat's system turn.
        chat_template: A Jinja file to use in place of the tokenizer's template.
        tokenizer: "bytes", the name of a Hub model, or a tokenizer.json. It adds the field "tokens".
        processor: The Hub name or the folder of a vision-language model's processor, in place of `tokenizer`. A chat
            gets that processor's tokens for its images, which are in `file`, "images" or "image", and stored in "data".
        eos: Append the end token to each sample.
        eos_token: The end token, where the tokenizer does not say. It implies `eos`.
        special_tokens: Frame each text as the tokenizer does, such as [CLS] ... [SEP]. On by default.
        no_special_tokens: The same as `special_tokens=False`.
        literal_specials: Text that spells a special token stays text. On by default.
        no_literal_specials: The same as `literal_specials=False`.
        reference_tokenizer: Always tokenize with the library tokenizers, and never with the faster fastokens.
        keep: Store only these top-level fields, with the tokens and the fields that other arguments name.
        drop: Leave these top-level fields out.
        apart: Fields to store in files of their own, which are fetched only if one is selected.
        in_place: Leave the large fields, and those in `apart`, in the input files, which must then be kept. Only an
            index and the small fields are written.
        format: The inputs' format, such as "jsonl" or "text". By default it follows from their names or content.
        file: A field with paths, whose files are stored with the sample.
        root: The folder that those paths start from, and may not leave.
        suffix: What to add to each of those paths, such as ".wav".
        offset: The field that says where a row's clip starts in its recording, in seconds.
        duration: The field that says how long that clip is, in seconds.
        classes_from: A stored dataset whose numbering of the classes to follow.
        limit: Convert only so many of the first records, for a first look. Those that are skipped or dropped count.
        on_error: "stop" at a bad record, or "skip" it and save it aside with the reason.
        max_skipped: Publish nothing if at least 20 records, and more than this share of all, were skipped.
        append: Add to the dataset at `url`, if there is one.
        overwrite: Replace the dataset at `url`, if there is one.
        resume: True keeps what an earlier attempt with a `sample_transform` finished, and False does it again. By
            default such work is refused, since the function may have changed.
        workers: How many processes do the work. By default one for each core; with 0 it is done in this one.
        engine: Where the workers run: "local" or "ray".
        storage_options: Options for the file system, such as {"endpoint_url": ...}.
        block_size: The size of a block before compression, in bytes or as text such as "4MiB".
        shard_size: The same for a shard.
        progress: A function that gets the counts so far, about every 8 MB.
        reading: The formats' own options. `type` gives fields their types, as in "id=string". Text takes `encoding`,
            and `text_by` with "line", "paragraph" or "file". CSV takes `no_header`, `delimiter`, `quote`, `decimal` and
            `skip_lines`. Protobuf takes the `proto` file, the `message` type, and the repeated field of its `records`.
            Token files take the `dtype` of their ids, and `split_on`, the id that ends a document.

    Returns:
        The counts of `samples`, `files` and `input_bytes`, the samples `reused` from an earlier attempt, the records
        `skipped` and their `skipped_url`, and the library that it `tokenized_with`.

    Example:
        done = ss.convert("raw/*.jsonl", "data/tokens", tokenizer="bytes", eos=True, index=["label"])
        print(done.samples)
    """
    keywords = dict(locals())  # Each parameter but `reading` is a field of `ConvertArguments`.
    del keywords["reading"]
    return run_conversion(ConvertArguments.from_keywords(**keywords, **reading))


def run_conversion(arguments: ConvertArguments) -> Conversion:
    """Does what `convert` says: checks the arguments, finds the inputs, converts them and publishes the dataset."""
    settings = _run_settings(arguments)
    reference_only = switch(arguments.reference_tokenizer, "reference_tokenizer")
    setup, found = _prepare(arguments, settings)
    resume = _resume_of(arguments.resume, found, bool(setup.pipeline.transforms))
    tokens = setup.pipeline.tokens

    def attempt(tokens: TokenFields, resume: bool | None) -> Conversion:
        """Carries out the conversion with these token fields, and again without a suggested index that fails."""
        own = replace(setup, pipeline=replace(setup.pipeline, tokens=tokens))
        with contextlib.suppress(NotIndexable):
            return carry_out(own, found, settings, resume)
        # The transform gave the first samples a label, but not all. Nothing is lost by leaving it out of the index.
        return carry_out(own, replace(found, index=()), settings, resume=True)

    # The first try settles what becomes of earlier work, so any that a later try finds may be kept.
    try:
        return attempt(tokens if reference_only else tokens.sped_up(stacklevel=3), resume)
    except IdsDiffer as error:
        if isinstance(found.tasks, Iterator):
            raise StreamshardError(
                f"{error} Nothing was published, and an iterable cannot be read twice. "
                "Convert again with reference_tokenizer=True."
            ) from None
        warnings.warn(f"{error} So the conversion starts again with tokenizers, which is slower.", stacklevel=3)
    # The library counts among the journal's options, so this attempt reuses nothing that fastokens made.
    return attempt(tokens, resume=True)


def _run_settings(arguments: ConvertArguments) -> RunSettings:
    """Checks the arguments that say where the work runs, how it is published, and which fields must exist."""
    progress = arguments.progress
    if progress is not None and not callable(progress):
        raise SettingsError(f"progress takes a function, which is called with the counts so far, not {progress!r:.80}.")
    workers = None if arguments.workers is None else whole_number(arguments.workers, "workers", least=0)
    return RunSettings(
        mode=mode_of(arguments.append, arguments.overwrite),
        engine=engines.named(arguments.engine, workers),
        workers=workers,
        progress=progress,
        keep=field_names(arguments.keep, "keep"),
        drop=field_names(arguments.drop, "drop"),
    )


def _prepare(arguments: ConvertArguments, settings: RunSettings) -> tuple[Setup, Inputs]:
    """Checks the other arguments, loads the tokenizer and finds the inputs. Returns what jobs share, and the tasks."""
    format = one_name(arguments.format, "format")
    skip = one_of(arguments.on_error, "on_error", ("stop", "skip")) == "skip"
    block_size = parse_size(arguments.block_size, "block_size")
    shard_size = parse_size(arguments.shard_size, "shard_size")
    keep = list(settings.keep)
    drop = list(settings.drop)
    apart = field_names(arguments.apart, "apart")
    if both := sorted({*apart} & {*drop}):
        raise SettingsError(f"--drop {both[0]} removes a field that --apart names. Leave one out.")
    indexing = asked_indexing(arguments.length, arguments.length_scale, arguments.index)
    lengths = field_names(arguments.length, "length")
    transforms = functions(arguments.sample_transform, "sample_transform")
    store = store_at(arguments.url, "The output", arguments.storage_options)
    columns = arguments.path_columns()
    tokens = load_token_fields(arguments, mentioned=[*keep, *drop, *apart, *indexing.fields, *lengths])
    if arguments.processor is not None:
        if IMAGES in drop:
            raise SettingsError(f"--drop {IMAGES} would leave the images' tokens without their images. Leave it out.")
        keep = keep and [*keep, IMAGES]
    if tokens.lengths:
        indexing = asked_indexing([*lengths, *tokens.lengths], arguments.length_scale, arguments.index)
    options = arguments.reading
    if arguments.limit is not None:
        options = replace(options, limit=whole_number(arguments.limit, "limit", least=1))
    existing = None
    if arguments.classes_from is not None:
        classes = _classes_of(store_at(arguments.classes_from, "classes_from", arguments.storage_options))
        options = replace(options, classes=classes, more_classes=False)
    elif settings.mode == "append":
        with contextlib.suppress(NotFoundError):
            existing = read_manifest(store)
            options = replace(options, classes=existing.classes)

    chosen = FieldChoice(frozenset(keep) or None, frozenset(drop))
    in_place = switch(arguments.in_place, "in_place")
    output = own_files(store) if in_place else os.fspath(arguments.url)
    options = replace(options, in_place=in_place and not columns)  # Of a table, it is the listed files that stay.
    found, datasets = read_inputs(arguments.inputs, format, options, arguments.storage_options, output, chosen)
    staying = staying_of(found, columns, store) if in_place else None
    if format and not found.files:
        raise SettingsError("--format says how to read files, but the inputs are samples from Python. Leave it out.")
    registry.check_flags(options, found.readers)

    if not transforms:
        fields = dict.fromkeys([*indexing.fields, *(name for name in found.index if name not in drop)])
        indexing = replace(indexing, fields=tuple(fields))
    indexed = [*field_names(indexing.length, "length"), *indexing.further_lengths, *indexing.fields]
    to_store = stored_fields(keep and keep + apart, drop, indexed, tokens.made)
    stored = replace(options, in_place=in_place, fields=to_store)
    if datasets and not transforms:
        found = with_records_of(datasets, found, stored)
    if arguments.classes_from is not None and (datasets or not found.files):
        found = _with_classes(found, options.classes)
    if existing and found.classes and stored.wants("label"):
        _check_labels_are_named(existing, store)
    json_values = _names_inside_json(indexed, existing) if "webdataset" in found.readers else ()
    pipeline = Pipeline(transforms, tokens, stored, json_values)
    if columns and datasets:
        raise SettingsError("--file needs a table in a file. For a dataset's paths, read them in a sample_transform.")
    if columns:
        found = with_files(found, columns, pipeline.needed, pipeline.uses_python_values, skip)

    setup = Setup(
        found.readers,
        store,
        watched(pipeline, labels=bool(found.classes) and arguments.classes_from is None),
        indexing,
        length_required=indexing.length is not None,
        block_size=block_size,
        shard_size=shard_size,
        segment_bytes=found.segment_bytes,
        skip=skip,
        groups=asked_groups(apart),
        staying=staying,
        max_skipped=arguments.share_to_skip(strict=bool(tokens.chats or columns)),
    )
    return setup, found


def _resume_of(resume: bool | None, found: Inputs, has_transform: bool) -> bool | None:
    """Whether to keep the work of an earlier attempt. None leaves that to the user, as a transform may have changed."""
    resume = optional_switch(resume, "resume")
    if resume and not found.files:
        raise SettingsError("resume=True needs paths as inputs, since no work is kept for samples from Python.")
    if resume is None and not has_transform:
        return True
    return resume


def _names_inside_json(indexed: Sequence[str], existing: Manifest | None) -> tuple[str, ...]:
    """The names that may reach into a WebDataset's JSON members: those indexed now, or by the dataset appended to."""
    if not existing:
        return tuple(indexed)
    return (*indexed, existing.indexing.length or "", *dict(existing.indexing.columns))


def _check_labels_are_named(existing: Manifest, store: Store) -> None:
    """Refuses to append named classes to a dataset whose labels are bare numbers."""
    if not existing.classes and "label" in existing.summary.schema.names:
        raise SettingsError(
            f"The labels at {store.url} have no class names, so the new classes may be numbered otherwise than the "
            "old. Pass --classes-from with a dataset that has the names, or convert all the inputs together."
        )


def _classes_of(store: Store) -> tuple[str, ...]:
    """The class names of the dataset that `classes_from` names. Refuses one that has none."""
    if classes := read_manifest(store).classes:
        return classes
    raise SettingsError(f"--classes-from needs a dataset whose labels have names, and {store.url} has none.")


def _with_classes(found: Inputs, classes: tuple[str, ...]) -> Inputs:
    """The inputs with these class names, which must begin with the inputs' own."""
    if found.classes != classes[: len(found.classes)]:
        raise SettingsError("classes_from numbers the classes otherwise than the source does. Leave it out.")
    return replace(found, classes=classes)
