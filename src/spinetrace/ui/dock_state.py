"""Whether a viewer has the dock open."""

from qtpy.QtCore import QObject, Signal


class DockState(QObject):
    """While the dock is closed, the plugin does not touch the viewer's keys, slider or other layers."""

    changed = Signal(bool)
    """The new value of `is_open`."""

    def __init__(self) -> None:
        super().__init__()
        self.is_open = False

    def set_open(self, is_open: bool) -> None:
        """Record that the dock was opened or closed.

        Parameters
        ----------
        is_open : bool
            Taken as False once the workspace has closed, which blocks this object's signals.
        """
        is_open = is_open and not self.signalsBlocked()
        if is_open != self.is_open:
            self.is_open = is_open
            self.changed.emit(is_open)
