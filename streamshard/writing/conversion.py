"""Carrying out a conversion: going on from the journal, running the jobs, and publishing the result."""

from __future__ import annotations

import contextlib
import itertools
import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

import pyarrow as pa

from streamshard import __version__
from streamshard.errors import InputError, SettingsError
from streamshard.format.field_groups import FieldGroup
from streamshard.format.indexing import Indexing, with_scale_assigned
from streamshard.format.manifest import Manifest
from streamshard.format.nested import find, leaves, type_at
from streamshard.format.summary import Summary
from streamshard.inputs.in_place.interface import not_in_place
from streamshard.inputs.splitting import Inputs, Task
from streamshard.storage import input_folders
from streamshard.storage.input_store import check_joinable
from streamshard.storage.threads import cores
from streamshard.writing import claims, fields_seen, skipped
from streamshard.writing.agreement import check_flags_given, token_fields_of
from streamshard.writing.assembly import Assembly, count_readers
from streamshard.writing.attempt import Attempt
from streamshard.writing.engines import Engine
from streamshard.writing.fields_seen import FieldsSeen
from streamshard.writing.journal import Journal, Segment, digest, task_name, undecided
from streamshard.writing.pipeline import Pipeline
from streamshard.writing.publish import Destination, has_receipt
from streamshard.writing.segments import Event, Setup, probe, work
from streamshard.writing.shards import with_shards

_FEW = 20  # Fewer skipped records than this say little about the input.


@dataclass(frozen=True)
class Conversion:
    """How far a conversion has come: the samples so far, and `bytes_read` of the `input_bytes` in its `files`.

    `reused` of the samples were stored by an earlier attempt. The `skipped` records are saved at `skipped_url`.
    At the end, `tokenized_with` has the name and version of the library that tokenized the text.
    """

    samples: int
    files: int
    bytes_read: int
    input_bytes: int
    reused: int = 0
    skipped: int = 0
    skipped_url: str | None = None
    tokenized_with: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class RunSettings:
    """The settings of a conversion that no job needs. Those that decide what a job stores are in `Setup`."""

    mode: str  # "create", "append" or "overwrite"
    engine: Engine
    workers: int | None
    progress: Callable[[Conversion], None] | None
    keep: Sequence[str]  # Each field that the user has named here or in `drop` must be in some sample.
    drop: Sequence[str]


@dataclass(frozen=True)
class _Outcome:
    """What is left to do once the dataset is published. The journal has it as JSON, for an attempt that stops there."""

    result: Conversion
    tasks: list[str]  # Their names in the journal.
    reports: list[str]  # The files with each segment's skipped records.
    earlier: int  # How many samples come before the new ones.

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def decode(data: bytes) -> _Outcome:
        fields = json.loads(data)
        return _Outcome(Conversion(**fields.pop("result")), **fields)


class NoSuchField(InputError):
    """An option names a field that no sample has. `known` has those that it could name."""

    known: Sequence[str] = ()


