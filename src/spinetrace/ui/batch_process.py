"""Runs `spinetrace batch` in a subprocess, so that the GUI stays responsive and cancellation is immediate."""

import re
import sys
from collections.abc import Sequence

from qtpy.QtCore import QObject, QProcess, QProcessEnvironment, Signal

from spinetrace.ui.wording import WORDING_VARIABLE

_PROGRESS_PATTERN = re.compile(r"(\d+) of (\d+) rows")


class BatchProcess(QObject):
    """A batch subprocess. Killing it is safe at any point, and also ends its workers.

    `progressed` is emitted with the finished and the total row count, both 0 at the start.

    Parameters
    ----------
    parent : QObject
        Qt owner.

    Attributes
    ----------
    messages
        Warnings and errors from the standard error stream of the latest run.
    has_failed
        Whether the latest finished run crashed, was killed or had a non-zero exit code.
    """

    progressed = Signal(int, int)
    finished = Signal()

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.messages: list[str] = []
        self.is_cancelled = False
        self.has_failed = False
        self._process = QProcess(self)
        environment = QProcessEnvironment.systemEnvironment()
        environment.insert(WORDING_VARIABLE, "window")
        self._process.setProcessEnvironment(environment)
        self._process.setReadChannel(QProcess.ProcessChannel.StandardError)
        self._process.readyReadStandardError.connect(self._read_stderr)
        self._process.finished.connect(self._on_finished)
        self._process.errorOccurred.connect(self._on_error)

    @property
    def is_running(self) -> bool:
        """Whether the subprocess is starting or running."""
        return self._process.state() != QProcess.ProcessState.NotRunning

    def start(self, arguments: Sequence[str]) -> None:
        """Start the subprocess, and clear `messages`.

        Parameters
        ----------
        arguments : Sequence[str]
            Command-line arguments that follow `spinetrace batch`.
        """
        self.messages = []
        self.is_cancelled = False
        self._process.start(sys.executable, ["-P", "-X", "utf8", "-m", "spinetrace", "batch", *arguments])
        self.progressed.emit(0, 0)

    def cancel(self) -> None:
        """Kill the subprocess. `finished` is emitted when it has exited."""
        self.is_cancelled = True
        self._process.kill()

    def _read_stderr(self) -> None:
        while self._process.canReadLine():
            line = self._process.readLine().data().decode(errors="replace").strip()
            if match := _PROGRESS_PATTERN.fullmatch(line):
                self.progressed.emit(int(match[1]), int(match[2]))
            elif line:
                self.messages.append(line)

    def _on_error(self, error: QProcess.ProcessError) -> None:
        if error == QProcess.ProcessError.FailedToStart:
            self.messages.append(f"Error: The batch could not start: {self._process.errorString()}")
            self._on_finished(1, QProcess.ExitStatus.NormalExit)

    def _on_finished(self, exit_code: int, exit_status: QProcess.ExitStatus) -> None:
        self.has_failed = exit_code != 0 or exit_status != QProcess.ExitStatus.NormalExit
        self.finished.emit()
