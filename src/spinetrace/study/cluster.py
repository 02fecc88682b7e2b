"""Runs a batch's rows in local processes, which open no network port, or on the user's Dask cluster."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import loky
import psutil

from spinetrace.core.errors import InputError
from spinetrace.io.kernels import compile_kernels

Task = Callable[[], object]
_CONNECT_SECONDS = 5
_ISOLATED_RETRY_COUNT = 2
_WORKER_DIED_MESSAGE = (
    "Its worker died each time, most likely for lack of memory. Crop the series, or give it more memory."
)
_WORKER_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PYTHONSAFEPATH"), "1"
)


@dataclass(frozen=True)
class _WorkerPool:
    """An executor, with what differs between local processes and a cluster."""

    executor: Executor
    concurrency: int
    worker_died_error: type[Exception]
    """What a task raises when a worker dies."""
    is_running: Callable[[], bool] = lambda: True


def run_tasks(
    tasks: Mapping[str, Task], worker_count: int | None, scheduler: str | None
) -> Iterator[tuple[str, Exception | None]]:
    """Run tasks in parallel, and retry those whose worker died.

    Parameters
    ----------
    tasks : mapping of str to callable
        Picklable functions without arguments, by name.
    worker_count : int or None
        Number of local processes. None means one for each core.
    scheduler : str or None
        Address of a Dask scheduler to use instead of local processes.

    Yields
    ------
    name : str
        Of each task, in order of completion.
    error : InputError or None
        None if the task succeeded.

    Raises
    ------
    InputError
        If the scheduler cannot be reached, or stops.
    """
    if not tasks:
        return
    if scheduler:
        pool_context = _connect_cluster(scheduler, len(tasks))
    else:
        pool_context = _start_local_pool(min(worker_count or loky.cpu_count(), len(tasks)))
    with pool_context as pool:
        # A worker's death also fails the tasks that run beside it, so each of those is retried alone.
        for concurrency in (pool.concurrency, *[1] * _ISOLATED_RETRY_COUNT):
            interrupted_tasks = {}
            for name, error in _iterate_completed(pool, tasks, concurrency):
                if isinstance(error, pool.worker_died_error):
                    interrupted_tasks[name] = tasks[name]
                elif error is None or isinstance(error, InputError):
                    yield name, error
                else:
                    message = f"The worker could not run it ({error!r}). Install this version of Spinetrace there."
                    yield name, InputError(message)
            tasks = interrupted_tasks
        for name in tasks:
            yield name, InputError(_WORKER_DIED_MESSAGE)


def _iterate_completed(
    pool: _WorkerPool, tasks: Mapping[str, Task], concurrency: int
) -> Iterator[tuple[str, BaseException | None]]:
    """Keep up to `concurrency` tasks running, and yield the name and exception of each as it completes."""
    pending_names = iter(tasks)
    running: dict[Future[object], str] = {}
    while True:
        for name in islice(pending_names, concurrency - len(running)):
            running[pool.executor.submit(tasks[name])] = name
        if not running:
            return
        completed = wait(running, timeout=1, return_when=FIRST_COMPLETED).done
        if not pool.is_running() or any(future.cancelled() for future in completed):
            raise InputError("The Dask cluster has stopped. Finished rows are kept: run the batch again to resume.")
        for future in completed:
            yield running.pop(future), future.exception()


@contextmanager
def _connect_cluster(address: str, concurrency: int) -> Iterator[_WorkerPool]:
    """Connect to the Dask scheduler at `address` for the duration of the context."""
    from distributed import Client, KilledWorker  # slow to import

    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Check the address, or leave it out to use this computer."
        ) from error
    with client:
        if not client.nthreads():
            logging.getLogger("spinetrace").warning("The cluster has no workers yet. Waiting for them.")
        executor = client.get_executor(pure=False)
        yield _WorkerPool(executor, concurrency, KilledWorker, lambda: client.status == "running")


@contextmanager
def _start_local_pool(worker_count: int) -> Iterator[_WorkerPool]:
    """Run `worker_count` local processes for the duration of the context."""
    compile_kernels()  # fills the disk cache, so that the workers do not each compile
    with _RestartingProcessPool(worker_count) as executor:
        yield _WorkerPool(executor, worker_count, BrokenExecutor)


class _RestartingProcessPool(Executor):
    """A loky process pool that is replaced when a worker's death has broken it.

    loky's workers communicate through pipes and do not re-import the caller's script, so that needs no main guard.
    """

    def __init__(self, worker_count: int) -> None:
        self._worker_count = worker_count
        self._pool: Any = None

    def submit(self, task: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Schedule `task` and return its future, first starting a pool if there is no working one."""
        if self._pool:
            with suppress(BrokenExecutor):
                return self._pool.submit(task, *arguments, **keywords)
            self._pool.shutdown()
        pool = loky.ProcessPoolExecutor(
            self._worker_count, initializer=_initialize_worker, initargs=(os.getpid(),), env=_WORKER_ENVIRONMENT
        )
        self._pool = pool
        return pool.submit(task, *arguments, **keywords)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kill the workers without waiting. A row's files are consistent wherever it is interrupted."""
        if self._pool:
            self._pool.shutdown(kill_workers=True)


def _initialize_worker(parent_pid: int) -> None:
    """Ignore Ctrl-C, which the parent process handles, and exit if the parent is killed."""

    def wait_for_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent_pid).wait()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent, daemon=True).start()
