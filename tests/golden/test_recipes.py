"""A released recipe and its cursors give the same batches for good. On a failure, mend the code and never the pins."""

import pytest

from tests.full import slow
from tests.golden import recipes
from tests.golden.pins import pinned

PINS = pinned("recipes")
QUICK = ["packed", "fixed", "budget by samples", "YAML", "a source dropped and listed again"]
# Their cursors lie inside a round of pools, where the release only estimated `consumed()`.
ESTIMATED = ["bucketed, edited", "budget, edited"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # These small buffers draw advice.


def marked(names):
    return [pytest.param(name, marks=[slow] * (name not in QUICK)) for name in names]


@pytest.mark.parametrize("name", marked(recipes.RUNS))
def test_a_recipe_keeps_its_batches_ids_and_counts(name):
    assert recipes.whole_run(name) == PINS[name]


@pytest.mark.parametrize("name", marked(recipes.EDITS))
def test_a_cursor_resumes_alike_after_each_edit_whichever_version_wrote_it(name):
    for leg, (pin, today) in enumerate(zip(PINS[name], recipes.cursors(name), strict=True)):
        for cursor in {pin["cursor"], today}:
            found, expected = recipes.resumed(name, leg, cursor), dict(pin["rest"])
            if name in ESTIMATED:
                del found["before"], expected["before"]
            assert found == expected, leg
