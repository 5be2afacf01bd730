"""STREAMSHARD_TEST_FULL, which CI sets, adds what would take `tools/test` past five minutes."""

import os

import pytest

FULL = bool(os.environ.get("STREAMSHARD_TEST_FULL"))
slow = pytest.mark.skipif(not FULL, reason="slow: set STREAMSHARD_TEST_FULL=1")


def cases(count):
    """How many of a sweep's seeded cases to run: all, or an eighth."""
    return count if FULL else -(-count // 8)
