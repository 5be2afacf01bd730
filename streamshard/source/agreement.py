"""Bringing the sources of a mix to the same fields, or refusing them where their samples cannot share a batch."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from streamshard.batching.fields import IGNORED, TOKEN_FIELDS, Field, is_labels
from streamshard.batching.packed import as_long
from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import leaves
from streamshard.format.schema import widen
from streamshard.source.loss_fields import LABELS, SuppliedField, origin_of, tokens_described_by
from streamshard.source.source import Source
from streamshard.source.stored_dataset import StoredDataset

TitledParts = Sequence[tuple[str, StoredDataset]]  # The stored datasets of a mix, each with the title of its source.
_COMPARED_SAMPLES = 16


def in_agreement(sources: Sequence[Source], titles: Sequence[str]) -> list[Source]:
    """Returns views of the sources that all have the same fields, or raises if they cannot share a batch.

    Missing masks and labels are supplied, and metadata that only some have is left out. `titles` are what an error
    calls the sources.
    """
    sources = list(sources)
    _check_windows(sources, titles)
    _check_processors(sources, titles)
    loss_fields = _loss_fields(sources)
    for name, tokens in loss_fields.items():
        sources = _with_loss_field(sources, name, tokens)
    shared = _shared_fields(sources)
    if loss_fields or any(_token_fields(one) & shared for one in sources):
        sources = [_without_unshared(one, shared, _is_metadata) for one in sources]
    # Adding a field to a dataset must stop no job that mixes it.
    sources = [_without_unshared(one, shared, functools.partial(_was_added, one)) for one in sources]
    _check_fields(sources, titles, shared, loss_fields)
    parts = [(title, part) for title, one in zip(titles, sources, strict=True) for part in one.view.parts]
    if "label" in shared:
        _check_classes(parts)
    _check_tokenizers(parts, shared)
    return sources


def _check_windows(sources: Sequence[Source], titles: Sequence[str]) -> None:
    """Raises if two sources have different windows of one field."""
    ours = _fields_of(sources[0])
    for source, title in zip(sources[1:], titles[1:], strict=True):
        for field in source.fields:
            if field.offsets != ours.get(field.name, field).offsets:
                problem = f"they have different windows of {field.name!r}. Give all the same offsets."
                raise _disagreement(titles[0], title, problem)


def _fields_of(source: Source) -> dict[str, Field]:
    return {field.name: field for field in source.fields}


def _token_fields(source: Source) -> set[str]:
    """Returns the names of a source's fields that its recorded tokenizer made."""
    return set(source.tokenizer.token_fields if source.tokenizer else ()) & _fields_of(source).keys()


def _is_sequence(field: Field) -> bool:
    """Whether it is a top-level field with a list of numbers in each sample."""
    return len(field.path) == len(field.shape) == 1 and pa.types.is_list(field.type) and not field.window_of


def _loss_fields(sources: Sequence[Source]) -> dict[str, str]:
    """Finds the masks and labels that a mix can supply for all its sources. Maps each to its field of tokens."""
    sequences = [{field.name for field in one.fields if _is_sequence(field)} for one in sources]
    shared = set.intersection(*sequences)
    found = {}
    for source, own in zip(sources, sequences, strict=True):
        for name in sorted(own):
            tokens = tokens_described_by(name, source.length_field, shared)
            if tokens is not None and pa.types.is_integer(_fields_of(source)[tokens].type.value_type):
                found[name] = tokens
    return {name: tokens for name, tokens in found.items() if _can_be_supplied(sources, name, tokens)}


def _can_be_supplied(sources: Sequence[Source], name: str, tokens: str) -> bool:
    """Whether this mask or these labels can be made from the tokens, for the sources that lack them."""
    holders = [one for one in sources if name in _fields_of(one)]
    if not all(_goes_with(one, name, tokens) for one in holders):
        return False
    return name != LABELS or len(holders) == len(sources) or all(_labels_are_tokens(one, tokens) for one in holders)


