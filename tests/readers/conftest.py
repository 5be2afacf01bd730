import gc

import pytest

from tests.readers.children import reader_ids


@pytest.fixture(autouse=True)
def without_the_readers_of_other_tests():
    if reader_ids():
        gc.collect()
