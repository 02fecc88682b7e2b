"""The dialog that shows the agreement between the open project and another scorer."""

from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtGui import QFontDatabase
from qtpy.QtWidgets import QDialog, QLabel, QVBoxLayout

from spinetrace.analysis.agreement import Agreement
from spinetrace.api.agreement import AGREEMENT_OUTPUTS, write_agreement
from spinetrace.io.output_writer import Destination
from spinetrace.ui.pages.page import Page


class AgreementDialog(QDialog):
    """Shows the table of scores, and saves the lists of disagreements.

    Parameters
    ----------
    page : Page
        The parent, which supplies the file dialog and reports errors.
    agreement : Agreement
        The comparison.
    reference_path : Path
        The other scorer's file, which is never overwritten.
    """

    def __init__(self, page: Page, agreement: Agreement, reference_path: Path) -> None:
        super().__init__(page)
        self._page = page
        self._agreement = agreement
        self._reference_path = reference_path
        self.setWindowTitle("Agreement between scorers")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.summary_label = QLabel()
        self.summary_label.setTextFormat(Qt.TextFormat.PlainText)
        self.summary_label.setText(agreement.format_summary())
        self.summary_label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        font_family = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont).family()
        self.summary_label.setStyleSheet(f'font-family: "{font_family}"')  # napari's style sheet overrides setFont
        self.save_button = page.create_button(
            "Save the disagreements…",
            "Choose a directory for the scores, and for the spines, links and events that only one scorer reports.",
            page.make_file_chooser("A directory for the comparison", (), self.save_tables),
        )
        layout = QVBoxLayout(self)
        layout.addWidget(self.summary_label)
        layout.addWidget(self.save_button)
        page.notifier.show_status(f"Compared with {reference_path.name}.")

    def save_tables(self, output_directory: Path) -> None:
        """Write the comparison's CSV files into `output_directory`, after asking before any is replaced."""
        if self._page.confirm_overwrite(Destination(output_directory, AGREEMENT_OUTPUTS).list_superseded_files()):
            write_agreement(self._agreement, output_directory, [self._reference_path])
            self._page.notifier.show_status(f"Saved the comparison in {output_directory}.")
