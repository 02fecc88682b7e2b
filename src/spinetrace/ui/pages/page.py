"""The base class of the dock's pages, with factories for their controls and dialogs."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from qtpy.QtCore import Qt
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QDoubleSpinBox,
    QFileDialog,
    QHBoxLayout,
    QLabel,
    QMenu,
    QMessageBox,
    QPushButton,
    QVBoxLayout,
    QWidget,
)

from spinetrace.core.errors import InputError
from spinetrace.ui.layers.collection import ProjectLayers
from spinetrace.ui.wording import format_for_window
from spinetrace.ui.workspace import Workspace

Action = Callable[[], Any]
type MenuEntries = Mapping[str, Action | MenuEntries]
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_PRIMARY_BUTTON_STYLE = """
QPushButton { padding: 8px; font-weight: bold }
QPushButton:enabled { background: #2f6fd0; color: white }
QPushButton:enabled:hover { background: #4583e0 }
"""


class MessageLabel(QLabel):
    """A label that names options by their controls in the window."""

    def setText(self, text: str | None) -> None:  # noqa: N802
        """Show `text`, formatted by `format_for_window`."""
        super().setText(format_for_window(text or ""))


class Page(QWidget):
    """A vertical panel of controls. The buttons take no focus, so that key presses still reach the viewer.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.

    Attributes
    ----------
    allows_blind_dialogs : bool
        Whether the page may open file dialogs during a blind review.
    """

    allows_blind_dialogs = False

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.document = workspace.document
        self.navigation = workspace.navigation
        self.notifier = workspace.notifier
        self.layers = ProjectLayers.for_workspace(workspace)
        self.main_layout = QVBoxLayout(self)
        self.main_layout.setContentsMargins(4, 6, 4, 2)
        self.main_layout.setSpacing(5)

    def create_button(self, text: str, tooltip: str, action: Action) -> QPushButton:
        """Return a push button.

        Parameters
        ----------
        text, tooltip : str
            The button's label and tooltip.
        action : callable
            Is called on a click, with no arguments. The notifier reports its input errors.
        """
        button = QPushButton(text)
        button.setToolTip(tooltip)
        button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        button.clicked.connect(self.notifier.make_slot(action))
        return button

    def create_primary_button(self, text: str, tooltip: str, action: Action) -> QPushButton:
        """Return a highlighted button, for the page's main action.

        Parameters
        ----------
        text, tooltip, action
            See `create_button`.
        """
        button = self.create_button(text, tooltip, action)
        button.setStyleSheet(_PRIMARY_BUTTON_STYLE)
        return button

    def create_menu_button(self, text: str, tooltip: str, get_entries: Callable[[], MenuEntries]) -> QPushButton:
        """Return a button that opens a menu.

        Parameters
        ----------
        text, tooltip : str
            The button's label and tooltip.
        get_entries : callable
            Returns the actions by label, and is called each time the menu opens. A nested mapping is a submenu.
        """
        button = self.create_button(text, tooltip, lambda: None)
        menu = QMenu(self)

        def add_entries(parent: QMenu, entries: MenuEntries) -> None:
            """Append `entries` to the menu `parent`, recursing into submenus."""
            for label, action in entries.items():
                if isinstance(action, Mapping):
                    submenu = QMenu(label, parent)
                    parent.addMenu(submenu)
                    add_entries(submenu, action)
                elif entry := parent.addAction(label):
                    entry.triggered.connect(self.notifier.make_slot(action))

        def rebuild_menu() -> None:
            """Replace the menu's entries with the current ones."""
            menu.clear()
            for submenu in menu.findChildren(QMenu):
                submenu.deleteLater()
            add_entries(menu, get_entries())

        menu.aboutToShow.connect(self.notifier.make_slot(rebuild_menu))
        button.setMenu(menu)
        return button

    def create_checkbox(self, text: str, tooltip: str, action: Action = lambda: None) -> QCheckBox:
        """Return an unchecked checkbox.

        Parameters
        ----------
        text, tooltip : str
            The checkbox's label and tooltip.
        action : callable, optional
            Is called with no arguments whenever the box is toggled.
        """
        box = QCheckBox(text)
        box.setToolTip(tooltip)
        box.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        box.toggled.connect(self.notifier.make_slot(action))
        return box

    def create_length_box(self, tooltip: str, zero_text: str) -> QDoubleSpinBox:
        """Return a spin box for a length in µm.

        Parameters
        ----------
        tooltip : str
            The box's tooltip.
        zero_text : str
            Is shown in place of 0, which stands for no value.
        """
        box = QDoubleSpinBox()
        box.setToolTip(tooltip)
        box.setDecimals(5)
        box.setSingleStep(0.005)
        box.setSuffix(" µm")
        box.setSpecialValueText(zero_text)
        return box

    def create_combo_box(self, tooltip: str) -> QComboBox:
        """Return an empty combo box whose width does not depend on its items."""
        box = QComboBox()
        box.setToolTip(tooltip)
        box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        return box

    def make_file_chooser(
        self, title: str, suffixes: Collection[str], on_chosen: Callable[..., Any], *, allow_multiple: bool = False
    ) -> Action:
        """Return an action that opens a file dialog. During a blind review it may raise `InputError` instead.

        Parameters
        ----------
        title : str
            The dialog's title, and the name of its file filter.
        suffixes : collection of str
            The accepted file suffixes. If it is empty, the dialog asks for a directory.
        on_chosen : callable
            Receives the chosen paths as positional arguments. It is not called if the user cancels.
        allow_multiple : bool
            Whether several files can be chosen.
        """

        def choose_paths() -> None:
            """Open the dialog, and pass the chosen paths to `on_chosen`."""
            if self.workspace.blinding.alias and not self.allows_blind_dialogs:
                raise InputError("A file dialog would show file names. Turn Blind off first.")
            # The image's directory could reveal its group in a blind review.
            start_directory = "" if self.workspace.blinding.alias else self.workspace.display.directory
            name_filter = f"{title} (*{' *'.join(suffixes)});;All (*)"
            if not suffixes:
                names = [QFileDialog.getExistingDirectory(self, title, start_directory)]
            elif allow_multiple:
                names = QFileDialog.getOpenFileNames(self, title, start_directory, name_filter)[0]
            else:
                names = [QFileDialog.getOpenFileName(self, title, start_directory, name_filter)[0]]
            if any(names):
                on_chosen(*map(Path, names))

        return choose_paths

    def ask_confirmation(self, title: str, question: str, accept_text: str) -> bool:
        """Ask for confirmation, and return whether the user gave it.

        Parameters
        ----------
        title, question : str
            The dialog's title and text.
        accept_text : str
            The label of the button that confirms. It names the action, and the other button is Cancel.
        """
        dialog = QMessageBox(QMessageBox.Icon.Question, title, question, QMessageBox.StandardButton.Cancel, self)
        accept_button = dialog.addButton(accept_text, QMessageBox.ButtonRole.AcceptRole)
        dialog.exec()
        dialog.deleteLater()
        return dialog.clickedButton() is accept_button

    def ask_save_path(self, title: str, default_path: Path) -> Path | None:
        """Ask for the path of a file to write.

        Parameters
        ----------
        title : str
            The dialog's title.
        default_path : Path
            The suggested path. Its suffix is appended to a name that lacks it.

        Returns
        -------
        Path or None
            None if the user cancels.
        """
        suffix = default_path.suffix
        name, _ = QFileDialog.getSaveFileName(self, title, str(default_path), f"*{suffix}")
        if not name:
            return None
        if name.lower().endswith(suffix):
            return Path(name)
        # The dialog's own overwrite check used the name without the suffix.
        path = Path(name + suffix)
        return path if self.confirm_overwrite([path]) else None

    def confirm_overwrite(self, paths: list[Path]) -> bool:
        """Return whether files may be written, asking the user if any exist.

        Parameters
        ----------
        paths : list of Path
            The files that would be replaced.
        """
        names = ", ".join(path.name for path in paths if path.exists())
        return not names or self.ask_confirmation("Replace", f"Replace {names}?", "Replace")

    def list_input_files(self) -> list[Path | None]:
        """Return the files behind the viewer's layers, which must not be overwritten."""
        return [
            *(Path(layer.source.path) for layer in self.workspace.viewer.layers if layer.source.path),
            *(self.workspace.display.layer_source.image.files if self.workspace.display.layer_source else ()),
        ]

    def add_row(self, *widgets: QWidget) -> None:
        """Append `widgets` to the page, side by side."""
        row = QHBoxLayout()
        row.setSpacing(4)
        for widget in widgets:
            row.addWidget(widget)
        self.main_layout.addLayout(row)

    def add_label(self, text: str = "") -> QLabel:
        """Append a word-wrapped, plain-text label to the page, and return it."""
        label = MessageLabel(text)
        label.setWordWrap(True)
        label.setTextFormat(Qt.TextFormat.PlainText)
        self.main_layout.addWidget(label)
        return label
