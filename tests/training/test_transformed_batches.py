"""What a sample_transform returns is batched by the rules of any other batch."""

import random

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import assert_resumes_at_every_step, plain, write_tokens


def batches_of(folder, values, batch_size=2, **options):
    """Batches in which sample n has become `values[n]`."""
    url = write_tokens(folder, [2] * len(values))
    options |= {"batch_size": batch_size, "shuffle": False}
    return list(ss.Dataset(url, sample_transform=lambda sample: values[sample["id"]], **options))


def test_an_array_whose_last_axis_varies_keeps_its_shape_in_every_batch(tmp_path):
    first, second = batches_of(tmp_path, [{"mel": np.ones((80, frames), np.float32)} for frames in (3, 5, 4, 4)])
    assert first["mel"].shape == (2, 80, 5)
    assert first["mel_shapes"].tolist() == [[80, 3], [80, 5]]
    assert second["mel_shapes"].tolist() == [[80, 4], [80, 4]]


@pytest.mark.parametrize("names", [("mel", "mel_lengths"), ("mel_lengths", "mel")])
def test_its_own_lengths_are_kept(tmp_path, names):
    made = [{"mel": np.ones((80, frames)), "mel_lengths": frames} for frames in (3, 5)]
    (batch,) = batches_of(tmp_path, [{name: one[name] for name in names} for one in made])
    assert batch["mel_lengths"].tolist() == [3, 5]


def test_lists_that_are_sometimes_empty_have_one_type_and_the_same_keys(tmp_path):
    box = [0.5, 1, 2, 3]
    made = [{"boxes": [box] * count, "words": ["a"] * count} for count in (0, 2, 0, 0, 1, 1)]
    batches = batches_of(tmp_path, made)
    assert [batch["boxes"].shape for batch in batches] == [(2, 2, 4), (2, 0, 4), (2, 1, 4)]
    assert {batch["boxes"].dtype for batch in batches} == {torch.float64}
    assert [batch["boxes_lengths"].tolist() for batch in batches] == [[0, 2], [0, 0], [1, 1]]
    assert [batch["words"] for batch in batches] == [[[], ["a", "a"]], [[], []], [["a"], ["a"]]]
    assert {tuple(batch) for batch in batches} == {("boxes", "boxes_lengths", "boxes_shapes", "words")}


def test_a_later_batch_takes_the_wider_form_of_the_first(tmp_path):
    batches = batches_of(tmp_path, [{"x": x} for x in (0.5, None, 1, 2, None, None)], pad=-1)
    assert [plain(batch["x"]) for batch in batches] == [[0.5, -1], [1, 2], [-1, -1]]
    assert {batch["x"].dtype for batch in batches} == {torch.float64}
    assert [plain(batch["x_valid"]) for batch in batches] == [[True, False], [True, True], [False, False]]


@pytest.mark.parametrize("values", [([], [[0.5, 1]]), (1, 0.5), (1, None), ([1], "a"), (np.ones(2), np.ones((2, 2)))])
def test_a_batch_that_cannot_have_the_form_of_the_first_is_refused(tmp_path, values):
    with pytest.raises(ss.SettingsError, match=r'gave "x" as .* np.array\(boxes'):
        batches_of(tmp_path, [{"x": value} for value in values], batch_size=1)


def test_the_fields_may_not_change_between_batches(tmp_path):
    with pytest.raises(ss.SettingsError, match=r"\['x'\] and then \['y'\]"):
        batches_of(tmp_path, [{"x": 1}, {"y": 1}], batch_size=1)


def test_a_pad_for_a_field_that_the_transform_does_not_make_is_refused(tmp_path):
    with pytest.raises(ss.SettingsError, match="pad names 'lables'"):
        batches_of(tmp_path, [{"labels": [1]}], pad={"lables": -100})


def test_packing_refuses_to_replace_a_key_of_the_transform(tmp_path):
    with pytest.raises(ss.SettingsError, match='need the key "position_ids"'):
        batches_of(tmp_path, [{"tokens": [1, 2], "position_ids": [5, 6]}], pack=2)


def test_a_generator_that_is_seeded_from_random_repeats_after_a_resume(tmp_path):
    def noise(sample):
        return {"noise": np.random.default_rng(random.getrandbits(64)).random()}

    url = write_tokens(tmp_path, [1] * 6)
    batches = assert_resumes_at_every_step(lambda: ss.Loader(ss.Dataset(url, batch_size=2, sample_transform=noise)))
    assert len({value for batch in batches for value in batch["noise"]}) == 12


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu), "a stand-in"])
def test_cuda_is_seeded_for_a_transform_and_then_put_back(tmp_path, monkeypatch, device):
    if device == "cuda":
        torch.cuda.init()
        generator = torch.cuda.default_generators[0]
    else:
        generator = torch.Generator()
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "default_generators", [generator])

    def draw(batch):
        return torch.rand(1, generator=generator, device=generator.device)

    url, before = write_tokens(tmp_path, [1] * 6), generator.get_state()
    batches = assert_resumes_at_every_step(lambda: ss.Loader(ss.Dataset(url, batch_size=2, transform=draw)))
    assert len({value for (value,) in batches}) == 6
    assert generator.get_state().equal(before)


@pytest.mark.parametrize("first_use", [0, 1, None])
def test_cuda_is_seeded_when_a_transform_starts_it_and_keeps_the_programs_seed(tmp_path, monkeypatch, first_use):
    generator, started = torch.Generator(), []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(started))
    monkeypatch.setattr(torch.cuda, "default_generators", [generator])
    monkeypatch.setattr(torch.cuda, "_lazy_seed_tracker", type(torch.cuda._lazy_seed_tracker)())
    torch.cuda._lazy_seed_tracker.queue_seed_all(lambda: generator.manual_seed(5), [])

    def draw_on_cuda():
        if not started:
            started.extend(call() for call, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls()))
        return torch.rand(1, generator=generator).item()

    def draw(batch):
        return draw_on_cuda() if batch["id"].item() == first_use else 0

    dataset = ss.Dataset(write_tokens(tmp_path, [1] * 2), batch_size=1, shuffle=False, transform=draw)
    first = list(ss.Loader(dataset))
    assert draw_on_cuda() == torch.rand(1, generator=torch.Generator().manual_seed(5)).item()
    assert list(ss.Loader(dataset)) == first


@pytest.mark.parametrize("kind", [bool, int, float, np.bool_, np.int8, np.uint16, np.int64, np.float16, np.float32])
@pytest.mark.parametrize("values", [[1, 0, 100, 7], [1, None, 100, 7], [None, 3, None, None]])
def test_single_numbers_are_batched_like_arrays_without_axes(tmp_path, kind, values):
    def batches(name, convert):
        made = [dict.fromkeys(["x", "labels"], None if value is None else convert(value)) for value in values]
        return [
            {key: (value.dtype, value.tolist()) for key, value in batch.items()}
            for batch in batches_of(tmp_path / name, made, pad={"x": -1})
        ]

    assert batches("numbers", kind) == batches("arrays", lambda value: np.array(kind(value)))
