"""The cursor of a run that was changed goes on as it did. On a failure, mend the code and never the pins."""

import pytest

from tests.full import slow
from tests.golden import changes
from tests.golden.pins import pinned

PINS = pinned("changes")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # These small buffers draw advice.


@pytest.mark.parametrize(
    "name", [*changes.VIEWS, *changes.NOTED, *(pytest.param(name, marks=slow) for name in changes.RECIPES)]
)
def test_the_cursor_of_a_changed_run_goes_on(name):
    for pin in PINS[name]:
        assert changes.rest(name, pin["cursor"]) == pin["rest"]
