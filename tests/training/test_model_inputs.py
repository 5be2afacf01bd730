"""Stored and shifted labels, and the transforms for pairs."""

import pickle

import pytest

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


@pytest.mark.filterwarnings("error:causal_lm")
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


def test_a_stem_names_a_mask_and_an_unused_one_is_pointed_out(tmp_path):
    assert batch_of(tmp_path / "1", PAIRS, ss.transforms.causal_lm("a", "a"))["labels"] == [[X, 2, 3], [X, 6, X]]
    with pytest.warns(UserWarning, match='mask="b_loss_mask"'):
        batch_of(tmp_path / "2", PAIRS, ss.transforms.causal_lm("b"))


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
