"""The cursor of a narrowed run goes on as it did. On a failure, mend the code and never the pins."""

import pytest

from tests.golden import narrowings
from tests.golden.pins import pinned

PINS = pinned("narrowings")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # The text records no tokenizer.


@pytest.mark.parametrize("name", narrowings.RUNS)
def test_the_cursor_of_a_narrowed_run_goes_on(name):
    assert narrowings.rest(name, PINS[name]["cursor"]) == PINS[name]["rest"]
