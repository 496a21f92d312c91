"""Pools of threads that can be waited for, even after Ctrl-C."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor


def started_pool(size: int, name: str) -> ThreadPoolExecutor:
    """A pool whose threads have all started before it is given any work.

    A pool starts a thread inside `submit`, and records it only afterwards. If Ctrl-C comes in between, `shutdown` does
    not wait for that thread, and its work could bring back a session or a file that has just been deleted.
    """
    pool, all_started = ThreadPoolExecutor(size, name), threading.Event()
    try:
        for _ in range(size):
            pool.submit(all_started.wait)  # Each thread is kept busy, so that the next submit starts another.
    except BaseException:
        pool.shutdown(wait=False)
        raise
    finally:
        all_started.set()
    return pool
