"""Controls that choose the dendritic segments to count on, and import segments or marks from a table."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QDoubleSpinBox, QLabel
from superqt.utils import signals_blocked

from spinetrace.analysis.results import Result
from spinetrace.api.agreement import compare
from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.measure.dendritic_segments import SegmentEndpoints
from spinetrace.io.projects import PROJECT_SUFFIX
from spinetrace.io.tables import read_marks, read_stretches
from spinetrace.project import edits, segment_edits
from spinetrace.project.marks import apply_marks, build_mark_segmentations, parse_mark_table
from spinetrace.project.seeding import parse_stretch_table
from spinetrace.ui.days.agreement_dialog import AgreementDialog
from spinetrace.ui.pages.page import TABLE_SUFFIXES, Action, Page
from spinetrace.ui.workspace import Workspace


class SegmentForm(Page):
    """Row of controls for the dendritic segments and the minimum lateral protrusion.

    Parameters
    ----------
    workspace : Workspace
        Supplies the project to edit.
    request_endpoints : Action
        Prompts the user to click both endpoints, and then calls `add_segment`.
    """

    segment_requested = Signal(int)
    """Emitted with the number of the dendrite whose segment is to be displayed."""

    def __init__(self, workspace: Workspace, request_endpoints: Action) -> None:
        super().__init__(workspace)
        self.main_layout.setContentsMargins(0, 0, 0, 0)
        self.choose_button = self.create_button(
            "Choose segment", "Click the two ends of the dendritic segment to count on, on any day.", request_endpoints
        )
        self.more_button = self.create_menu_button(
            "More",
            "Show or remove a dendritic segment. Load segments or marks. Compare two scorers.",
            self._build_menu_actions,
        )
        self.protrusion_box = QDoubleSpinBox()
        self.protrusion_box.setToolTip("On a chosen segment, a spine counts only if it protrudes this far laterally.")
        self.protrusion_box.setRange(0, 3)
        self.protrusion_box.setSingleStep(0.05)
        self.protrusion_box.setSuffix(" µm")
        self.protrusion_box.setKeyboardTracking(False)
        self.protrusion_box.valueChanged.connect(self.notifier.make_slot(self._apply_min_protrusion))
        self.add_row(self.choose_button, QLabel("Protrusion ≥"), self.protrusion_box, self.more_button)
        workspace.document.opened.connect(self._update_protrusion_box)
        workspace.document.changed.connect(self._update_protrusion_box)
        self._update_protrusion_box()

    def add_segment(self, start: Seed, end: Seed) -> None:
        """Trace a dendritic segment in the background, and add it under the next dendrite number.

        Parameters
        ----------
        start, end
            Endpoints on the shaft, each in any frame.
        """
        dendrite = max(self.document.require_project().state.stretches, default=0) + 1
        self._set_segments({dendrite: (start, end)})

    def load_segments(self, path: Path) -> None:
        """Import dendritic segments, and trace them in the background.

        Parameters
        ----------
        path : Path
            Table with the endpoints of each segment.
        """
        self._set_segments(parse_stretch_table(read_stretches(path), self.document.require_project().series))

    def load_marks(self, path: Path) -> None:
        """Replace all spines with manual marks. Asks for confirmation if the project has spines.

        Parameters
        ----------
        path : Path
            Table with the position of each spine in each session.
        """
        project = self.document.require_project()
        marks = parse_mark_table(read_marks(path), project.series)
        question = f"The marks replace the {len(project.spines)} spines that are here. Undo restores those."
        if not project.spines or self.ask_confirmation("Marks", question, "Replace"):
            self._compute_then_edit(
                partial(build_mark_segmentations, project, marks), partial(self.document.apply_edit, apply_marks)
            )

    def compare_with_scorer(self, path: Path) -> None:
        """Compare the open project with another scorer's work in the background, and show the scores in a dialog.

        Parameters
        ----------
        path : Path
            A project or a table of marks of the same image. It is the reference.
        """
        project = self.document.require_project()
        if project.state.pending:
            raise InputError("Tracking is still running. Compare when it ends, or cancel it first.")
        self.notifier.show_status(f"Comparing with {path.name}…")
        self.workspace.background.submit(
            partial(compare, path, Result(project, "the open project")),
            lambda agreement: AgreementDialog(self, agreement, path).show(),
        )

    def _set_segments(self, endpoints_by_dendrite: Mapping[int, SegmentEndpoints]) -> None:
        """Trace the segments in a worker first, so that the edit does not block the GUI thread."""
        compute = partial(segment_edits.trace_stretches, self.document.require_project(), endpoints_by_dendrite)
        self._compute_then_edit(
            compute, lambda _: self.document.apply_edit(segment_edits.set_stretches, endpoints_by_dendrite)
        )

    def _compute_then_edit(self, compute: Callable[[], Any], apply_edit: Callable[[Any], Any]) -> None:
        """Run `compute` in a worker, and pass its result to `apply_edit` if the same project is still open."""
        project = self.document.project

        def on_result(result: Any) -> None:
            if self.document.project is project:
                with self.notifier.catch_input_errors():
                    apply_edit(result)

        self.workspace.background.submit(compute, on_result)

    def _build_menu_actions(self) -> dict[str, Action]:
        actions: dict[str, Action] = {}
        for dendrite in sorted(self.document.require_project().state.stretches):
            actions[f"Show dendrite {dendrite}"] = partial(self.segment_requested.emit, dendrite)
            actions[f"Remove the segment of dendrite {dendrite}"] = partial(
                self.document.apply_edit, segment_edits.remove_stretch, dendrite
            )
        gains_sought = self.document.require_project().state.gains_sought
        title = "Do not count gains" if gains_sought else "Count gains: every new spine is marked"
        actions[title] = partial(self.document.apply_edit, edits.set_gains_sought, not gains_sought)
        if not self.workspace.blinding.alias:  # a file dialog would reveal file names
            actions["Load dendritic segments…"] = self.make_file_chooser(
                "Dendritic segments", TABLE_SUFFIXES, self.load_segments
            )
            actions["Load marks of every day…"] = self.make_file_chooser("Marks", TABLE_SUFFIXES, self.load_marks)
            actions["Compare with another scorer…"] = self.make_file_chooser(
                "Project or marks", (PROJECT_SUFFIX, *TABLE_SUFFIXES), self.compare_with_scorer
            )
        return actions

    def _apply_min_protrusion(self) -> None:
        self.document.configure(settings=replace(self.document.settings, min_protrusion=self.protrusion_box.value()))

    def _update_protrusion_box(self, *_: Any) -> None:
        with signals_blocked(self.protrusion_box):
            self.protrusion_box.setValue(self.document.settings.min_protrusion)
