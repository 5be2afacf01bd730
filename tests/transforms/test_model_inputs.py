"""Stored and shifted labels, and the transforms for pairs."""

import itertools
import pickle

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import plain, write_samples

X = -100
LABELLED = [{"a_tokens": [1, 2, 3], "labels": [11, X, 13]}, {"a_tokens": [4, 5], "labels": [14, 15]}]
PAIRS = [
    {"a_tokens": [1, 2, 3], "a_loss_mask": [0, 1, 1], "b_tokens": [1, 4], "b_loss_mask": [0, 1], "a": "text"},
    {"a_tokens": [5, 6], "a_loss_mask": [0, 1], "b_tokens": [5, 6, 0, 8], "b_loss_mask": [0, 0, 1, 1], "a": "text"},
]


def batch_of(folder, samples, transform, **options):
    options = {"batch_size": 2, "shuffle": False, "transform": pickle.loads(pickle.dumps(transform))} | options
    (batch,) = ss.Dataset(write_samples(folder, samples), **options)
    return plain(batch)


@pytest.mark.parametrize(
    ("batching", "varlen", "labels", "shifted"),
    [
        ({}, False, [[11, X, 13], [14, 15, X]], [[X, 13, X], [15, X, X]]),
        ({}, True, [[X, X, 13, X, 15]], [[X, 13, X, 15, X]]),
        ({"pack": 6, "batch_size": 1}, False, [[X, X, 13, X, 15, X]], [[X, 13, X, 15, X, X]]),
        ({"pack": 6, "batch_size": 1}, True, [[X, X, 13, X, 15]], [[X, 13, X, 15, X]]),
    ],
)
def test_stored_labels_are_used_and_never_shifted_across_a_samples_end(tmp_path, batching, varlen, labels, shifted):
    transform = ss.transforms.causal_lm("a", None, varlen, labels="labels", shift=True)
    batch = batch_of(tmp_path, LABELLED, transform, **batching)
    assert (batch["labels"], batch["shift_labels"]) == (labels, shifted)


@pytest.mark.parametrize("mask", [None, "a"])
def test_a_stem_names_tokens_and_their_mask(tmp_path, mask):
    assert batch_of(tmp_path, PAIRS, ss.transforms.causal_lm("a", mask))["labels"] == [[X, 2, 3], [X, 6, X]]


@pytest.mark.parametrize("field", ["tokens", "input_ids"])
@pytest.mark.parametrize("batching", [{}, {"pack": 3}], ids=["padded", "packed"])
@pytest.mark.parametrize(
    "stored",
    [{"labels": [X, X, 3]}, *({name: [0, 0, 1]} for name in ("loss_mask", "completion_mask", "assistant_masks"))],
    ids=lambda stored: next(iter(stored)),
)
def test_what_was_stored_as_not_to_learn_is_not_learned(tmp_path, field, batching, stored):
    url = write_samples(tmp_path, [{field: [1, 2, 3], **stored}], length=field)
    for options, labels in [({}, [X, 3]), ({"mask": False}, [2, 3])]:
        (batch,) = ss.Dataset(url, batch_size=1, transform=ss.transforms.causal_lm(field, **options), **batching)
        assert batch["labels"][0, 1:].tolist() == labels


def test_other_labels_for_each_token_are_refused_until_an_argument_decides(tmp_path):
    with pytest.raises(ss.SettingsError, match=r'labels="labels".*labels=False'):
        batch_of(tmp_path / "1", LABELLED, ss.transforms.causal_lm("a"))
    assert batch_of(tmp_path / "2", LABELLED, ss.transforms.causal_lm("a", labels=False))["labels"][0] == [1, 2, 3]


