"""The Sheet tab of the Study page, which edits a study's sheet and starts its batch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
from qtpy.QtWidgets import QGridLayout, QInputDialog, QLabel, QLineEdit, QSpinBox

from spinetrace.core.errors import InputError
from spinetrace.io.images import IMAGE_SUFFIXES
from spinetrace.study.design import resolve_design_columns
from spinetrace.study.drafts import COLUMNS, MAX_ROWS, new_sheet, save_sheet
from spinetrace.study.manifest import Manifest
from spinetrace.study.sheet import KEYWORDS, find_column, read_rows
from spinetrace.ui.pages.page import TABLE_SUFFIXES, Action, Page
from spinetrace.ui.sheet_table import SheetTable
from spinetrace.ui.workspace import Workspace

_PAIRED_BY_LABEL = {"by the names": None, "paired": True, "unpaired": False}


class SheetPage(Page):
    """Edits the table of a study's series, with the options of its statistical design.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    start_batch : callable
        Receives the output directory and the other arguments of `spinetrace batch`.
    """

    def __init__(self, workspace: Workspace, start_batch: Callable[[Path, list[str]], None]) -> None:
        super().__init__(workspace)
        self._start_batch = start_batch
        self._sheet_path: Path | None = None
        self._output_directory: Path | None = None
        self.table = SheetTable()
        self._saved_sheet = pd.DataFrame(columns=COLUMNS, dtype=str)
        self.table.sheet = self._saved_sheet
        self.add_button = self.create_menu_button("Add", "Series, or a column.", self._get_add_entries)
        self.add_row(
            self.add_button,
            self.create_button("Remove rows", "Take the selected rows off the sheet.", self.table.remove_selected_rows),
            self.create_button(
                "Load…",
                "A sheet of your own. It is never changed.",
                self.make_file_chooser("Sheet", TABLE_SUFFIXES, self._on_sheet_chosen),
            ),
            self.create_button("Save", "Keep the sheet without running it.", self._on_save_clicked),
        )
        self.main_layout.addWidget(self.table, 1)
        self.group_columns_field = QLineEdit()
        self.unit_column_field = QLineEdit()
        self.worker_count_box = QSpinBox()
        self.group_columns_field.setPlaceholderText("group")
        self.group_columns_field.setToolTip(
            "The columns that make the groups, separated by commas. Empty: group, genotype and condition."
        )
        self.unit_column_field.setPlaceholderText("animal")
        self.unit_column_field.setToolTip(
            "The column that identifies the experimental unit. Empty: animal, mouse, cell, or the series."
        )
        self.pairing_box = self.create_combo_box(
            "An animal that is in two groups is compared with itself, if it is the same one."
        )
        self.pairing_box.addItems(list(_PAIRED_BY_LABEL))
        self.worker_count_box.setSpecialValueText("all cores")
        self.worker_count_box.setToolTip("Series tracked at once. Lower it if memory is short.")
        grid = QGridLayout()
        controls = {
            "By": self.group_columns_field,
            "Unit": self.unit_column_field,
            "Pairing": self.pairing_box,
            "Workers": self.worker_count_box,
        }
        for index, (name, control) in enumerate(controls.items()):
            grid.addWidget(QLabel(name), index // 2, 2 * (index % 2))
            grid.addWidget(control, index // 2, 2 * (index % 2) + 1)
        self.main_layout.addLayout(grid)
        self._choose_output_directory = self.make_file_chooser("A folder for the study's results", (), self.run_batch)
        self.run_button = self.create_primary_button(
            "Run…", "Track every row that is not done, and compare the groups.", self._on_run_clicked
        )
        self.add_row(self.run_button)

    def add_series(self, *paths: Path) -> None:
        """Append a row for each series that is not on the sheet yet. The search runs in the background.

        Parameters
        ----------
        *paths : Path
            Image files, or directories to search.
        """
        self.workspace.background.submit(partial(new_sheet, paths), self._append_rows)

    def add_column(self, name: str) -> None:
        """Append an empty column.

        Parameters
        ----------
        name : str
            The header: the name of an option, or any other label.

        Raises
        ------
        InputError
            If `name` is blank, or the sheet has that column already.
        """
        sheet = self.table.sheet
        if not name.strip():
            raise InputError("Give the column a name.")
        if find_column(name, sheet.columns):
            raise InputError(f"The sheet has a column {name} already.")
        self.table.sheet = sheet.assign(**{name.strip(): ""})
        self.table.setCurrentCell(0, sheet.shape[1])

    def load_sheet(self, path: Path) -> None:
        """Replace the table with a sheet from a file.

        Parameters
        ----------
        path : Path
            A CSV, TSV or Excel file.

        Raises
        ------
        InputError
            If it has more than `MAX_ROWS` rows.
        """
        rows = read_rows(path)
        if len(rows) > MAX_ROWS:
            raise InputError(f"{path.name} has over {MAX_ROWS} rows, too many for the window. Use `spinetrace batch`.")
        self.table.sheet = pd.DataFrame([row.cells for row in rows])
        self._sheet_path = path.absolute()
        self._saved_sheet = self.table.sheet
        self._set_output_directory(None)

    def load_study(self, output_directory: Path, manifest: Manifest) -> None:
        """Load a study's sheet and design, unless the sheet is missing or the table has unsaved changes.

        Parameters
        ----------
        output_directory : Path
            The directory that the batch wrote.
        manifest : Manifest
            That directory's manifest.
        """
        if not manifest.sheet:
            return
        path = (output_directory / manifest.sheet).resolve()
        if not path.exists() or self._has_changes:
            return
        self.load_sheet(path)
        self._set_output_directory(output_directory)
        default_group_columns, default_unit_column = resolve_design_columns(list(self._saved_sheet.columns), (), None)
        self.group_columns_field.setText("" if manifest.by == default_group_columns else ", ".join(manifest.by))
        self.unit_column_field.setText("" if manifest.unit == default_unit_column else manifest.unit or "series")
        self.pairing_box.setCurrentIndex(list(_PAIRED_BY_LABEL.values()).index(manifest.paired))

    def save_sheet(self, directory: Path) -> None:
        """Save the table, if it has no file yet or has changed.

        Parameters
        ----------
        directory : Path
            Receives a new sheet. A sheet that has a file is saved beside that file instead, so that its relative paths
            and its rows' directories stay valid.
        """
        if self._sheet_path is None or self._has_changes:
            output_directory = self._output_directory
            path = save_sheet(
                self._require_valid_sheet(),
                self._sheet_path.parent if self._sheet_path else directory,
                self._sheet_path,
            )
            self.load_sheet(path)
            self._set_output_directory(output_directory)
            self.notifier.show_status(f"Saved {path}.")

    def run_batch(self, output_directory: Path) -> None:
        """Save the sheet, and start a batch with the options of this page.

        Parameters
        ----------
        output_directory : Path
            Receives the study's results.

        Raises
        ------
        InputError
            If the sheet is empty, or lacks the group or unit columns.
        """
        self._require_valid_sheet()
        self.save_sheet(output_directory)
        self._set_output_directory(output_directory)
        paired = _PAIRED_BY_LABEL[self.pairing_box.currentText()]
        options = [f"--by={name}" for name in self._group_columns]
        if self._unit_column:
            options.append(f"--unit={self._unit_column}")
        if worker_count := self.worker_count_box.value():
            options.append(f"--workers={worker_count}")
        if paired is not None:
            options.append("--paired" if paired else "--unpaired")
        self._start_batch(output_directory, [str(self._sheet_path), *options])

    @property
    def _has_changes(self) -> bool:
        return not self.table.sheet.equals(self._saved_sheet)

    @property
    def _group_columns(self) -> list[str]:
        return [name.strip() for name in self.group_columns_field.text().split(",") if name.strip()]

    @property
    def _unit_column(self) -> str | None:
        return self.unit_column_field.text().strip() or None

    def _require_valid_sheet(self) -> pd.DataFrame:
        """Return the sheet, or raise `InputError` if it is empty or lacks the group and unit columns."""
        sheet = self.table.sheet
        if sheet.empty:
            raise InputError("The sheet has no rows. Press Add, and choose the series.")
        resolve_design_columns(list(sheet.columns), self._group_columns, self._unit_column)
        return sheet

    def _on_run_clicked(self) -> None:
        self._require_valid_sheet()
        if self._output_directory:
            self.run_batch(self._output_directory)
        else:
            self._choose_output_directory()

    def _on_save_clicked(self) -> None:
        self._require_valid_sheet()
        if self._sheet_path:
            self.save_sheet(self._sheet_path.parent)
        else:
            choose_directory = self.make_file_chooser("A folder for the sheet", (), self.save_sheet)
            choose_directory()

    def _set_output_directory(self, output_directory: Path | None) -> None:
        self._output_directory = output_directory
        self.run_button.setText("Run again" if output_directory else "Run…")

    def _confirm_discard(self) -> bool:
        """Return whether the table may be replaced, asking the user if it has unsaved changes."""
        return not self._has_changes or self.ask_confirmation(
            "Sheet", "What you typed has not been run or saved. Discard it?", "Discard"
        )

    def _on_sheet_chosen(self, path: Path) -> None:
        if self._confirm_discard():
            self.load_sheet(path)

    def _clear_sheet(self) -> None:
        if self._confirm_discard():
            self.table.sheet = pd.DataFrame(columns=COLUMNS, dtype=str)
            self._sheet_path = None
            self._saved_sheet = self.table.sheet
            self._set_output_directory(None)

    def _append_rows(self, rows: pd.DataFrame) -> None:
        """Append `rows`, except those whose file is on the sheet already and would be counted twice."""
        sheet = self.table.sheet
        base_directory = self._sheet_path.parent if self._sheet_path else Path()
        listed_paths = {(base_directory / text).resolve() for text in sheet.image}
        new_rows = rows[[Path(text).resolve() not in listed_paths for text in rows.image]]
        self.table.sheet = pd.concat([sheet, new_rows[new_rows.columns.intersection(list(sheet.columns))]])
        self.notifier.show_status(f"Added {len(new_rows)} series. Typing fills in all selected cells.")

    def _get_add_entries(self) -> dict[str, Action]:
        def add_directory_row(path: Path) -> None:
            """Append one row whose series is the whole directory `path`."""
            self._append_rows(pd.DataFrame({"image": [str(path)]}))

        return {
            "Every image in a folder…": self.make_file_chooser(
                "A folder of series, perhaps by group and animal", (), self.add_series
            ),
            "Files, with a series each…": self.make_file_chooser(
                "Series", IMAGE_SUFFIXES, self.add_series, allow_multiple=True
            ),
            "A folder that is one series…": self.make_file_chooser("A folder of time points", (), add_directory_row),
            "A column…": self._ask_column_name,
            "A new, empty sheet": self._clear_sheet,
        }

    def _ask_column_name(self) -> None:
        names = ["genotype", "condition", *sorted(KEYWORDS)]
        name, is_accepted = QInputDialog.getItem(self, "Add a column", "An option, or a name of your own:", names)
        if is_accepted:
            self.add_column(name)
