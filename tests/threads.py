"""The library's threads that the present test has started.

An earlier test's request may still be waiting for a server that was made to stall.
"""

import threading

EARLIER = set()  # Filled before each test, in conftest.py.


def own_threads():
    return [thread for thread in set(threading.enumerate()) - EARLIER if thread.name.startswith("streamshard")]
