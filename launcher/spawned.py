"""The program that `spawn` runs in each rank. It imports as little as possible."""

import fcntl
import os
import pickle
import sys
import traceback

import cloudpickle


def main(task_fd: int, results_fd: int) -> None:
    rank, attempt = int(os.environ["RANK"]), int(os.environ["HIXL_RESTART_COUNT"])

    def write_result(raised: bool, data: bytes) -> None:
        with open(f"/proc/self/fd/{results_fd}", "ab") as results:
            fcntl.flock(results, fcntl.LOCK_EX)
            pickle.dump((attempt, rank, raised, data), results)

    try:
        with open(f"/proc/self/fd/{task_fd}", "rb") as task:
            sys.path[:], call = pickle.load(task)
        fn, args = pickle.loads(call)
        write_result(False, cloudpickle.dumps(fn(*args)))
    except Exception as error:
        write_result(
            True, _pickle_error(error, f"Raised by rank {rank}:\n{traceback.format_exc()}")
        )
        raise


def _pickle_error(error: Exception, note: str) -> bytes:
    """An exception that cannot be pickled is replaced by a `RuntimeError` with its text."""
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(note)
    return bytes(cloudpickle.dumps(copy))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