def carry_out(setup: Setup, inputs: Inputs, run: RunSettings, resume: bool | None) -> Conversion:
    """Converts the inputs and publishes the dataset, going on from an earlier attempt where there is one.

    The fields of `inputs.index` are indexed where they seem to fit. `resume` says whether to keep earlier work, and
    None refuses if there is any.
    """
    store = setup.store
    mode = run.mode
    journal = Journal(store)
    # Nothing shows whether samples from Python are the same as last time, so their work is not journalled.
    resumable = journal if inputs.files else None
    has_transforms = bool(setup.pipeline.transforms)
    scope = digest(__version__, setup, has_transforms) if resumable else uuid.uuid4().hex
    key = digest(scope, mode, resumable and inputs.tasks)

    def name_of(task: Task, *details: object) -> str:
        """The name of a task's work in the journal, under this conversion's settings and these `details`."""
        return task_name((scope, resumable and task), details)

    # An earlier attempt may have stopped while it published, or just after.
    receipt, announced = journal.announced(key) or (b"", b"")
    if announced and has_receipt(store, mode, receipt):
        if resume is None:
            raise undecided("sample_transform", f"had already published its samples at {store.url}")
        published = _finish_published(setup, journal, key, mode, _Outcome.decode(announced))
        if resume:
            return published
        announced = b""
    destination = Destination(store, mode)
    if announced and mode == "append":
        destination.append_id = receipt  # The stopped attempt's request may still arrive.

    start = _starting_point(destination, setup, inputs)
    required = tuple(token_fields_of(destination.existing)) if destination.existing else ()
    setup = replace(setup, indexing=start.indexing, seed=destination.samples, groups=start.groups, required=required)
    if resumable:
        journal.settle(map(name_of, inputs.tasks), resume, "sample_transform")

    # The first samples settle the types that every job starts from, and a new dataset's index.
    seed = destination.samples if has_transforms else 0
    settings = digest(setup.pipeline.tokens.library, start.indexing, start.groups, start.summary, seed)
    tasks, first, probes = _probe_types(setup, inputs.tasks, start.summary, resumable, name_of, settings)
    if not destination.samples:
        start = replace(start, indexing=_indexing_for(first, start.indexing, inputs.index))
        if first.fields:
            apart = {name for group in start.groups for name in group.fields}
            start = replace(start, groups=(FieldGroup(tuple(sorted(apart.union(first.fields)))),))
        setup = replace(setup, indexing=start.indexing, groups=start.groups)
    settings = digest(settings, start.indexing, first.types)

    # A transform's random numbers follow from its task's position.
    by_position = has_transforms or not resumable
    named_tasks = ((name_of(task, settings, by_position and number), task) for number, task in enumerate(tasks))
    attempt = Attempt(resumable, run.engine, run.workers)
    assembly = Assembly(setup, attempt, first.types)
    total = inputs.size if inputs.files else 0
    sizes = [task.size for task in inputs.tasks] if inputs.files else []
    readers = count_readers(sizes, max(1, cores() if run.workers is None else run.workers), setup.segment_bytes)

    def take(event: Event) -> None:
        """Passes a job's event to the assembly, and reports the progress."""
        assembly.take(event)
        if run.progress:
            samples = assembly.samples + attempt.reused
            run.progress(Conversion(samples, inputs.files, min(assembly.read, total), total, attempt.reused))

    with contextlib.ExitStack() as stack:
        if not resumable:
            stack.callback(claims.release, store, attempt.task_names)
        if mode != "create" and destination.existing is None:
            stack.enter_context(journal.mark_running(key))
        attempt.run(work, setup, ((job.name, job) for job in assembly.jobs(named_tasks, readers)), take)
        assembly.finish()

        addition = _checked_addition(start, assembly, setup, run, destination.samples)
        count = sum(segment.skipped for segment in assembly.segments)
        library = setup.pipeline.tokens.library
        result = Conversion(addition.samples, inputs.files, total, total, attempt.reused, count, None, library)
        earlier = _Outcome.decode(announced).earlier if announced else destination.samples
        outcome = _Outcome(result, [*probes, *attempt.task_names], assembly.reports, earlier)

        def announce(receipt: bytes, earlier: int) -> None:
            nonlocal outcome
            outcome = replace(outcome, earlier=earlier)
            journal.announce(key, receipt, outcome.encode())

        if setup.staying:
            input_folders.allow(setup.staying.dataset, setup.staying.folder)
        destination.publish(addition, announce)
        return _finish_published(setup, journal, key, mode, outcome)


def _starting_point(destination: Destination, setup: Setup, inputs: Inputs) -> Manifest:
    """An empty manifest with the settings that the new samples follow. Refuses those that do not fit an append."""
    existing = destination.existing
    tokenizer = setup.pipeline.tokens.tokenizer
    record = tokenizer.record if tokenizer else inputs.tokenizer
    indexing = setup.indexing
    if existing and destination.samples and indexing.fields:
        indexing = _with_presumed_fields(indexing, [name for name in inputs.index if name in existing.indexing.fields])
    limit = min(setup.pipeline.stored.limit or 0, 2**64 - 1)
    asked = Manifest(Summary(), indexing, (), record, (), inputs.classes, groups=setup.groups, limit=limit)
    start = destination.starting_point(asked)
    if setup.staying and destination.samples and all(group.added for group in start.groups):
        raise not_in_place("The new data", f"the dataset at {destination.store.url} holds all its fields itself")
    if setup.staying and existing and destination.samples:
        earlier = (input_folders.resolved(setup.staying.dataset, name) for name in existing.input_folders)
        check_joinable(destination.store, [setup.staying.folder, *earlier])
    if existing and tokenizer:
        check_flags_given(existing, tokenizer.undecided, f"append to {destination.store.url}")
    return start


def _indexing_for(first: Segment, indexing: Indexing, suggested: Sequence[str]) -> Indexing:
    """The indexing, with the first samples' default length and those `suggested` fields that hold integers there."""
    kind = first.types.type
    integers = [name for name in suggested if pa.types.is_integer(type_at(kind, (name,)))]
    indexing = _with_presumed_fields(indexing, integers)
    if indexing.length is None:
        indexing = replace(indexing, length=first.length)
    return with_scale_assigned(indexing, kind)


def _with_presumed_fields(indexing: Indexing, names: Sequence[str]) -> Indexing:
    """The indexing with these further fields, marked as presumed, since the user did not ask for them."""
    presumed = tuple(name for name in names if name not in indexing.fields)
    return replace(indexing, fields=(*indexing.fields, *presumed), presumed=presumed)


