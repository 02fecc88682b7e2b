"""The thread pool of one run, and the limit on the thread pools of native libraries."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ContextDecorator, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import cv2
from threadpoolctl import ThreadpoolController

_MAX_DEFAULT_THREAD_COUNT = 4  # further threads only wait for the GIL


class _NativeThreadLimit(ContextDecorator):
    """Limits BLAS and OpenCV to one thread, since the arrays are too small to gain from more.

    The limit is process-wide and runs can overlap, so it is reference-counted.
    """

    _lock = threading.Lock()
    _reference_count = 0
    _exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._reference_count += 1
            if self._reference_count == 1:
                self._exit_stack.enter_context(_get_controller().limit(limits=1, user_api="blas"))
                self._exit_stack.callback(cv2.setNumThreads, cv2.getNumThreads())
                cv2.setNumThreads(1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._exit_stack.close()


_get_controller = cache(ThreadpoolController)
limit_native_threads = _NativeThreadLimit()
"""A context manager and decorator, under which BLAS and OpenCV use one thread."""


class Job[Result]:
    """A call that runs on a worker, or in the thread that needs its result if no worker has started it by then."""

    def __init__(self, call: Callable[[], Result], future: Future[Result]) -> None:
        self._call = call
        self._future = future

    @property
    def is_done(self) -> bool:
        """Whether the call has returned or raised."""
        return self._future.done()

    def run_if_queued(self) -> None:
        """Run the call in this thread, unless it has been started."""
        if self._future.cancel():
            self._future = Future()
            self._future.set_result(self._call())

    def get_result(self) -> Result:
        """Wait for the call, and return its result or raise its exception."""
        self.run_if_queued()
        return self._future.result()


class Threads:
    """A thread pool in which the calling thread also runs tasks.

    Parameters
    ----------
    pool : ThreadPoolExecutor or None
        With ``thread_count - 1`` workers. None runs everything in the calling thread.
    thread_count : int
        Including the calling thread.
    """

    def __init__(self, pool: ThreadPoolExecutor | None, thread_count: int) -> None:
        self._pool = pool
        self.thread_count = thread_count

    def run_tasks[Item](self, function: Callable[[Item], Any], items: Sequence[Item]) -> None:
        """Call a function on every item, and wait for all the calls.

        The calling thread takes items from the same queue as the workers, so a busy pool cannot block it.

        Parameters
        ----------
        function : callable
            Must be thread-safe. Its result is discarded, and its exceptions propagate.
        items : sequence
        """
        queue = deque(items)

        def drain_queue() -> None:
            """Process items until none is left."""
            while queue:
                try:
                    item = queue.popleft()
                except IndexError:  # another thread took the last item
                    return
                function(item)

        worker_count = min(self.thread_count, len(items)) - 1
        futures = [self._pool.submit(drain_queue) for _ in range(worker_count)] if self._pool else []
        drain_queue()
        for future in futures:
            if not future.cancel():
                future.result()

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Call a function on every item in parallel, and return the results in the order of the items.

        Parameters
        ----------
        function : callable
            Must be thread-safe.
        items : sequence
        """
        results: dict[int, Result] = {}

        def store_result(index: int) -> None:
            """Compute and store the result for ``items[index]``."""
            results[index] = function(items[index])

        self.run_tasks(store_result, range(len(items)))
        return [results[index] for index in range(len(items))]

    def submit[Item, Result](self, function: Callable[[Item], Result], item: Item) -> Job[Result]:
        """Queue the call of a thread-safe `function` on `item`. With no workers, it runs when it is waited for."""
        call = partial(function, item)
        return Job(call, self._pool.submit(call) if self._pool else Future())

    def wait_for_first(self, jobs: Sequence[Job[Any]]) -> None:
        """Block until the first of `jobs` is done. Meanwhile, run those that no worker has started, in order."""
        for job in jobs:
            if jobs[0].is_done:
                return
            job.run_if_queued()
        jobs[0].get_result()

    def prefetch_results[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], max_count: int | None = None
    ) -> Iterator[Result]:
        """Yield a function's result for each item in order, while the workers compute the next ones.

        Parameters
        ----------
        function : callable
            Must be thread-safe.
        items : sequence
        max_count : int, optional
            Of the results that are computed in advance, which bounds the memory. It is at most one for each thread.
        """
        max_count = self.thread_count if max_count is None else min(max_count, self.thread_count)
        jobs: deque[Job[Result]] = deque()
        for index, item in enumerate(items, 1):
            jobs.append((self if max_count else SINGLE_THREAD).submit(function, item))
            while len(jobs) > (max_count if index < len(items) else 0):
                self.wait_for_first(jobs)
                yield jobs.popleft().get_result()


SINGLE_THREAD = Threads(None, 1)
"""Runs everything in the calling thread."""


@contextmanager
def open_threads(thread_count: int) -> Iterator[Threads]:
    """Open a thread pool, with BLAS and OpenCV limited to one thread until it closes.

    Parameters
    ----------
    thread_count : int
        Including the calling thread. 0 selects one for each CPU, up to 4.
    """
    thread_count = thread_count or min(os.cpu_count() or 1, _MAX_DEFAULT_THREAD_COUNT)
    pool = ThreadPoolExecutor(thread_count - 1, "spinetrace") if thread_count > 1 else None
    try:
        with limit_native_threads:
            yield Threads(pool, thread_count)
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