def test_a_samples_classes_are_no_labels_but_too_few_labels_are_refused(tmp_path):
    samples = [{"tokens": [1, 2, 3], "labels": [7]}, {"tokens": [4, 5, 6], "labels": [7, 8]}]
    assert batch_of(tmp_path / "1", samples, ss.transforms.causal_lm())["labels"] == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(ss.SettingsError, match="must be as long"):
        batch_of(tmp_path / "2", [samples[0], samples[1] | {"labels": [X, 5]}], ss.transforms.causal_lm())


def test_padding_that_was_stored_is_neither_seen_nor_learned(tmp_path):
    samples = [{"tokens": [9, 1, 2], "attention_mask": [0, 1, 1]}, {"tokens": [3, 4, 9], "attention_mask": [1, 1, 0]}]
    batch = batch_of(tmp_path / "1", samples, ss.transforms.causal_lm())
    assert (batch["attention_mask"], batch["labels"]) == ([[0, 1, 1], [1, 1, 0]], [[X, X, 2], [3, 4, X]])
    batch = batch_of(tmp_path / "2", samples, ss.transforms.causal_lm(varlen=True))
    assert (batch["input_ids"], batch["position_ids"]) == ([[1, 2, 3, 4]], [[0, 1, 0, 1]])
    with pytest.raises(ss.SettingsError, match="padding before their tokens"):
        batch_of(tmp_path / "3", samples, ss.transforms.causal_lm(), pack=6)


PICTURED = [pair | {"image": b"\x89PNG\r\n\x1a\n" + bytes(20), "score": 1.0, "hash": b"12"} for pair in PAIRS]
MODEL_INPUTS = [ss.transforms.causal_lm("a"), ss.transforms.seq2seq("a", "b"), ss.transforms.preference("a", "b")]


def decoded(sample):
    return sample | {"pixel_values": np.ones((3, 2, 2), np.float32), "weight": 2.0}


@pytest.mark.parametrize("transform", MODEL_INPUTS)
@pytest.mark.parametrize("wrapped", [False, True])
def test_what_a_transform_made_and_ids_reach_the_model_and_other_fields_do_not(tmp_path, transform, wrapped):
    url = write_samples(tmp_path, PICTURED)
    chain = [
        lambda batch: batch | {"step": torch.zeros(())},
        (lambda batch: transform(batch)) if wrapped else transform,
    ]
    (batch,) = ss.Dataset(url, batch_size=2, sample_transform=decoded, transform=chain, with_ids=True)
    (alone,) = ss.Dataset(ss.open(url).select(*PAIRS[0], "score", "hash"), batch_size=2, transform=transform)
    assert batch.keys() - alone.keys() == {"pixel_values", "weight", "step", "_id"}
    assert not {"score", "hash", "a"} & alone.keys()


@pytest.mark.parametrize("transform", MODEL_INPUTS)
@pytest.mark.parametrize("image", [PICTURED[0]["image"], [{"bytes": PICTURED[0]["image"]}], np.ones((3, 2, 2))])
def test_media_that_the_model_would_not_get_is_refused(tmp_path, transform, image):
    with pytest.raises(ss.SettingsError, match=r'drop "picture".*select'):
        batch_of(tmp_path, [pair | {"picture": image} for pair in PAIRS], transform)


@pytest.mark.parametrize(
    ("chosen", "rejected", "answers"),
    [
        ("qAAqGG", "qAAqBB", ("GG", "BB")),
        ("qAAqCG", "qAAqCBB", ("CG", "CBB")),
        ("qAAqC", "qAAqCB", ("C", "CB")),
        ("qGqAA", "qBqAA", ("GAA", "BAA")),
        ("qAAqGG", "qAAq", ("", "")),
        ("qAAq", "qAAq", ("", "")),
    ],
)
def test_only_the_answers_that_differ_are_compared(tmp_path, chosen, rejected, answers):
    """A capital stands for a token of the assistant's."""
    sample = {}
    for side, text in {"chosen": chosen, "rejected": rejected}.items():
        sample |= {f"{side}_tokens": list(text.encode()), f"{side}_loss_mask": list(map(str.isupper, text))}
    batch = batch_of(tmp_path, [sample], ss.transforms.preference())
    rows = zip(batch["input_ids"], batch["completion_mask"], strict=True)
    assert tuple(bytes(itertools.compress(ids, mask)).decode() for ids, mask in rows) == answers


