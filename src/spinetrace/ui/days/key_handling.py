"""The base class of the widgets that replace napari's canvas, and take its keys."""

from collections.abc import Callable
from typing import Any

from qtpy.QtCore import QEvent, QKeyCombination, Qt
from qtpy.QtGui import QKeyEvent, QKeySequence
from qtpy.QtWidgets import QWidget


class KeyHandlingWidget(QWidget):
    """Widget that calls a handler for each of its keys. No key propagates to napari, whose canvas is hidden.

    Attributes
    ----------
    key_handlers
        Callbacks by key sequence, such as "Ctrl+Z".
    """

    def __init__(self) -> None:
        super().__init__()
        self.key_handlers: dict[str, Callable[[], None]] = {}
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)

    def event(self, event: Any) -> bool:
        """Claim the keys in `key_handlers` before they trigger a shortcut."""
        if event.type() == QEvent.Type.ShortcutOverride and _format_key_sequence(event) in self.key_handlers:
            event.accept()  # otherwise napari's menu shortcuts consume the key
            return True
        return super().event(event)

    def keyPressEvent(self, event: Any) -> None:  # noqa: N802
        """Call the key's handler. A held Enter key does not repeat, because it would accept steps unseen."""
        key = _format_key_sequence(event)
        if key in self.key_handlers and not (event.isAutoRepeat() and key in ("Return", "Enter")):
            self.key_handlers[key]()


def _format_key_sequence(event: QKeyEvent) -> str:
    modifiers = event.modifiers() & ~Qt.KeyboardModifier.KeypadModifier
    return QKeySequence(QKeyCombination(modifiers, event.keyCombination().key())).toString()
