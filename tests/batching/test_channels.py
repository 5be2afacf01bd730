import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import write_samples

MIXED = [
    [(3, 8, 8), (1, 8, 8)],
    [(8, 6, 3), (7, 9, 1)],
    [(8, 8, 4), (8, 8, 3)],
    [(5, 3, 8, 8), (6, 1, 8, 8)],
]


def stored(url, shapes):
    samples = [{"image": np.ones(shape, np.uint8), "kind": n} for n, shape in enumerate(shapes)]
    return write_samples(url, samples, index=["kind"])


def made(url, shapes, **options):
    source = write_samples(url, [{"n": n} for n in range(len(shapes))])
    return ss.Dataset(source, sample_transform=lambda one: {"image": torch.ones(shapes[one["n"]])}, **options)


@pytest.mark.parametrize("shapes", [*MIXED, [(8, 8, 3), (8, 8)], [(8, 8), (3, 8, 8)]])
def test_a_transform_that_returns_other_channels_is_refused(tmp_path, shapes):
    with pytest.raises(ss.SettingsError, match=r'"image" differ in their channels.*pad=\{"image": 0\}'):
        list(made(tmp_path, shapes, batch_size=2))


@pytest.mark.parametrize("shapes", MIXED)
def test_stored_images_with_other_channels_are_refused_only_where_they_meet(tmp_path, shapes):
    url = stored(tmp_path, shapes)
    with pytest.raises(ss.SettingsError, match="differ in their channels"):
        list(ss.Dataset(url, batch_size=2, pad=1))
    assert sorted(batch["image"].shape[1:] for batch in ss.Dataset(url, batch_size=2, group_by="kind")) == sorted(
        shapes
    )


def test_a_pad_that_names_the_field_allows_it(tmp_path):
    options = {"batch_size": 2, "pad": {"image": 0}}
    for dataset in (made(tmp_path / "a", MIXED[0], **options), ss.Dataset(stored(tmp_path / "b", MIXED[0]), **options)):
        assert [batch["image"].sum() for batch in dataset] == [4 * 64]


@pytest.mark.parametrize(
    "shapes", [[(3, 8, 9), (3, 9, 8)], [(1, 17, 2), (3, 17, 2)], [(1, 8, 8), (9, 8, 8)], [(1, 3, 8, 8), (3, 3, 8, 8)]]
)
def test_other_arrays_are_padded(tmp_path, shapes):
    for dataset in (
        made(tmp_path / "a", shapes, batch_size=2),
        ss.Dataset(stored(tmp_path / "b", shapes), batch_size=2),
    ):
        assert [list(batch["image"].shape[1:]) for batch in dataset] == [np.max(shapes, 0).tolist()]
