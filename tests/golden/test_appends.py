"""A cursor from after an append gives the same batches for good. On a failure, mend the code and never the pins."""

import pytest

from tests.golden import appends
from tests.golden.pins import pinned
from tests.specified import cursor_message

PINS = pinned("appends")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # These small buffers draw advice.


@pytest.mark.parametrize("name", appends.ALL_RUNS)
def test_a_cursor_resumes_alike_after_appends_whichever_version_wrote_it(name):
    for cursor in {PINS[name]["cursor"], appends.cursor_of(name)}:
        assert not cursor.startswith("ssr1.")  # The second release would take it, and skip the appended samples.
        assert appends.rest(name, cursor) == PINS[name]["rest"]


@pytest.mark.parametrize("name", appends.ENDED_RUNS)
def test_the_pins_have_leftovers_of_pools(name):
    assert cursor_message(PINS[name]["cursor"]).sources[0].marks


@pytest.mark.parametrize("name", appends.ENDED_RUNS)
def test_a_stored_round_gives_the_batches_that_its_marks_would(name):
    stored = PINS[f"{name}, stored"]
    assert cursor_message(stored["cursor"]).ended
    assert stored["rest"] == PINS[name]["rest"]
