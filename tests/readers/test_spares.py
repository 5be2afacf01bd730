"""A reader uses a load's memory again, but never while anything can read it."""

import tracemalloc

import numpy as np

from streamshard.batching.spares import Spares

COUNT, TYPE = 1 << 20, np.dtype(np.uint16)


def keeping():
    spares = Spares()
    spares.keeps = True
    return spares


def test_memory_serves_again_only_when_its_last_view_is_gone():
    spares = keeping()
    view = spares.empty(COUNT, TYPE)[:100].reshape(10, 10)
    view[:] = 7
    address = view.ctypes.data
    other = spares.empty(COUNT, TYPE)
    other[:] = 1
    assert (view == 7).all()
    del view
    again = spares.empty(COUNT + 1000, TYPE)
    assert (again.ctypes.data, again.shape, again.dtype) == (address, (COUNT + 1000,), TYPE)
    assert (again[:100] == 7).all()


def test_loads_that_grow_leave_no_memory_behind():
    spares = keeping()
    tracemalloc.start()
    try:
        for doubling in range(5):
            spares.empty(COUNT << doubling, TYPE)
        assert 32 << 20 <= tracemalloc.get_traced_memory()[0] < 41 << 20
        spares.release()
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