@pytest.mark.parametrize("names", [("a", "b"), ("a_tokens", "b_tokens")])
def test_pairs_become_a_models_arguments(tmp_path, names):
    assert batch_of(tmp_path / "1", PAIRS, ss.transforms.seq2seq(*names), pad=X) == {
        "input_ids": [[1, 2, 3], [5, 6, 0]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[1, 4, X, X], [5, 6, 0, 8]],
    }
    assert batch_of(tmp_path / "2", PAIRS, ss.transforms.preference(*names), pad=X) == {
        "input_ids": [[1, 2, 3, 0], [5, 6, 0, 0], [1, 4, 0, 0], [5, 6, 0, 8]],
        "attention_mask": [[1, 1, 1, 0], [1, 1, 0, 0], [1, 1, 0, 0], [1, 1, 1, 1]],
        "completion_mask": [[0, 1, 1, 0], [0, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1]],
    }


def test_answers_without_masks_begin_where_they_differ(tmp_path):
    samples = [{"chosen_tokens": pair["a_tokens"], "rejected_tokens": pair["b_tokens"]} for pair in PAIRS]
    batch = batch_of(tmp_path, samples, ss.transforms.preference())
    assert batch["completion_mask"] == [[0, 1, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("transform", "key", "nothing"),
    [
        (ss.transforms.causal_lm("a", labels="a", shift=True), "shift_labels", [[X] * 3]),
        (ss.transforms.seq2seq("a", "b"), "labels", [[X] * 2]),
        (ss.transforms.preference("a", "b"), "completion_mask", [[0] * 3] * 2),
    ],
)
def test_filler_never_counts(tmp_path, transform, key, nothing):
    assert batch_of(tmp_path, PAIRS[:1], transform, rank=1, world_size=2)[key] == nothing


def test_half_a_pair_never_counts(tmp_path):
    samples = [PAIRS[0], PAIRS[1] | {"a_tokens": None, "a_loss_mask": None}]
    assert batch_of(tmp_path / "1", samples, ss.transforms.seq2seq("a", "b"))["labels"][1] == [X] * 4
    assert batch_of(tmp_path / "2", samples, ss.transforms.preference("a", "b"))["completion_mask"][3] == [0] * 4


@pytest.mark.parametrize(
    ("samples", "transform", "options", "message"),
    [
        (PAIRS, ss.transforms.preference(), {}, '"chosen" or "chosen_tokens". The batch has: a_tokens'),
        (PAIRS, ss.transforms.preference, {}, "call it first"),
        (LABELLED, ss.transforms.seq2seq("a", "labels"), {"pack": 8}, "in place of pack="),
        (PAIRS, ss.transforms.causal_lm("a", labels="b"), {}, 'labels "b_tokens" must be as long as "a_tokens"'),
        ([PAIRS[0] | {"c_tokens": [1]}], ss.transforms.preference("a", "c"), {}, '"c_loss_mask"'),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(tmp_path, samples, transform, options, message):
    with pytest.raises(ss.SettingsError, match=message):
        batch_of(tmp_path, samples, transform, **options)


def test_preference_refuses_answers_that_lack_their_stored_prompt(tmp_path):
    def batches(name, start):
        pair = {"prompt_tokens": [1, 2, 3], "chosen_tokens": [*start, 4], "rejected_tokens": [*start, 5]}
        url = write_samples(tmp_path / name, [pair])
        return list(ss.Dataset(url, batch_size=1, transform=ss.transforms.preference()))

    assert batches("joined", [1, 2, 3])[0]["completion_mask"].tolist() == [[0, 0, 0, 1]] * 2
    with pytest.raises(ss.SettingsError, match="without their prompt"):
        batches("apart", [])
