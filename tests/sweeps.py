"""Long sweeps run a quarter of their seeded cases, or all of them where STREAMSHARD_TEST_SWEEPS is set, as in CI."""

import os


def cases(full):
    return full if os.environ.get("STREAMSHARD_TEST_SWEEPS") else -(-full // 4)