def _checked_addition(start: Manifest, assembly: Assembly, setup: Setup, run: RunSettings, earlier: int) -> Manifest:
    """The manifest of the new shards. Refuses if a named field is missing, or too many records were skipped.

    `earlier` is the number of samples that the dataset already has.
    """
    addition = with_shards(start, assembly.types, [one for segment in assembly.segments for one in segment.written])
    found = fields_seen.from_names(name for segment in assembly.segments for name in segment.fields)
    if addition.samples:
        _check_named_fields(run, setup.pipeline, found, addition.summary)
        if not setup.pipeline.stored.more_classes:
            _check_labels(found, addition.summary)
    elif found.dropped and not assembly.reports:
        raise InputError("sample_transform dropped every record. Make it return the samples that are to be stored.")
    count = sum(one.skipped for one in assembly.segments)
    too_many = count >= _FEW and count > setup.max_skipped * (count + addition.samples)
    if too_many or (count and not addition.samples):
        store = setup.store
        name = skipped.report_name(earlier)
        store.join(name, assembly.reports)
        reason = json.loads(store.read(assembly.reports[0]).partition(b"\n")[0])["reason"]
        told = f"were skipped, and are saved in {store.url_of(name)}. The first reason: {reason}"
        if addition.samples:
            raise InputError(
                f"Only {addition.samples:,} samples are good, while {count:,} records {told} If that is as it should "
                "be, run the command again with --max-skipped 1, which keeps the finished work."
            )
        which = "records that sample_transform did not drop" if found.dropped else "records"
        raise InputError(f"All {count:,} {which} {told}")
    has_classes = "label" in addition.summary.schema.names and not found.relabelled
    return addition if has_classes else replace(addition, classes=())


def _finish_published(setup: Setup, journal: Journal, key: str, mode: str, outcome: _Outcome) -> Conversion:
    """Saves the skipped records and clears the journal, once the dataset is published. It is safe to repeat."""
    store = setup.store
    name = skipped.report_name(outcome.earlier)
    reports = outcome.reports
    # The segments' reports are removed only after they were joined.
    if reports and store.listing(claims.FOLDER).keys() >= set(reports):
        store.join(name, reports)
    elif not reports and not outcome.earlier:
        store.remove([name])
    # A first look leaves the work of a whole conversion that was stopped, which can still overwrite it.
    journal.clear(key, outcome.tasks, abandoned_too=mode == "create" and not setup.pipeline.stored.limit)
    return replace(outcome.result, skipped_url=store.url_of(name) if reports else None)


def _probe_types(
    setup: Setup,
    tasks: Iterable[Task],
    types: Summary,
    journal: Journal | None,
    name_of: Callable[..., str],
    settings: str,
) -> tuple[Iterator[Task], Segment, list[str]]:
    """Reads the first samples for their types, or takes those from the journal.

    Returns all the tasks, a segment with the types, and the probe's name in the journal if it found samples.
    """
    rest = iter(tasks)
    seen = []
    for task in rest:
        seen.append(task)
        name = name_of(task, settings, "first", journal and seen)
        found = journal.segments(name).get(0) if journal else None
        if not found:
            found = probe(setup, task, types)
            if found and journal:
                journal.record(name, 0, found)
        if found:
            return itertools.chain(iter(seen), rest), found, [name]
    return iter(seen), Segment((), types, (), 0, True), []


def _check_named_fields(run: RunSettings, pipeline: Pipeline, found: FieldsSeen, stored: Summary) -> None:
    """Refuses an option that names a field which no sample has, since a misspelt name would store the wrong fields."""
    seen = list(dict.fromkeys([*pipeline.tokens.made, *found.fields, *stored.schema.names]))
    named: list[tuple[str, str | None]] = [("--keep", name) for name in run.keep]
    named += [("--drop", name) for name in run.drop]
    if chats := pipeline.tokens.chats:
        named += [("--tools", chats.tools), ("--system", chats.system)]
    for option, name in named:
        if name is not None and name not in seen:
            raise _no_such_field(name, option, seen)
    typed = pipeline.stored.types
    for name in typed:
        outer = [one for one in (*seen, *found.given) if name.startswith(f"{one}.")]
        if name in (*seen, *found.given) or find(stored.type, name):
            continue
        # Only the stored fields can be looked into, and a transform or another type may have changed what they held.
        changed = pipeline.transforms or any(name.startswith(f"{other}.") for other in typed)
        if not outer or (not changed and set(outer) <= set(stored.schema.names)):
            inner = [".".join(path) for path, _ in leaves(pa.nulls(0, stored.type)) if path[0] in outer]
            raise _no_such_field(name, "--type", inner or seen)


def _no_such_field(name: str, option: str, seen: Sequence[str]) -> InputError:
    """The error for an option that names a field which is not among those `seen`."""
    error = NoSuchField(f'No sample has the field "{name}". Give {option} one of: {", ".join(seen)}.', field=name)
    error.known = seen
    return error


def _check_labels(found: FieldsSeen, stored: Summary) -> None:
    """Refuses `--classes-from` unless the samples have labels that are numbers."""
    if "label" not in found.fields:
        raise SettingsError('--classes-from names the values of "label", which no sample has. Leave it out.')
    if pa.types.is_string(type_at(stored.type, ("label",))):
        raise SettingsError(
            '--classes-from names the numbers in "label", but that holds text. Leave it out, or turn the text into '
            "numbers with a sample_transform."
        )