def _goes_with(source: Source, name: str, tokens: str) -> bool:
    """Whether a source's field is a sequence that is as long as its tokens."""
    field = _fields_of(source)[name]
    summaries = source.summary.fields
    return _is_sequence(field) and as_long(summaries[field.path], summaries[(tokens,)], field)


def _labels_are_tokens(source: Source, tokens: str) -> bool:
    """Whether the first samples' labels are those of a language model. Tags, say, cannot be made from tokens."""
    for sample in source.select(tokens, LABELS).take(np.arange(min(len(source), _COMPARED_SAMPLES))):
        ids = np.asarray(sample[tokens])
        labels = np.asarray(sample[LABELS])
        if ids.shape != labels.shape or not ((labels == ids) | (labels == IGNORED)).all():
            return False
    return True


def _with_loss_field(sources: Sequence[Source], name: str, tokens: str) -> list[Source]:
    """Supplies the field for each source that lacks it, or that stores it in a type that the others cannot share."""
    stored = [fields[name].type for fields in map(_fields_of, sources) if name in fields]
    if len(stored) == len(sources) and all(_alike(stored[0], kind) for kind in stored):
        return list(sources)
    numeric = [kind for kind in stored if not pa.types.is_boolean(kind.value_type)]
    kind = pa.list_(pa.int64()) if name == LABELS else functools.reduce(widen, numeric or stored)

    def supplied(source: Source) -> Source:
        """Returns the source with the field in the common type, and makes the field if need be."""
        fields = _fields_of(source)
        if name in fields and _alike(fields[name].type, kind):
            return source
        sequences = [field.name for field in source.fields if _is_sequence(field)]
        return source.supplying(SuppliedField(name, kind, tokens, origin_of(name, sequences)))

    return list(map(supplied, sources))


def _shared_fields(sources: Sequence[Source]) -> set[str]:
    """Returns the names of the fields that all the sources have, in types that can share a batch."""
    first, *others = map(_fields_of, sources)
    return {name for name, field in first.items() if not any(_difference(name, field, one.get(name)) for one in others)}


def _without_unshared(source: Source, shared: set[str], is_dispensable: Callable[[Field], bool]) -> Source:
    """Returns the source without those fields that are dispensable and not `shared`."""
    kept = [field.name for field in source.fields if field.name in shared or not is_dispensable(field)]
    return source.select(*kept) if 0 < len(kept) < len(source.fields) else source


def _was_added(source: Source, field: Field) -> bool:
    """Whether a field was added to the stored dataset after it was written."""
    return any(field.path[0] in part.manifest.added_fields for part in source.view.parts)


def _is_metadata(field: Field) -> bool:
    """Whether a language model learns the same without this field: it holds no media, features, tokens or mask."""
    if not field.shape:
        return not any(pa.types.is_binary(leaf.type) for _, leaf in leaves(pa.nulls(0, field.type)))
    is_list_of_integers = _is_sequence(field) and pa.types.is_integer(field.type.value_type)
    return is_list_of_integers and not (field.name.endswith(TOKEN_FIELDS) or _may_be_mask(field))


def _may_be_mask(field: Field) -> bool:
    """Whether a field may say which tokens are learned."""
    return bool(field.shape) and ("mask" in field.name or is_labels(field.name) or field.dtype == np.bool_)


def _check_fields(
    sources: Sequence[Source], titles: Sequence[str], shared: set[str], loss_fields: dict[str, str]
) -> None:
    """Raises, with advice, unless all the sources have the same fields in types that can share a batch."""
    ours = _fields_of(sources[0])
    for source, title in zip(sources[1:], titles[1:], strict=True):
        theirs = _fields_of(source)
        if extra := sorted(ours.keys() ^ theirs.keys()):
            problem = f"only one has {', '.join(map(repr, extra))}"
        else:
            problem = next(filter(None, (_difference(name, field, theirs[name]) for name, field in ours.items())), "")
        if problem:
            raise _disagreement(titles[0], title, f"{problem}. {_advice(sources, shared, loss_fields)}")


