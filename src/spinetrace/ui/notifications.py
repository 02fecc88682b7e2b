"""Status messages, errors and log records, as the window shows them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from napari.utils.notifications import notification_manager, show_error, show_warning
from qtpy.QtCore import QObject, Signal

from spinetrace.core.errors import InputError
from spinetrace.core.messages import format_log_record
from spinetrace.ui.blinding import Blinding
from spinetrace.ui.wording import format_control, format_for_window


class Notifier(QObject):
    """Sends messages to the dock's status line, and errors to napari's notifications too.

    Parameters
    ----------
    blinding : Blinding
        Redacts file names and times from errors during a blind review.
    """

    status_changed = Signal(str)

    def __init__(self, blinding: Blinding) -> None:
        super().__init__()
        self.blinding = blinding

    def show_status(self, text: str) -> None:
        """Replace the status line with `text`."""
        self.status_changed.emit(text)

    def report_error(self, error: BaseException) -> None:
        """Show an error in the status line and as a notification.

        Parameters
        ----------
        error : BaseException
            An `InputError` is shown as a message, and any other with its traceback.
        """
        blinding = self.blinding
        message = format_for_window(error)
        text = blinding.redact_times(blinding.redact_paths(message, blinding.alias or "the series"))
        error = error if text == message else InputError(text)
        self.show_status(text)
        if isinstance(error, InputError):
            show_error(text)
        else:
            notification_manager.receive_error(type(error), error, error.__traceback__)

    @contextmanager
    def catch_input_errors(self) -> Iterator[None]:
        """Report an `InputError` from the block instead of raising it."""
        try:
            yield
        except InputError as error:
            self.report_error(error)

    def make_slot(self, action: Callable[[], Any]) -> Callable[..., None]:
        """Return a handler for any Qt signal or napari event.

        Parameters
        ----------
        action : callable
            Called with no arguments, unless the workspace has closed. Its `InputError` is reported.
        """

        def run_action(*_: Any) -> None:
            if not self.signalsBlocked():
                with self.catch_input_errors():
                    action()

        return run_action


class _SignalHandler(logging.Handler):
    def __init__(self, emit_message: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._emit_message = emit_message

    def emit(self, record: logging.LogRecord) -> None:
        """Pass the text of `record` on, with options named as their controls."""
        self._emit_message(format_log_record(record, format_control))


class LogForwarder(QObject):
    """Forwards warnings from any thread to the GUI thread, while it is enabled.

    Parameters
    ----------
    is_blind : Callable[[], bool]
        Whether to withhold the text of a warning, which can name files.
    """

    _logged = Signal(str)

    def __init__(self, is_blind: Callable[[], bool]) -> None:
        super().__init__()
        self._is_blind = is_blind
        self._handler = _SignalHandler(self._logged.emit)
        self._logged.connect(self._show_warning)

    def set_enabled(self, is_enabled: bool) -> None:
        """Attach the handler to the package's logger, or detach it."""
        logger = logging.getLogger("spinetrace")
        if is_enabled:
            logger.addHandler(self._handler)
        else:
            logger.removeHandler(self._handler)

    def _show_warning(self, text: str) -> None:
        if self._is_blind():
            text = "There is a warning. Turn Blind off and do that again to see it."
        show_warning(text)
