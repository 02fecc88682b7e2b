"""The controls of guided scoring: what is asked, what is left, and the button that accepts a step."""

from collections.abc import Callable
from functools import partial

from qtpy.QtCore import Signal

from spinetrace.analysis.scoring_step import ScoringStep
from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import Seed
from spinetrace.ui.days.panel_container import PanelContainer
from spinetrace.ui.days.view_model import DaysViewModel
from spinetrace.ui.pages.page import Action, Page
from spinetrace.ui.workspace import Workspace

_MAX_LISTED_SPINES = 8
_CARD_HELP = (
    "Shift-click a spine's crop to move its head there.\n"
    "Point at it and press O if you cannot tell, or U if it is two different spines."
)
_IMAGE_HELP = "Scroll to zoom, and drag to pan. Grey rings are not counted. Pink bars are the ends of the segment."
_INSTRUCTIONS = {
    "segment": "Press Choose segment, and click the shaft at each end of the part to count.",
    "carry": "Only the first day is marked. Track its spines through the later days, and then check each day.",
    "questions": "Is each caption right? If not, press its number, or click the day that is wrong: that adds the "
    f"spine at your click, or removes it.\n\n{_CARD_HELP}",
    "first day": "Click each thumbnail that is no spine. In the image, click the head of each spine that has no ring."
    f"\n\n{_IMAGE_HELP}",
    "day": "The thumbnails show the spines that stayed. Click a day on which one is not there. In this day's image, "
    f"click the head of each spine that has no solid ring.\n\n{_IMAGE_HELP}\n\n{_CARD_HELP}",
    "done": "You have checked every counted gain and loss, and searched every day. The figure is under Plots.",
}
_BUTTON_TEXTS = {"segment": "Choose segment", "carry": "Track these spines"}