def _advice(sources: Sequence[Source], shared: set[str], loss_fields: dict[str, str]) -> str:
    """Tells the user how to make the fields agree, but never to leave out a field that may be a loss mask."""
    for source in sources:
        for field in source.fields:
            if field.name not in shared and _may_be_mask(field):
                return (
                    f"Give every source {field.name!r} in one type, as ss.add_fields can. A mix supplies it only "
                    'if it is called "loss_mask", or is "labels" that equal the tokens wherever they are not -100.'
                )
    if not loss_fields:
        return "Use select() to keep only fields that agree."
    return f"Use select() to keep only fields that agree, and keep {' and '.join(loss_fields)} where a source has it."


def _difference(name: str, ours: Field, theirs: Field | None) -> str | None:
    """Says why two sources' fields of one name cannot share a batch, or returns None if they can."""
    if theirs is None:
        return f"only one has {name!r}"
    if not _alike(ours.type, theirs.type) or len(ours.shape) != len(theirs.shape):
        return f"{name!r} is {ours.type} in one and {theirs.type} in the other"
    return None


@functools.lru_cache(1024)
def _alike(first: pa.DataType, second: pa.DataType) -> bool:
    """Whether two types can share a batch. Widths may differ, but integers must not turn into floats."""
    try:
        widen(first, second)
    except InputError:
        return False
    ours, theirs = (dict(leaves(pa.nulls(0, kind))) for kind in (first, second))
    pairs = ((ours[path].type, theirs[path].type) for path in ours.keys() & theirs.keys())
    return not any(pa.types.is_integer(a) and pa.types.is_floating(b) for pair in pairs for a, b in (pair, pair[::-1]))


def _check_classes(parts: TitledParts) -> None:
    """Raises if the datasets number different classes in "label"."""
    titles = {part.manifest.classes: title for title, part in parts if part.manifest.classes}
    if len(titles) > 1:
        first, second, *_ = titles.values()
        problem = "'label' numbers other classes in each. Convert one with --classes-from the other."
        raise _disagreement(first, second, problem)


def _check_processors(sources: Sequence[Source], titles: Sequence[str]) -> None:
    """Refuses sources whose images would not get their tokens, or be stored, in the same way."""
    digests = {
        part.manifest.processor: title for title, one in zip(titles, sources, strict=True) for part in one.view.parts
    }
    if len(digests) > 1:
        first, second, *_ = digests.values()
        problem = "their processors are not the same. Convert both with one --processor, even if one has no images."
        raise _disagreement(first, second, problem)


def _check_tokenizers(parts: TitledParts, shared: set[str]) -> None:
    """Refuses tokens whose ids stand for different things. An older record agrees with several, so all pairs count."""
    records = {part.manifest.tokenizer: title for title, part in parts if part.manifest.tokenizer}
    used = [record for record in records if shared.intersection(record.token_fields)]
    if not used:
        return
    fields = sorted(shared & {name for record in used for name in record.token_fields})
    for one, other in itertools.combinations(used, 2):
        if not one.same_tokenizer(other):
            problem = f"{fields[0]!r} comes from the tokenizer {one.name} and from another, {other.name}."
            raise _disagreement(records[one], records[other], f"{problem} Convert both with one --tokenizer.")
    if unknown := [part.store.url for _, part in parts if part.manifest.tokenizer is None]:
        warnings.warn(
            f"This mix has tokens of the tokenizer {used[0].name}, but {unknown[0]} does not record which "
            "tokenizer made its own. Make sure that it was the same, or convert its text with --tokenizer.",
            stacklevel=4,
        )


def _disagreement(first: str, second: str, problem: str) -> SettingsError:
    """Makes the error for two sources of a mix that do not fit together."""
    return SettingsError(f"The sources {first} and {second} of the mix disagree: {problem}")
