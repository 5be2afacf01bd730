"""The stored datasets of the third release. On a failure, mend the code and never the files."""

import pytest

from tests.golden import stored
from tests.golden.pins import pinned

PINS = pinned("stored")


@pytest.mark.parametrize("name", stored.URLS)
def test_a_stored_dataset_reads_back_and_its_cursor_goes_on(name):
    url, pin = stored.URLS[name], PINS[name]
    assert stored.facts(url) == pin["facts"]
    assert stored.rest(url, pin["cursor"]) == pin["rest"]
