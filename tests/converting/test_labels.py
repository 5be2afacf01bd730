import pytest

import streamshard as ss
from tests.cli.running import fingerprint_of
from tests.specified import manifest_of

CLASSES = ["ant", "bee"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The bees come after the samples by which a transform is first judged."""
    root = tmp_path_factory.mktemp("classes")
    for name, count in zip(CLASSES, (40, 2), strict=True):
        (root / name).mkdir()
        for number in range(count):
            (root / name / f"{number}.jpg").write_bytes(b"x" * (number + 1))
    return root


def converted(inputs, out, transform=None, **options):
    ss.convert(inputs, out, transform, **{"workers": 0, **options})
    return ss.open(out)


def merging_in_place(sample):
    sample["label"] = 0
    return sample


def test_a_transform_that_changes_nothing_gives_the_same_dataset(folder, tmp_path):
    plain, same = converted(folder, tmp_path / "a"), converted(folder, tmp_path / "b", [dict, dict])
    assert (same.classes, len(same.where("label", "==", 1))) == (CLASSES, 2)
    assert fingerprint_of(tmp_path / "b") == fingerprint_of(tmp_path / "a")
    assert same.schema == plain.schema


@pytest.mark.parametrize("workers", [0, 2])
def test_changed_labels_are_indexed_and_lose_their_names(folder, tmp_path, workers):
    source = converted(folder, tmp_path, merging_in_place, workers=workers)
    assert (source.classes, len(source.where("label", "==", 0))) == ([], 42)


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (lambda sample: {"data": sample["data"]}, {}),
        (lambda sample: {**sample, "label": [sample["label"]]}, {}),
        (lambda sample: {**sample, "label": None if sample["label"] else 0}, {}),
        (lambda sample: {"data": sample["data"]} if sample["label"] else sample, {"on_error": "skip"}),
        (dict, {"keep": "data"}),
        (dict, {"drop": "label"}),
    ],
)
def test_labels_that_do_not_fit_the_index_cost_no_sample(folder, tmp_path, transform, options):
    source = converted(folder, tmp_path, transform, **options)
    assert (len(source), source.classes, manifest_of(tmp_path).indexing.fields) == (42, [], [])
    assert not (tmp_path / "unfinished").exists()


def test_a_restart_remembers_that_labels_were_changed(folder, tmp_path):
    with pytest.raises(ZeroDivisionError):
        ss.convert(folder, tmp_path, merging_in_place, workers=0, progress=fails_at_call(2))
    assert ss.convert(folder, tmp_path, merging_in_place, resume=True, workers=0).reused
    assert ss.open(tmp_path).classes == []


def fails_at_call(number):
    left = iter(range(number - 1, -1, -1))
    return lambda state: 1 / next(left)


def test_an_append_follows_the_index_of_the_dataset(folder, tmp_path):
    converted(folder, tmp_path / "a", dict, index="path")
    assert len(converted(folder, tmp_path / "a", dict, index="path", append=True).where("label", "==", 1)) == 4
    converted(converted(folder, tmp_path / "plain"), tmp_path / "b", index="path")
    source = converted(folder, tmp_path / "b", dict, index="path", append=True)
    assert (len(source), manifest_of(tmp_path / "b").indexing.fields) == (84, ["path"])


def test_an_append_to_labels_without_names_asks_how_they_are_numbered(folder, tmp_path):
    named, unnamed = converted(folder, tmp_path / "named"), tmp_path / "unnamed"
    converted(list(named), unnamed)
    for inputs in (folder, named):
        with pytest.raises(ss.SettingsError, match=r"have no class names.*--classes-from"):
            converted(inputs, unnamed, append=True)
    assert converted(named, unnamed, append=True, classes_from=tmp_path / "named").classes == CLASSES
    converted(list(named), tmp_path / "other")
    assert len(converted(folder, tmp_path / "other", dict, append=True, classes_from=tmp_path / "named")) == 84


def test_classes_from_names_numbered_labels_and_nothing_else(folder, tmp_path):
    names = {"classes_from": tmp_path / "named"}
    converted(folder, tmp_path / "named")
    assert converted(folder, tmp_path / "a", merging_in_place, **names).classes == CLASSES
    for sample, cause in (({"x": 1}, "which no sample has"), ({"label": "bee"}, "holds text")):
        with pytest.raises(ss.SettingsError, match=cause):
            converted([sample], tmp_path / "b", **names)
