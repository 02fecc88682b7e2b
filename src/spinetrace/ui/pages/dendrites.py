"""The Dendrites page: corrects the tree, shows the table for each branch, and controls the 3D view."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from qtpy.QtWidgets import QLabel
from superqt.utils import signals_blocked

from spinetrace.analysis.results import Result
from spinetrace.core.errors import InputError
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.io.output_writer import Destination, OutputSet
from spinetrace.io.spreadsheets import write_table
from spinetrace.io.swc import read_swc
from spinetrace.plotting.spine_colours import NUMBER_COLUMN, SpineColouring, list_colour_columns
from spinetrace.project import tree_edits
from spinetrace.project.project import Project
from spinetrace.ui.dendrite_table import ColourLegend, DendriteTable
from spinetrace.ui.pages.page import Action, Page
from spinetrace.ui.workspace import Workspace

_MAX_CLUSTERING_LINES = 4


def _format_clustering(table: pd.DataFrame) -> str:
    """Return a line for each of the first tests in the clustering table."""
    return "\n".join(
        f"Tree {row.tree}: {row.spines} {row.event} spines {row.nearest_distance:.1f} µm apart, "
        f"{row.expected_distance:.1f} by chance, p = {row.p_value:.2g}."
        for row in table.dropna(subset="p_value").head(_MAX_CLUSTERING_LINES).itertuples()
    )


def _delete_branch_at(project: Project, point: Seed) -> None:
    tree_edits.delete_branch(project, tree_edits.find_branch(project, point))


# By button: its tooltip, the edit, and what to click for each of the edit's points.
_TOOLS: dict[str, tuple[str, Callable[..., Any], tuple[str, ...]]] = {
    "Add": (
        "Trace a branch between its two ends. An end on another branch forks from it.",
        tree_edits.add_branch,
        ("one end of the new branch", "its other end"),
    ),
    "Cut": ("Split a tree in two, such as where dendrites only cross.", tree_edits.cut_branch, ("where to cut",)),
    "Join": (
        "Connect two trees, such as across a dim gap.",
        tree_edits.join_branches,
        ("the end of one tree", "where it joins the other"),
    ),
    "Delete": ("Remove a branch. Its spines are no longer counted.", _delete_branch_at, ("the branch to delete",)),
    "Set root": (
        "Choose where distances start, usually the end nearest the soma. A white dot marks each root.",
        tree_edits.set_root,
        ("the new root",),
    ),
}


class DendritesPage(Page):
    """Shows the tree in the viewer while it is visible.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    show_spines, show_figure : callable
        Go to the review of the outlines, and to the figure of the dendrites.
    """

    def __init__(self, workspace: Workspace, show_spines: Action, show_figure: Action) -> None:
        super().__init__(workspace)
        self._controller = self.layers.scene
        self._show_figure = show_figure
        self.summary_label = self.add_label()
        self.tool_buttons = {
            name: self.create_button(name, tooltip, partial(self._request_points, edit, prompts, ()))
            for name, (tooltip, edit, prompts) in _TOOLS.items()
        }
        self.more_button = self.create_menu_button("More", "Load a tracing, or start again.", self._get_more_entries)
        self.add_row(*self.tool_buttons.values(), self.more_button)
        self.table = DendriteTable()
        self.table.branch_clicked.connect(self._show_branch)
        self.main_layout.addWidget(self.table, 1)
        self.clustering_label = self.add_label()
        self.clustering_label.setToolTip("A permutation test on each tree. The export's clustering.csv has them all.")
        self.projection_checkbox = self.create_checkbox(
            "Projection", "Show all slices at once. Without it, a click is in the displayed slice.", self._apply_view
        )
        with signals_blocked(self.projection_checkbox):
            self.projection_checkbox.setChecked(self._controller.is_projection_shown)
        self.view_3d_checkbox = self.create_checkbox(
            "3D", "Show shafts and spines as surfaces. Drag to rotate, and click to select a spine.", self._toggle_3d
        )
        self.colour_box = self.create_combo_box("Any column of the measurements. It colours the outlines too.")
        self.colour_box.setMaxVisibleItems(25)
        self.colour_box.setMinimumContentsLength(12)
        self.colour_box.currentTextChanged.connect(self._set_colour_column)
        self.add_row(self.projection_checkbox, self.view_3d_checkbox, QLabel("Colour by"), self.colour_box)
        self.legend = ColourLegend()
        self.add_row(self.legend)
        self.spine_label = self.add_label()
        self.next_button = self.create_primary_button("Next: review spines", "Go on to Outlines.", show_spines)
        self.save_button = self.create_button("Save table…", "This table, as CSV.", self._choose_table_file)
        self.figure_button = self.create_button(
            "Figure", "For a paper: the dendrites and their spines.", self._open_figure
        )
        self.add_row(self.next_button, self.save_button, self.figure_button)
        self._controller.updated.connect(self._update_controls)
        workspace.navigation.changed.connect(self._update_spine_label)
        workspace.document.changed.connect(self._clear_branch_selection)
        self._update_controls()

    def load_tracing(self, path: Path) -> None:
        """Replace the tree with the tracing in the SWC file `path`."""
        self.document.apply_edit(tree_edits.set_tracing, read_swc(path))

    def save_table(self, path: Path) -> None:
        """Write the dendrites table, with all frames, to the CSV file `path` in the background."""
        result = self._require_result()
        destination = Destination(path.parent, OutputSet("a saved table", [path.name]), self.list_input_files())
        self.workspace.background.submit(
            lambda: destination.write_files({path.name: partial(write_table, result.dendrites)}),
            lambda _: self.notifier.show_status(f"Saved {path.name}."),
        )

    def showEvent(self, event: Any) -> None:  # noqa: N802
        """Show the tree in the viewer."""
        super().showEvent(event)
        self._controller.is_tree_shown = True
        self._apply_view()

    def hideEvent(self, event: Any) -> None:  # noqa: N802
        """Remove the tree from the viewer, and cancel a tool that waits for a click."""
        super().hideEvent(event)
        if not event.spontaneous():
            self.layers.labels.cancel_click_capture()
            self._controller.is_tree_shown = False
            self._apply_view()

    def _require_result(self) -> Result:
        project = self._require_spine_project()
        if project.state.pending or (project.state.seeds and not project.state.segmentations):
            raise InputError("There are no results until the spines are tracked.")
        return Result(project)

    def _open_figure(self) -> None:
        if not self._require_result().state.segmentations:
            raise InputError("The figure needs spines. Detect or mark them under Find, and track them.")
        self._show_figure()

    def _require_spine_project(self) -> Project:
        project = self.document.require_project()
        if not project.object_kind.is_spine:
            raise InputError("These objects have no dendrites.")
        return project

    def _request_points(self, edit: Callable[..., Any], prompts: tuple[str, ...], points: tuple[Seed, ...]) -> None:
        """Capture a click for each of `prompts` that `points` lacks, and then apply `edit` to the points."""
        project = self._require_spine_project()
        if len(points) == len(prompts):
            self.document.apply_edit(edit, *points)
            return

        def add_point(y_px: float, x_px: float) -> None:
            """Append the clicked point, which has no depth on a projection."""
            has_depth = project.series.is_stack and not self._controller.projection.is_visible
            position = Position.from_yx(y_px, x_px, self.navigation.z if has_depth else None)
            self._request_points(edit, prompts, (*points, Seed(self.navigation.frame, position)))

        self.layers.labels.capture_click(add_point)
        self.notifier.show_status(f"Click {prompts[len(points)]}. Esc cancels.")

    def _get_more_entries(self) -> dict[str, Action]:
        self._require_spine_project()
        return {
            "Load SWC…": self.make_file_chooser("Tracings", (".swc",), self.load_tracing),
            "Trace automatically again": partial(self.document.apply_edit, tree_edits.reset_tree),
        }

    def _choose_table_file(self) -> None:
        self._require_result()
        directory = Path.home() if self.workspace.blinding.alias else Path(self.workspace.display.directory)
        if path := self.ask_save_path("Save the table", directory / "dendrites.csv"):
            self.save_table(path)

    def _apply_view(self) -> None:
        self._controller.is_projection_shown = self.projection_checkbox.isChecked()
        self._controller.schedule_update()

    def _toggle_3d(self) -> None:
        self.workspace.viewer.dims.ndisplay = 3 if self.view_3d_checkbox.isChecked() else 2

    def _set_colour_column(self, column: str) -> None:
        self._controller.colour_column = column
        self._controller.schedule_update()

    def _show_branch(self, number: int) -> None:
        """Emphasize a branch, and go to its midpoint."""
        scene = self._controller.scene
        if scene is None or number not in scene.branches:
            return
        z_slices, y_px, x_px = scene.get_midpoint(scene.branches[number])
        self.navigation.show_frame(scene.frame, z_slices)
        self.navigation.centre_camera(y_px, x_px)
        self._controller.selected_branch = number
        self._controller.schedule_update()

    def _clear_branch_selection(self) -> None:
        """Clear the selected branch, since an edit can renumber the branches."""
        self._controller.selected_branch = None

    def _update_controls(self) -> None:
        project = self.document.project
        scene = self._controller.scene
        for checkbox in (self.projection_checkbox, self.view_3d_checkbox):
            checkbox.setEnabled(bool(project and project.series.is_stack))
        with signals_blocked(self.view_3d_checkbox):
            self.view_3d_checkbox.setChecked(self.workspace.viewer.dims.ndisplay == 3)
        column_names = list_colour_columns(scene.result.measurements) if scene else []
        column_names = list(dict.fromkeys([NUMBER_COLUMN, *column_names, self._controller.colour_column]))
        with signals_blocked(self.colour_box):
            if column_names != [self.colour_box.itemText(index) for index in range(self.colour_box.count())]:
                self.colour_box.clear()
                self.colour_box.addItems(column_names)
            self.colour_box.setCurrentText(self._controller.colour_column)
        self.legend.set_colouring(self._controller.colouring or SpineColouring({}))
        rows = scene.result.dendrites[scene.result.dendrites.frame == scene.frame] if scene else pd.DataFrame()
        self.table.set_rows(rows, self._controller.selected_branch)
        self.summary_label.setText(self._format_summary(rows))
        is_blind = self.workspace.blinding.alias is not None
        self.clustering_label.setText(_format_clustering(scene.result.clustering) if scene and not is_blind else "")
        self.clustering_label.setVisible(bool(self.clustering_label.text()))
        self._update_spine_label()

    def _format_summary(self, rows: pd.DataFrame) -> str:
        """Return the totals of `rows` of the dendrites table, or why there are none."""
        project = self.document.project
        if project is None or not project.object_kind.is_spine:
            return "Open an image of dendrites first."
        if self._controller.scene is None:
            return "Tracing the dendrites…"
        if rows.empty:
            return "No dendrite was found. Check the pixel size and the channel, or press Add and click its two ends."
        branch_text = f"{len(rows)} branch{'es' * (len(rows) != 1)}"
        return f"{branch_text}, {rows.length.sum():.1f} µm, {rows.spines.sum():.0f} spines counted."

    def _update_spine_label(self) -> None:
        """Describe the selected spine: its branch, its distance from the root, and the value that colours it."""
        scene = self._controller.scene
        spines = scene.spines[scene.spines.spine == self.navigation.selected_spine] if scene else pd.DataFrame()
        if spines.empty:
            self.spine_label.setText("")
            return
        row = spines.iloc[0].dropna()
        text = f"Spine {row.spine}: "
        text += f"branch {row.branch:.0f}, {row.path_distance:.1f} µm from the root" if "branch" in row else "no branch"
        column = self._controller.colour_column
        if column in row and column not in (NUMBER_COLUMN, "branch", "path_distance"):
            text += f", {column} {row[column]}"
        self.spine_label.setText(f"{text}.")
