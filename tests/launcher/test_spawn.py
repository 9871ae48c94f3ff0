import os
import sys
import threading

import pytest

import collectives
import hixl
from launcher import JobError, spawn


def test_results_come_back_by_rank():
    base = 10
    results = spawn(lambda n: bytes(n) + bytes([base + collectives.init().rank]), 3, args=[1 << 20])
    assert [(len(each), each[-1]) for each in results] == [((1 << 20) + 1, n) for n in (10, 11, 12)]


def test_the_first_ranks_exception_is_raised_with_its_traceback():
    def rank():
        comm = collectives.init()
        return {}["key"] if comm.rank == 1 else comm.barrier()

    with pytest.raises(KeyError) as caught:
        spawn(rank, 3)
    assert (
        "Raised by rank 1" in caught.value.__notes__[0] and "in rank" in caught.value.__notes__[0]
    )


def test_a_function_keeps_its_file_name():
    assert spawn(lambda: sys._getframe().f_code.co_filename, 1) == [__file__]


def test_an_exception_that_cannot_be_pickled_keeps_its_text():
    def rank():
        raise ValueError("held", threading.Lock())

    with pytest.raises(RuntimeError, match=r"ValueError.*held"):
        spawn(rank, 1)


@pytest.mark.parametrize(("status", "cause"), [(5, "status 5"), (0, "no result")])
def test_a_rank_without_a_result_is_a_job_error(status, cause):
    with pytest.raises(JobError, match=cause):
        spawn(os._exit, 1, args=[status])


def test_a_function_that_cannot_be_sent_is_refused():
    with pytest.raises(hixl.UsageError, match="cannot be sent"):
        spawn(print, 2, args=[threading.Lock()])


def test_the_caller_keeps_no_descriptor_or_thread():
    def held():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    before = held()
    assert spawn(int, 2) == [0, 0]
    assert all(now <= then for now, then in zip(held(), before, strict=True))
