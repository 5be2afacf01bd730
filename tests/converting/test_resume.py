"""Nothing shows whether a user's function has changed, so `resume` decides what becomes of its earlier work."""

import os

import pytest

import streamshard as ss
from tests.converting.test_parallel import rows, save
from tests.datasets import write_samples
from tests.writing.killing import AFTER_PUBLISHING, killed


def scored(sample):
    if sample["id"] == int(os.environ["FAILS_AT"]):
        raise ValueError("no score")
    return {"score": os.environ["SCORE"]}


@pytest.fixture(params=["convert", "add_fields"])
def attempt(request, tmp_path, monkeypatch):
    """Scores 300 samples in three pieces of work, and gives how many were reused and the stored scores."""
    out = tmp_path / "out"
    files = [save(tmp_path / f"{n}.jsonl", rows(100, 100 * n)) for n in range(3)]
    if request.param == "add_fields":
        for n in range(3):
            write_samples(out, rows(100, 100 * n), mode="append")

    def attempt(score, fails_at=-1, **options):
        monkeypatch.setenv("SCORE", score)
        monkeypatch.setenv("FAILS_AT", str(fails_at))
        if request.param == "convert":
            done = ss.convert(files, out, scored, workers=0, **options)
        else:
            done = ss.add_fields(out, scored, workers=0, **options)
        return done.reused, [sample["score"] for sample in ss.open(out)]

    return attempt


def failing(attempt, *arguments, **options):
    with pytest.raises(ss.InputError, match="no score"):
        attempt(*arguments, **options)


def test_finished_work_is_refused_until_resume_decides(attempt):
    failing(attempt, "old", 250)
    with pytest.raises(ss.SettingsError, match=r"finished 200 samples.*resume=True.*resume=False"):
        attempt("new")
    assert attempt("new", resume=True) == (200, ["old"] * 200 + ["new"] * 100)


def test_resume_false_does_it_again(attempt):
    failing(attempt, "old", 250)
    assert attempt("new", resume=False) == (0, ["new"] * 300)


def test_work_that_was_turned_down_never_comes_back(attempt):
    failing(attempt, "old", 250)
    failing(attempt, "new", 150, resume=False)
    assert attempt("new", resume=True) == (100, ["new"] * 300)


def test_an_attempt_that_finished_nothing_needs_no_decision(attempt):
    failing(attempt, "old", 50)
    assert attempt("new") == (0, ["new"] * 300)


def test_the_types_of_an_earlier_transform_are_not_kept(tmp_path):
    raw = save(tmp_path / "a.jsonl", rows(100))
    with pytest.raises(ss.InputError, match="ZeroDivisionError"):
        ss.convert(raw, tmp_path / "out", lambda one: {"old": 1 / (one["id"] != 50)}, workers=0)
    ss.convert(raw, tmp_path / "out", lambda one: {"new": "text"}, workers=0)
    assert ss.open(tmp_path / "out").schema.names == ["new"]


def test_an_attempt_that_published_is_not_taken_for_this_one(tmp_path):
    raw, out = save(tmp_path / "a.jsonl", rows(1)), tmp_path / "out"
    assert killed(lambda: ss.convert(raw, out, lambda _: {"score": "old"}, overwrite=True), out, AFTER_PUBLISHING)
    with pytest.raises(ss.SettingsError, match="already published"):
        ss.convert(raw, out, lambda _: {"score": "new"}, overwrite=True)
    ss.convert(raw, out, lambda _: {"score": "new"}, overwrite=True, resume=False)
    assert list(ss.open(out)) == [{"score": "new"}]


def test_resume_is_refused_where_it_can_have_no_effect(tmp_path):
    with pytest.raises(ss.SettingsError, match="needs paths"):
        ss.convert(rows(1), tmp_path, dict, resume=True)
    with pytest.raises(ss.SettingsError, match="only to a function"):
        ss.add_fields(write_samples(tmp_path, rows(1)), {"x": [1]}, resume=True)
