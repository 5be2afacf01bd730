import threading

from streamshard.storage.threads import paced, run_all


def test_work_that_keeps_up_with_its_pauses_takes_one_more_thread():
    done, threads = threading.Event(), []

    def work(task):
        threads.append(threading.current_thread())
        if task == 99:
            done.set()

    with paced(lambda: done.wait(10)):
        run_all(work, range(100), 32)
    assert len(threads) == 100
    assert len(set(threads)) == 1


def test_work_that_waits_gets_all_its_threads_however_it_is_paced():
    together, pauses = threading.Barrier(8, timeout=10), []
    with paced(lambda: pauses.append(True)):
        run_all(lambda _: together.wait(), range(16), 8)
    assert len(pauses) == 7
