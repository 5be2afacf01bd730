import pytest

import streamshard as ss

ERRORS = [getattr(ss, name) for name in ss.__all__ if name.endswith("Error")]


@pytest.mark.parametrize("kind", ERRORS)
def test_every_error_is_a_streamshard_error_that_one_string_can_rebuild(kind):
    error = kind("reason")
    assert isinstance(error, ss.StreamshardError)
    assert str(error) == "reason"


@pytest.mark.parametrize(
    ("kind", "caught_as"),
    [
        (ss.SettingsError, ValueError),
        (ss.InputError, ValueError),
        (ss.NotFoundError, FileNotFoundError),
        (ss.NotFoundError, ss.StorageError),
        (ss.ExistsError, FileExistsError),
        (ss.ExistsError, ss.StorageError),
    ],
)
def test_an_error_is_caught_as_its_usual_kind(kind, caught_as):
    assert issubclass(kind, caught_as)


def test_an_error_without_a_place_still_has_the_attributes_for_one():
    bad_input = ss.InputError("reason")
    damage = ss.CorruptDataError("reason")
    assert [bad_input.file, bad_input.line, bad_input.field, damage.shard, damage.offset] == [None] * 5
