import threading

from streamshard.storage.threads import run_all


def test_work_that_waits_gets_all_its_threads():
    together, threads = threading.Barrier(8, timeout=10), set()

    def work(_):
        together.wait()
        threads.add(threading.current_thread())

    run_all(work, range(16), 8)
    assert len(threads) == 8
