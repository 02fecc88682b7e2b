"""Dynamic batching: the code for one object is a coroutine, and its array work is done for all the objects at once.

Objects differ in how many modes, iterations and network calls they need, so they cannot be stepped by a fixed sequence
of array operations. Each coroutine instead runs until it awaits a `batched` function. `run_batched` then stacks the
arguments of all the waiting calls along a new first axis, and calls that function once. There is no event loop.
"""

import itertools
import math
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Hashable, Iterable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from spinetrace.core.numerics.threads import SINGLE_THREAD, Job, Threads

type Task[Result] = Coroutine[Any, Any, Result]
"""A coroutine that awaits only `batched` functions, `gather` and other such coroutines."""
_MAX_TASK_COUNT = 24  # at one time: the arrays of a larger batch do not fit in the CPU's cache
_MAX_NOGIL_BATCH_SIZE = 4  # small, so that the first results arrive early
_NOGIL_FUNCTIONS: set[Callable[..., Any]] = set()


class _Call:
    """One object's call of a batched function. Calls with equal keys can be stacked."""

    __slots__ = ("arguments", "function", "is_started", "key", "options", "result")

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.function = function
        self.arguments = arguments
        self.options = options
        self.key: Hashable = function, _get_shapes(arguments), *options.values()
        self.is_started = False
        self.result: Any = None

    def __await__(self) -> Generator[list[_Call], None, Any]:
        while self.result is None:
            yield [self]
        return self.result


def batched[**Arguments, Result: tuple[Any, ...]](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Awaitable[Result]]:
    """Turn a function of a batch into an awaitable function of one object.

    Parameters
    ----------
    function : callable
        Its positional arguments are arrays, or tuples of arrays, with the object as the first axis. So is the tuple
        that it returns. Its keyword arguments are hashable, and common to the batch. One object's result must not
        depend on the other objects.

    Returns
    -------
    callable
        Takes and returns the same values without the first axis.
    """

    @wraps(function)
    def create_call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Awaitable[Result]:
        return _Call(function, arguments, options)

    return create_call


def batched_nogil[**Arguments, Result: tuple[Any, ...]](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Awaitable[Result]]:
    """Like `batched`, for a thread-safe function that releases the GIL for a millisecond or more for each object.

    Its batches run on worker threads, while the calling thread continues with the objects that have their results.
    """
    _NOGIL_FUNCTIONS.add(function)
    return batched(function)


@types.coroutine
def gather[Result](tasks: Iterable[Task[Result]]) -> Generator[list[_Call], None, list[Result]]:
    """Await `tasks` concurrently, so that their calls join the same batches. Return their results in order."""
    waiting = dict(enumerate(tasks))
    results: list[Any] = [None] * len(waiting)
    try:
        while True:
            calls = []
            for index, task in list(waiting.items()):
                try:
                    calls += task.send(None)
                except StopIteration as stop:
                    results[index] = stop.value
                    del waiting[index]
            if not waiting:
                return results
            yield calls
    finally:
        for task in waiting.values():  # only after an exception
            task.close()


def run_batched[Result](tasks: Iterable[Task[Result]], threads: Threads = SINGLE_THREAD) -> list[Result]:
    """Run tasks to completion, and return their results in order.

    Parameters
    ----------
    tasks : iterable of Task
        They all run in the calling thread, since threads that alternate short array operations contend for the GIL.
    threads : Threads
        Runs the `batched_nogil` functions.
    """
    groups = itertools.batched(tasks, _MAX_TASK_COUNT, strict=False)
    return [result for group in groups for result in _run_group(group, threads)]


def run_task[Result](task: Task[Result]) -> Result:
    """Run one task, as a batch of one."""
    return run_batched([task])[0]


def _run_group[Result](tasks: Iterable[Task[Result]], threads: Threads) -> list[Result]:
    """Resume the tasks and execute one batch in turn, until all have returned."""
    root = gather(tasks)
    priorities: dict[Callable[..., Any], int] = {}
    jobs: deque[Job[None]] = deque()
    try:
        while True:
            while jobs and jobs[0].is_done:
                jobs.popleft().get_result()
            calls = [call for call in next(root) if not call.is_started]
            if not calls:
                if jobs:
                    threads.wait_for_first(jobs)
                continue
            # The function that was first called earliest runs first, so that slower objects rejoin the others' batch.
            first = min(calls, key=lambda call: priorities.setdefault(call.function, len(priorities)))
            batch = [call for call in calls if call.function is first.function and call.key == first.key]
            for call in batch:
                call.is_started = True
            if first.function in _NOGIL_FUNCTIONS:
                size = min(math.ceil(len(batch) / threads.thread_count), _MAX_NOGIL_BATCH_SIZE)
                jobs += [threads.submit(_execute_batch, part) for part in itertools.batched(batch, size, strict=False)]
            else:
                _execute_batch(batch)
    except StopIteration as stop:
        return list(stop.value)
    finally:
        root.close()


def _execute_batch(batch: Sequence[_Call]) -> None:
    """Call the common function of `batch` once, and give each call its part of the result."""
    results = batch[0].function(*_stack([call.arguments for call in batch]), **batch[0].options)
    for call, fields in zip(batch, zip(*results, strict=True), strict=True):
        call.result = tuple.__new__(type(results), fields)


def _get_shapes(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the shape of each array in nested tuples."""
    return tuple([_get_shapes(value) if isinstance(value, tuple) else value.shape for value in values])


def _stack(values: Sequence[Any]) -> Any:
    """Stack arrays, or the corresponding arrays of nested tuples."""
    first = values[0]
    if isinstance(first, tuple):
        return tuple.__new__(type(first), [_stack(fields) for fields in zip(*values, strict=True)])
    return first[None] if len(values) == 1 else np.array(values)
