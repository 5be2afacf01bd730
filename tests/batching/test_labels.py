import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import write_samples

pytestmark = pytest.mark.parametrize("sample_transform", [None, dict])


def labelled(url, dtype=np.int64, lengths=(3, 1), name="labels"):
    return write_samples(url, [{"tokens": np.arange(n) + 1, name: (np.arange(n) + 1).astype(dtype)} for n in lengths])


def first_batch(url, sample_transform, **options):
    options = {"batch_size": 2, "shuffle": False} | options
    return next(iter(ss.Dataset(url, sample_transform=sample_transform, **options)))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("name", ["labels", "chosen_labels"])
def test_labels_are_padded_so_that_no_loss_counts_the_padding(tmp_path, sample_transform, dtype, name):
    url = labelled(tmp_path, dtype, name=name)
    padded = first_batch(url, sample_transform, pad=7)
    assert padded[name].tolist() == [[1, 2, 3], [1, -100, -100]]
    assert padded["tokens"].tolist() == [[1, 2, 3], [1, 7, 7]]
    packed = first_batch(url, sample_transform, batch_size=1, pack=6)
    assert packed[name].tolist() == packed["tokens"].masked_fill(packed["segment_ids"] == 0, -100).tolist()


@pytest.mark.parametrize("options", [{}, {"batch_size": 1, "pack": 6}])
def test_a_pad_that_names_the_labels_wins(tmp_path, sample_transform, options):
    batch = first_batch(labelled(tmp_path), sample_transform, pad={"labels": -1}, **options)
    assert batch["labels"].flatten().tolist()[-2:] == [-1, -1]


@pytest.mark.parametrize("options", [{}, {"batch_size": 1, "pack": 6}])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint64])
def test_labels_that_a_transform_makes_are_padded_alike(tmp_path, sample_transform, options, dtype):
    def add_labels(sample):
        return sample | {"labels": sample["tokens"].astype(dtype)}

    batch = first_batch(labelled(tmp_path, name="other"), [add_labels, sample_transform or dict], **options)
    assert batch["labels"].flatten().tolist()[-2:] == [-100, -100]


@pytest.mark.parametrize("options", [{}, {"pack": 3}])
@pytest.mark.parametrize("lengths", [(3, 3, 3), (3, 3, 2)])
def test_filler_has_no_labels(tmp_path, sample_transform, options, lengths):
    url = labelled(tmp_path, np.uint8, lengths)
    settings = {"batch_size": 1, "world_size": 2, "sample_transform": sample_transform, **options}
    batches = [batch for rank in (0, 1) for batch in ss.Dataset(url, rank=rank, **settings)]
    assert sum(int(batch["_filler"].sum()) for batch in batches) == 1
    assert sum(int((batch["labels"] != -100).sum()) for batch in batches) == sum(lengths)
    assert {batch["labels"].dtype for batch in batches} == {torch.int64}


@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_labels_that_are_no_integers_have_the_usual_padding(tmp_path, sample_transform, dtype):
    labels = first_batch(labelled(tmp_path, dtype), sample_transform)["labels"].numpy()
    assert labels[1].tolist() == [1, 0, 0] and labels.dtype == dtype


@pytest.mark.parametrize("options", [{}, {"batch_size": 1, "pack": 6}])
def test_boolean_labels_that_a_pad_widens_still_get_that_pad(tmp_path, sample_transform, options):
    batch = first_batch(labelled(tmp_path, bool), sample_transform, pad=-1, **options)
    assert batch["labels"].flatten().tolist() == [1, 1, 1, 1, -1, -1]


@pytest.mark.parametrize("value", [np.uint8(2), np.array([0, 1], np.uint8)])
def test_classes_keep_their_values_and_types_also_in_filler(tmp_path, sample_transform, value):
    url = write_samples(tmp_path, [{"tokens": [1, 2, 3], "labels": value}])
    batch = first_batch(url, sample_transform, batch_size=1, rank=1, world_size=2)
    assert batch["_filler"].all()
    assert batch["labels"].tolist() == [value.tolist()] and batch["labels"].dtype == torch.uint8


def test_a_missing_class_is_ignored(tmp_path, sample_transform):
    url = write_samples(tmp_path, [dict.fromkeys(("a", "b", "c", "labels"), value) for value in (2, None)])
    batch = first_batch(url, sample_transform)
    assert batch["labels"].tolist() == [2, -100] and batch["a"].tolist() == [2, 0]


def test_filler_has_no_labels_where_a_transform_makes_a_target_of_another_length(tmp_path, sample_transform):
    transforms = [lambda one: {"input_ids": one["tokens"], "labels": [8, 9]}, sample_transform or dict]
    batch = first_batch(labelled(tmp_path, lengths=[3], name="other"), transforms, batch_size=1, rank=1, world_size=2)
    assert batch["labels"].tolist() == [[-100, -100]]


@pytest.mark.parametrize("name", ["loss_mask", "attention_mask"])
def test_the_tokens_pad_does_not_switch_a_mask_on(tmp_path, sample_transform, name):
    batch = first_batch(labelled(tmp_path, bool, name=name), sample_transform, pad=50_256)
    assert batch[name].tolist() == [[True, True, True], [True, False, False]]
