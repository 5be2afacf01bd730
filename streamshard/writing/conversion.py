"""Carrying out a conversion: going on from the journal, running the jobs, and publishing the result."""

from __future__ import annotations

import contextlib
import itertools
import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from streamshard import __version__
from streamshard.errors import InputError
from streamshard.format.manifest import Manifest
from streamshard.format.summary import Summary
from streamshard.inputs.tasks import Inputs, Task
from streamshard.writing import skipped
from streamshard.writing.assembly import Assembly
from streamshard.writing.engines import Engine
from streamshard.writing.engines.local import cores
from streamshard.writing.identity import digest
from streamshard.writing.journal import Journal, Segment
from streamshard.writing.publish import Destination, read_manifest
from streamshard.writing.segments import Recipe, probe
from streamshard.writing.shards import with_shards
from streamshard.writing.tokenize import FIELD


@dataclass(frozen=True)
class Conversion:
    """How far a conversion has come: the samples so far, and `bytes_read` of the `input_bytes` in its `files`.

    `reused` of the samples were stored by an earlier attempt. The `skipped` records are saved at `skipped_url`.
    """

    samples: int
    files: int
    bytes_read: int
    input_bytes: int
    reused: int = 0
    skipped: int = 0
    skipped_url: str | None = None


def carry_out(
    recipe: Recipe,
    inputs: Inputs,
    mode: str,
    engine: Engine,
    workers: int | None,
    named: Mapping[str, Sequence[str]],
    progress: Callable[[Conversion], None] | None,
) -> Conversion:
    """`named` has the fields that each option names."""
    store, journal, tokenizer = recipe.store, Journal(recipe.store), recipe.pipeline.tokenizer
    # Nothing shows whether samples from Python are the same as last time, so their work is not journalled.
    resumable = journal if inputs.files else None
    settings = digest(__version__, recipe) if resumable else uuid.uuid4().hex
    run = digest(settings, mode, resumable and inputs.tasks)
    if report := journal.published(run):
        told = json.loads(report)
        journal.clear(run, told.pop("tasks"), read_manifest(store), abandoned_too=False)
        return Conversion(**told)

    destination = Destination(store, mode)
    asked = Manifest(Summary(), recipe.indexing, (), tokenizer.record if tokenizer else None, (), inputs.classes)
    start = destination.starting_point(asked)
    recipe = replace(recipe, indexing=start.indexing, seed=destination.samples)
    settings = digest(settings, start.indexing, start.summary, destination.samples if recipe.pipeline.transforms else 0)
    tasks, first, probes = _probed(recipe, inputs.tasks, start.summary, resumable, settings)
    if not destination.samples and start.indexing.length is None:
        start = replace(start, indexing=replace(start.indexing, length=first.length))
    recipe, settings = replace(recipe, indexing=start.indexing), digest(settings, first.length, first.types)

    # A transform's random numbers follow from its task's position.
    placed = bool(recipe.pipeline.transforms or not resumable)
    names = ((digest(settings, resumable and task, placed and number), task) for number, task in enumerate(tasks))
    assembly, total = Assembly(recipe, resumable, first.types), inputs.size if inputs.files else 0
    jobs = assembly.jobs(names, total // max(1, cores() if workers is None else workers))
    with contextlib.closing(engine(recipe, jobs, workers)) as events:
        for event in events:
            assembly.take(event)
            if progress:
                samples, read = assembly.samples + assembly.reused, min(assembly.read, total)
                progress(Conversion(samples, inputs.files, read, total, assembly.reused))
    assembly.finish()

    addition = with_shards(start, assembly.types, [one for segment in assembly.segments for one in segment.written])
    if "label" not in addition.summary.schema.names:
        addition = replace(addition, classes=())
    count, report_name = sum(one.skipped for one in assembly.segments), skipped.report_name(destination.samples)
    if count:
        store.join(report_name, assembly.reports)
    url = store.url_of(report_name) if count else None
    if addition.samples:
        _check_named_fields(named, recipe, assembly.segments)
    elif count:
        reason = json.loads(store.read(assembly.reports[0]).partition(b"\n")[0])["reason"]
        raise InputError(f"All {count:,} records were skipped, and are saved in {url}. The first reason: {reason}")
    result = Conversion(addition.samples, inputs.files, total, total, assembly.reused, count, url)
    own = [*probes, *assembly.names]
    journal.announce(run, destination.with_addition(addition), json.dumps({**asdict(result), "tasks": own}).encode())
    dataset = destination.publish(addition)
    if not count and not destination.samples:
        store.remove([report_name])
    journal.clear(run, own, dataset, abandoned_too=mode == "create")
    return result


def _probed(
    recipe: Recipe, tasks: Iterable[Task], types: Summary, journal: Journal | None, settings: str
) -> tuple[Iterator[Task], Segment, list[str]]:
    """The tasks, what their first samples show, and the name of the record of that."""
    rest, seen = iter(tasks), []
    for task in rest:
        seen.append(task)
        name = digest(settings, "first", journal and seen)
        found = journal.segments(name).get(0) if journal else None
        if not found and (found := probe(recipe, task, types)) and journal:
            journal.record(name, 0, found)
        if found:
            return itertools.chain(iter(seen), rest), found, [name]
    return iter(seen), Segment((), types, (), 0, True), []


def _check_named_fields(named: Mapping[str, Sequence[str]], recipe: Recipe, segments: Sequence[Segment]) -> None:
    """A misspelt name would lose the field that was meant, or store one that was meant to go."""
    seen = dict.fromkeys([FIELD] * bool(recipe.pipeline.tokenizer) + [name for one in segments for name in one.fields])
    # A transform may have used up the input's field.
    typed = () if recipe.pipeline.transforms else recipe.pipeline.stored.options.types
    for option, names in (*named.items(), ("--type", typed)):
        for name in names:
            if name not in seen and not (option == "--type" and any(name.startswith(f"{one}.") for one in seen)):
                reason = f'No sample has the field "{name}". Give {option} one of: {", ".join(seen)}.'
                raise InputError(reason, field=name)
