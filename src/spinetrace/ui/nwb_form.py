"""The acquisition metadata of an NWB export."""

from dataclasses import replace
from datetime import datetime
from functools import partial

from qtpy.QtWidgets import QFormLayout, QLineEdit

from spinetrace.core.image.metadata import METADATA_FIELDS, OPTION_PREFIX, Metadata
from spinetrace.ui.pages.page import Page
from spinetrace.ui.workspace import Workspace


class NwbForm(Page):
    """Form with a text field for each of `METADATA_FIELDS`. It is blank during a blind review.

    Parameters
    ----------
    workspace : Workspace
        Supplies the project whose metadata to edit.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.fields = {name: QLineEdit() for name in METADATA_FIELDS}
        layout = QFormLayout()
        for name, field in self.fields.items():
            field.setToolTip(METADATA_FIELDS[name].description)
            field.setPlaceholderText("unknown")
            field.editingFinished.connect(self.notifier.make_slot(partial(self._commit_field, name)))
            layout.addRow(METADATA_FIELDS[name].label, field)
        self.main_layout.addLayout(layout)
        workspace.document.opened.connect(self._update_fields)
        self._update_fields()

    def commit_fields(self) -> None:
        """Store each edited field. Buttons take no focus, so a click does not end the editing."""
        for name in self.fields:
            self._commit_field(name)

    def _commit_field(self, name: str) -> None:
        field = self.fields[name]
        project = self.document.project
        autosave = self.document.autosave
        if not (field.isModified() and project and autosave):
            return
        value = getattr(Metadata.from_options({OPTION_PREFIX + name: field.text()}), name)
        project.series.metadata = replace(project.series.metadata, **{name: value})
        autosave.schedule_save()
        field.setText(_format_value(value))

    def _update_fields(self) -> None:
        project = self.document.project
        self.setEnabled(project is not None)
        metadata = project.series.metadata if project and not self.workspace.blinding.alias else Metadata()
        for name, field in self.fields.items():
            field.setText(_format_value(getattr(metadata, name)))


def _format_value(value: datetime | float | str | None) -> str:
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds")
    return f"{value:g}" if isinstance(value, float) else value or ""
