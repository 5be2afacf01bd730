"""A cursor keeps the rules of the release that began its run. On a failure, mend the code and never the pins."""

import base64

import pytest

from streamshard._proto import cursor_pb2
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


@pytest.mark.parametrize("name", ["chats and text, anew", "chats in a recipe, anew", "groups, anew"])
def test_the_second_release_refuses_a_cursor_that_it_would_go_on_from_under_its_own_rules(name):
    """It reads only the prefixes ss1 and ssr1, and only the orders 1 and 2."""
    prefix, body = rules.cursor_of(name).split(".")
    if prefix == "ss1":
        assert cursor_pb2.Cursor.FromString(base64.urlsafe_b64decode(body + "===")[:-4]).order_version > 2
    else:
        assert prefix == "ssr2"