class ScoringForm(Page):
    """Steps through guided scoring. It owns the answers to the current step until the user accepts them.

    Parameters
    ----------
    workspace : Workspace
        Supplies the project.
    view_model : DaysViewModel
        Supplies the next step.
    panel_container : PanelContainer
        Its `scoring_view` shows the step.
    request_endpoints : Action
        Prompts the user to click both ends of a dendritic segment.

    Attributes
    ----------
    step
        The latest step, or None if there is none. It can lag behind the project while a worker runs.
    """

    step_changed = Signal()

    def __init__(
        self,
        workspace: Workspace,
        view_model: DaysViewModel,
        panel_container: PanelContainer,
        request_endpoints: Action,
    ) -> None:
        super().__init__(workspace)
        self._view_model = view_model
        self._panel_container = panel_container
        self._request_endpoints = request_endpoints
        self.view = panel_container.scoring_view
        self.step: ScoringStep | None = None
        self.main_layout.setContentsMargins(0, 0, 0, 0)
        self.title_label = self.add_label()
        self.title_label.setStyleSheet("font-weight: bold")
        self.instruction_label = self.add_label()
        self.main_layout.addStretch(1)
        self.progress_label = self.add_label()
        self.accept_button = self.create_primary_button(
            "", "Confirm what is shown, and go to the next step. Ctrl-Z returns to this one.", self.complete_step
        )
        self.whole_field_button = self.create_button(
            "Score the whole field instead", "Count the spines of every dendrite, with no segment.", self.accept_step
        )
        self.add_row(self.accept_button)
        self.add_row(self.whole_field_button)
        self.view.clicked.connect(lambda *click: self.notifier.make_slot(partial(self._on_click, *click))())
        key_actions: dict[str, Action] = {
            "Return": self.complete_step,
            "Enter": self.complete_step,
            "Ctrl+Z": self._undo_answer,
            "Ctrl+Shift+Z": self.document.redo,
            "W": panel_container.show_overview,
            "H": panel_container.markers_checkbox.toggle,
            "PgUp": partial(panel_container.shift_slice_range, -1),
            "PgDown": partial(panel_container.shift_slice_range, 1),
            "O": partial(self._change_hovered_spine, partial(ScoringStep.set_state, state="unobservable")),
            "U": partial(self._change_hovered_spine, ScoringStep.toggle_split),
        }
        key_actions |= {str(index + 1): partial(self._reverse_answer, index) for index in range(9)}
        self.view.key_handlers |= {key: self.notifier.make_slot(action) for key, action in key_actions.items()}
        self.update_step()

    @property
    def is_up_to_date(self) -> bool:
        """Whether the view model's step was built from the project as it is now."""
        overview = self._view_model.overview
        project = self.document.project
        return bool(
            overview
            and overview.step
            and project
            and (overview.table.result.state, overview.table.result.settings) == (project.state, project.settings)
        )

    def complete_step(self) -> None:
        """Ask for the segment's ends if the step is to choose them, and otherwise accept the step."""
        if self.step and self.step.kind == "segment":
            self._request_endpoints()
        else:
            self.accept_step()

    def accept_step(self) -> None:
        """Apply the answers that are shown. Nothing happens until the step and all its images are on the screen."""
        if self.step and self.is_up_to_date and self.view.has_all_images():
            self.document.apply_edit(self.step.apply_to)
            self.step.discard_changes()
            self.update_step()

    def update_step(self) -> None:
        """Show the view model's step if it is up to date, keeping the answers if it is still the same step."""
        overview = self._view_model.overview
        step = overview.step if overview and self.is_up_to_date else None
        if step and self.step:
            step.copy_changes(self.step)
            if step.frame != self.step.frame:
                self.view.reset_zoom()
        self.step = step or (self.step if overview else None)
        self.view.step = step if step and step.kind in ("questions", "day") else None
        self.view.update()
        self.accept_button.setEnabled(step is not None)
        self.accept_button.setVisible(self.step is not None and self.step.kind != "done")
        self.whole_field_button.setVisible(self.step is not None and self.step.kind == "segment")
        texts = self._format_texts(self.step) if self.step else ("", "", "")
        for label, text in zip((self.title_label, self.instruction_label, self.progress_label), texts, strict=True):
            label.setText(text)
        self.accept_button.setText(f"{_BUTTON_TEXTS.get(self.step.kind if self.step else '', 'Accept')} (Enter)")
        self.step_changed.emit()

    def _format_texts(self, step: ScoringStep) -> tuple[str, str, str]:
        """Return the title, the instruction and the progress of `step`."""
        day_title = self._panel_container.panels.titles[step.frame]
        titles = {
            "segment": "Choose the dendritic segment",
            "carry": "Carry the marks forward",
            "questions": f"{day_title}: {'gains, losses and unsure spines' if step.frame else 'unsure spines'}",
            "day": f"{day_title}: {'spines that stayed, and missed ones' if step.frame else 'confirm the spines'}",
            "done": "Done",
        }
        progress = f"Days left: {step.progress.frame_count} of {len(step.aligned.series)}."
        if not self.workspace.blinding.alias:  # the number of events would bias a blind reviewer
            progress += f" Questions left: {step.progress.question_count}."
        instruction = _INSTRUCTIONS["first day" if (step.kind, step.frame) == ("day", 0) else step.kind]
        if step.kind not in ("questions", "day"):
            progress = ""
        if step.kind != "segment" and (spines := step.progress.uncounted_spines):
            spine_list = ", ".join(map(str, spines[:_MAX_LISTED_SPINES])) + "…" * (len(spines) > _MAX_LISTED_SPINES)
            progress += f"\nYou marked these spines, but they are off the segment or protrude too little: {spine_list}."
        return titles[step.kind], instruction, progress.strip()

    def _on_click(self, seed: Seed, spine: int | None, is_shift_down: bool) -> None:
        """Reverse the state of the clicked spine on the clicked day, or with Shift move its head."""
        if (step := self.view.step) is None:
            return
        if spine is None:
            if seed.frame != step.frame:
                raise InputError(f"Click in the image of {self._panel_container.panels.titles[step.frame]}.")
            step.toggle_head(*step.aligned.series.convert_to_source(seed.frame, seed.position).to_yx())
        else:
            answer = step.answers[spine]
            observation = answer.current if seed.frame == step.frame else answer.previous
            if observation and observation.state == "present" and not is_shift_down:
                step.set_state(spine, "absent", seed.frame)
            else:
                step.place_spine(spine, seed)
        self.view.update()

    def _reverse_answer(self, index: int) -> None:
        step = self.view.step
        if step and step.kind == "questions" and index < len(step.spines):
            step.reverse_answer(step.spines[index])
            self.view.update()

    def _change_hovered_spine(self, change: Callable[[ScoringStep, int], None]) -> None:
        if self.view.step is None or self.view.hovered_spine is None:
            raise InputError("Point at a spine's two days first, and then press the key.")
        change(self.view.step, self.view.hovered_spine)
        self.view.update()

    def _undo_answer(self) -> None:
        """Withdraw the last change to this step, or if there is none undo the project's last edit."""
        if self.view.step and self.view.step.has_changes:
            self.view.step.undo_change()
            self.view.update()
        else:
            self.document.undo()
