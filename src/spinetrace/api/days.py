"""The table and the actions of the Days view, for Python and for the command line."""

from pathlib import Path
from typing import get_args

import pandas as pd

from spinetrace.analysis.guided_scoring import build_next_step
from spinetrace.analysis.review_queue import ReviewItem, build_review_queue, find_detector_peaks
from spinetrace.analysis.scoring_step import ScoringStep
from spinetrace.analysis.spines_by_day import SpinesByDay, align_days
from spinetrace.api.project_editor import ProjectEditor
from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import PresenceState
from spinetrace.io.images import ImageSource
from spinetrace.project import edits, segment_edits, turnover_edits
from spinetrace.project.change_builders import require_spines
from spinetrace.project.project import Project


class Days(ProjectEditor):
    """Reviews and corrects the presence and identity of a project's spines across imaging sessions.

    Frames count from 0, and positions are in pixels and slices. Each action is one step for `undo`, and raises
    `InputError` if an argument is invalid. Create an instance with `open`.

    Parameters
    ----------
    project : Project
        Modified in place. Its pending tracking runs first.
    source : ImageSource or None
        The project's image, which a saved project refers to.
    path : Path or None
        The project's file, which no export may replace.
    """

    ACTIONS = (
        *("link", "unlink", "add", "place", "remove", "mark", "confirm", "dismiss", "classify"),
        *("stretch", "unstretch", "gains", "accept"),
    )

    def __init__(self, project: Project, source: ImageSource | None = None, path: Path | None = None) -> None:
        super().__init__(project, source, path)
        self._aligned_days = align_days(project)
        self._spines: SpinesByDay | None = None
        self._step: ScoringStep | None = None

    @property
    def spines(self) -> SpinesByDay:
        """The state of each spine in each frame. Its `table()` has a row per spine and a column per day."""
        self._spines = SpinesByDay.from_result(self.result, self._aligned_days, self._spines)
        return self._spines

    def get_step(self) -> ScoringStep:
        """Return the next step of guided scoring. Change its answers with its methods, and then call `accept`."""
        step = build_next_step(self.spines, self._aligned_days)
        if self._step:
            step.copy_changes(self._step)
        self._step = step
        return step

    def accept(self) -> None:
        """Accept the next step of guided scoring, with any answers that were changed since `get_step`."""
        self.get_step().apply_to(self.project)
        self._step = None

    def list_review_items(self) -> list[ReviewItem]:
        """Return the review queue, in descending order of error probability."""
        return build_review_queue(self.spines, self._aligned_days, find_detector_peaks(self.project))

    def doubts(self) -> pd.DataFrame:
        """Return the review queue as a table, in descending order of error probability.

        Returns
        -------
        pd.DataFrame
            The columns are ``doubt`` (the error probability), ``spine`` (empty for a possibly missed spine), ``since``
            and ``frame`` (the first and last frame concerned), ``y``, ``x`` and ``z`` (in the last frame), and
            ``question``.
        """
        rows = []
        for item in self.list_review_items():
            last_frame = item.frames[-1]
            point = item.candidate_seed or self.project.state.segmentations[item.spine or 0, last_frame]
            position = self.project.series.convert_to_source(last_frame, point.position)
            rows.append((item.error_probability, item.spine, item.frames[0], last_frame, *position.to_yx(), item.text))
        table = pd.DataFrame(rows, columns=["doubt", "spine", "since", "frame", "y", "x", "z", "question"])
        return table.astype({"spine": "Int64", "z": float}).round(2)

    def link(self, spine: int, frame: int, other: int, other_frame: int) -> int:
        """Join two spines into one. If both are present in any one frame, they exchange their later frames instead.

        Parameters
        ----------
        spine, frame : int
            One spine, and a frame in which it is present.
        other, other_frame : int
            The other spine, and a different frame in which it is present.

        Returns
        -------
        int
            The number of the linked spine: that of the one with the earlier frame.
        """
        return turnover_edits.link_spines(self.project, (spine, frame), (other, other_frame))

    def unlink(self, spine: int, frame: int) -> int:
        """Move the later frames of a spine to a new spine, which makes a loss and a gain.

        Parameters
        ----------
        spine : int
            The spine number.
        frame : int
            The first frame of the new spine. The spine must be present in it, and in an earlier frame.

        Returns
        -------
        int
            The new spine's number.
        """
        return turnover_edits.unlink_spine(self.project, spine, frame)

    def add(self, frame: int, y: float, x: float, z: float | None = None) -> int:
        """Add a spine that was not detected. It is then tracked in the other frames.

        Parameters
        ----------
        frame : int
            A frame in which it is present.
        y, x : float
            Its head, in pixels.
        z : float or None
            Its slice, in a z-stack.

        Returns
        -------
        int
            Its number. That is an existing spine's if one was predicted at this position, but not detected.
        """
        return turnover_edits.add_missed_spine(self.project, self._make_seed(frame, y, x, z))

    def place(self, spine: int, frame: int, y: float, x: float, z: float | None = None) -> None:
        """Mark a spine as present at a position in one frame.

        Parameters
        ----------
        spine, frame : int
            The spine number and the frame index.
        y, x : float
            Its head, in pixels.
        z : float or None
            Its slice, in a z-stack.
        """
        turnover_edits.set_spine_position(self.project, spine, self._make_seed(frame, y, x, z))

    def remove(self, spine: int) -> None:
        """Delete a false detection from all frames.

        Parameters
        ----------
        spine : int
            The spine number.
        """
        require_spines(self.project, spine)
        edits.delete_spines(self.project, [spine])

    def mark(self, spine: int, frame: int, what: str) -> None:
        """Fix the presence state of a spine.

        Parameters
        ----------
        spine, frame : int
            The spine number and the frame index.
        what : str
            "present", "absent" or "unobservable" applies to `frame` alone. "new" also makes the spine absent in all
            earlier frames, and "lost" makes it absent from `frame` on.
        """
        states: dict[str, PresenceState] = {state: state for state in get_args(PresenceState)}
        keyword = what.strip().lower()
        if keyword in states:
            turnover_edits.set_spine_state(self.project, spine, frame, states[keyword])
        elif keyword == "new":
            turnover_edits.mark_spine_new(self.project, spine, frame)
        elif keyword == "lost":
            turnover_edits.mark_spine_lost(self.project, spine, frame)
        else:
            raise InputError(f"A spine cannot be marked {what!r}. Choose from: new, lost, {', '.join(states)}.")

    def confirm(self, spine: int, *frames: int) -> None:
        """Fix the tracker's presence states of a spine.

        Parameters
        ----------
        spine : int
            The spine number.
        *frames : int
            The frames to confirm. By default all.
        """
        turnover_edits.confirm_states(self.project, spine, frames or range(len(self.project.series)))

    def dismiss(self, frame: int, y: float, x: float, z: float | None = None) -> None:
        """Remove a possibly missed spine from the review queue.

        Parameters
        ----------
        frame : int
            The candidate's frame.
        y, x : float
            Its position, in pixels.
        z : float or None
            Its slice, in a z-stack.
        """
        turnover_edits.dismiss_candidate(self.project, self._make_seed(frame, y, x, z))

    def classify(self, spine: int, name: str, *frames: int) -> None:
        """Override the morphological class of a spine.

        Parameters
        ----------
        spine : int
            The spine number.
        name : str
            "mushroom", "stubby", "thin", "filopodium", or "auto" for the automatic classification.
        *frames : int
            The frames to classify. By default all.
        """
        selected_frames = frames or range(len(self.project.series))
        class_name = None if name.strip().lower() == "auto" else name
        turnover_edits.set_spine_class(self.project, spine, selected_frames, class_name)

    def stretch(self, dendrite: int, frame: int, y: float, x: float, other_y: float, other_x: float) -> None:
        """Restrict the counts to a dendritic segment.

        Parameters
        ----------
        dendrite : int
            A number for the dendrite. Any segment with that number is replaced.
        frame : int
            The frame of the two ends.
        y, x : float
            One end, in pixels.
        other_y, other_x : float
            The other end, in pixels.
        """
        endpoints = (self._make_seed(frame, y, x, None), self._make_seed(frame, other_y, other_x, None))
        segment_edits.set_stretches(self.project, {dendrite: endpoints})

    def unstretch(self, dendrite: int) -> None:
        """Remove the counting segment of a dendrite.

        Parameters
        ----------
        dendrite : int
            The number that was given to `stretch`.
        """
        segment_edits.remove_stretch(self.project, dendrite)

    def gains(self, what: str) -> None:
        """Record whether every frame was searched for new spines.

        Parameters
        ----------
        what : str
            "sought", so that gains are counted, or "unsought".
        """
        keyword = what.strip().lower()
        if keyword not in ("sought", "unsought"):
            raise InputError(f"gains cannot be {what!r}. Choose from: sought, unsought.")
        edits.set_gains_sought(self.project, keyword == "sought")
