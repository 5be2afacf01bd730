"""A cursor keeps the rules of the release that began its run. On a failure, mend the code and never the pins."""

import pytest

from tests.golden import rules
from tests.golden.pins import pinned

PINS = pinned("rules")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # The text records no tokenizer.


@pytest.mark.parametrize("name", rules.RUNS | rules.NEW_RUNS)
def test_a_cursor_goes_on_under_its_own_rules_with_no_argument_for_them(name):
    assert rules.rest(name, PINS[name]["cursor"]) == PINS[name]["rest"]


@pytest.mark.parametrize("name", rules.NEW_RUNS)
def test_a_new_run_follows_the_newest_rules(name):
    assert rules.rest(name, rules.cursor_of(name)) == PINS[name]["rest"] != PINS[name.removesuffix(", anew")]["rest"]
