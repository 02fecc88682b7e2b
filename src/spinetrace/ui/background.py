"""Runs tasks in worker threads, and delivers their results on the GUI thread."""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from qtpy.QtCore import QObject, QTimer

_MAX_DISPATCH_SECONDS = 0.02  # per timer tick, so that the event loop can repaint


def create_single_shot_timer(parent: QObject, callback: Callable[[], Any]) -> QTimer:
    """Create a debouncing timer: restarting it before it fires results in a single call.

    Parameters
    ----------
    parent : QObject
        Qt owner. The timer never fires after `parent` is destroyed.
    callback : Callable[[], Any]
        Called on timeout.

    Returns
    -------
    QTimer
        A timer that has not been started.
    """
    timer = QTimer(parent)
    timer.setSingleShot(True)
    timer.timeout.connect(callback)
    return timer


class BackgroundExecutor(QObject):
    """Runs each task in a daemon thread, and polls a queue of callbacks on the GUI thread.

    Plain threads are used because napari's generator workers swallow `RuntimeError` and outlive `quit`.

    Parameters
    ----------
    on_error : Callable[[BaseException], None]
        Called on the GUI thread with any exception that a task raises.
    """

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        super().__init__()
        self._on_error = on_error
        self._callbacks: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._timer = QTimer(self)
        self._timer.setInterval(15)
        self._timer.timeout.connect(self._dispatch_callbacks)

    @property
    def is_busy(self) -> bool:
        """Whether a task is running or has callbacks that are not yet dispatched."""
        return self._timer.isActive()

    def submit(
        self,
        task: Callable[[], Any],
        on_result: Callable[[Any], Any] | None = None,
        on_finished: Callable[[], Any] | None = None,
    ) -> None:
        """Start a task in a new thread.

        Parameters
        ----------
        task : Callable[[], Any]
            Called in the worker thread.
        on_result : Callable[[Any], Any] | None
            Called on the GUI thread with the result, if `task` succeeds.
        on_finished : Callable[[], Any] | None
            Called last on the GUI thread, whether or not `task` succeeds.
        """

        def run_task() -> None:
            try:
                result = task()
                if on_result:
                    self.post_to_gui_thread(partial(on_result, result))
            except Exception as error:
                self.post_to_gui_thread(partial(self._on_error, error))
            if on_finished:
                self.post_to_gui_thread(on_finished)

        self._threads.append(threading.Thread(target=run_task, name="spinetrace", daemon=True))
        self._threads[-1].start()
        self._timer.start()

    def post_to_gui_thread(self, callback: Callable[[], Any]) -> None:
        """Queue a call for the GUI thread. Thread-safe.

        Parameters
        ----------
        callback : Callable[[], Any]
            Called in order of posting. The queue is polled only while `is_busy`.
        """
        self._callbacks.put(callback)

    def close(self) -> None:
        """Join the workers, which may be writing files, for up to 10 s each, and run the queued callbacks."""
        for thread in self._threads:
            thread.join(timeout=10)
        while not self._callbacks.empty():
            self._callbacks.get()()

    def _dispatch_callbacks(self) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        deadline = time.perf_counter() + _MAX_DISPATCH_SECONDS
        while not self._callbacks.empty() and time.perf_counter() < deadline:
            self._callbacks.get()()
        if not self._threads and self._callbacks.empty():
            self._timer.stop()
