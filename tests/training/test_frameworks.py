"""What the package knows about the insides of other libraries is still true."""

import collections
import importlib.util
import types
from pathlib import Path

import pytest

from tests.integrations.conftest import require
from tests.internals.reading import names_expected_in_frameworks, pin_without_a_gpu

NAMES = names_expected_in_frameworks()


def source_of(module):
    """Importing a framework takes seconds, so its file is read."""
    package, *inner = module.split(".")
    require(package)
    return Path(importlib.util.find_spec(package).origin).parent.joinpath(*inner).with_suffix(".py").read_text()


@pytest.mark.parametrize("module", NAMES)
def test_a_framework_has_the_modules_and_names_that_are_looked_for(module):
    source = source_of(module)
    assert [name for name in NAMES[module].split("|") if name not in source] == []


class Pinnable:
    def pin_memory(self):
        return "pinned"


def test_pinning_reaches_into_a_batch_and_keeps_its_form():
    pair = collections.namedtuple("Pair", "first second")

    def batch(leaf):
        inner = [pair(leaf, "text"), (leaf, None), types.MappingProxyType({"leaf": leaf})]
        return collections.defaultdict(list, leaf=leaf, inner=inner, raw=b"bytes")

    given = batch(Pinnable())
    assert repr(pin_without_a_gpu(given)) == repr(batch("pinned"))
    assert isinstance(given["leaf"], Pinnable)
