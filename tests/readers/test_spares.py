"""A reader uses a load's memory again, but never while anything can read it."""

import tracemalloc

import numpy as np

from tests.internals.reading import memory_of_a_reader

COUNT, TYPE = 1 << 20, np.dtype(np.uint16)


def test_memory_serves_again_only_when_its_last_view_is_gone():
    empty, _ = memory_of_a_reader()
    view = empty(COUNT, TYPE)[:100].reshape(10, 10)
    view[:] = 7
    address = view.ctypes.data
    other = empty(COUNT, TYPE)
    other[:] = 1
    assert (view == 7).all()
    del view
    again = empty(COUNT + 1000, TYPE)
    assert (again.ctypes.data, again.shape, again.dtype) == (address, (COUNT + 1000,), TYPE)
    assert (again[:100] == 7).all()


def test_loads_that_grow_leave_no_memory_behind():
    empty, release = memory_of_a_reader()
    tracemalloc.start()
    try:
        for doubling in range(5):
            empty(COUNT << doubling, TYPE)
        assert 32 << 20 <= tracemalloc.get_traced_memory()[0] < 41 << 20
        release()
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
