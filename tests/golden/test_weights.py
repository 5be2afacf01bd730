"""A cursor with weights from the loop keeps its batches for good. On a failure, mend the code and never the pins."""

import pytest

from tests.full import slow
from tests.golden import weights
from tests.golden.pins import pinned

PINS = pinned("weights")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # These small buffers draw advice.


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "packed")) for name in weights.RUNS])
def test_a_cursor_resumes_alike_after_each_call_whichever_version_wrote_it(name):
    for pin, today in zip(PINS[name], weights.cursors(name), strict=True):
        assert not today.startswith("ssr1.")  # The second release would read that, and pass over the weights.
        for cursor in {pin["cursor"], today}:
            assert weights.resumed(name, cursor) == pin["rest"]
