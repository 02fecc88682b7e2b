"""One step of guided scoring: the spines that it shows, and the user's answers until they are accepted."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import pandas as pd

from spinetrace.core.detection.point_set_registration import AXIS_WEIGHTS
from spinetrace.core.errors import InputError
from spinetrace.core.image.grid import GRID_PITCH_UM
from spinetrace.core.image.segmentation import PresenceState, Seed
from spinetrace.project import scoring_edits
from spinetrace.project.aligned_days import AlignedDays
from spinetrace.project.project import Project
from spinetrace.project.scoring_edits import Observation, SpineAnswer, is_observable
from spinetrace.project.validation import check_position

StepKind = Literal["segment", "carry", "questions", "day", "done"]
"""Choose a segment; track the first day's marks; answer questions; confirm the rest of a day; nothing is left."""
Question = Literal["gain", "loss", "link", "unobservable", ""]
SITE_RADIUS_UM = 1.0
"""A spine that is not present is taken to be at a head this close to its last position."""
_HEAD_RADIUS_UM = 0.5  # a click this close to a present head is on that head


class Progress(NamedTuple):
    """What is left to score.

    Attributes
    ----------
    frame_count : int
        The number of days that are not complete.
    question_count : int
        The number of open questions, on all days. Answers can add or remove later ones.
    uncounted_spines : tuple of int
        The spines that the user added or confirmed, but that are off the segment or protrude too little.
    """

    frame_count: int
    question_count: int
    uncounted_spines: tuple[int, ...]


class ScoringStep:
    """What guided scoring shows next. Its methods change only the step, until `apply_to` edits the project.

    Parameters
    ----------
    kind : StepKind
        What the user is asked to do.
    frame : int
        The day that is scored.
    progress : Progress
        What is left, including this step.
    aligned : AlignedDays
        Maps positions between days.
    suggestions : Sequence[SpineAnswer]
        The suggested answer for every spine that is tracked in `frame`.
    questions : Mapping[int, Question]
        The spines to show, in order, each with the reason. That is empty for a spine that clearly stayed.
    uncounted_reasons : Mapping[int, str]
        By spine, for those that are not counted.
    is_frame_complete : bool
        Whether this is the last step of `frame`.
    """

    def __init__(
        self,
        kind: StepKind,
        frame: int,
        progress: Progress,
        aligned: AlignedDays,
        suggestions: Sequence[SpineAnswer] = (),
        questions: Mapping[int, Question] | None = None,
        uncounted_reasons: Mapping[int, str] | None = None,
        is_frame_complete: bool = False,
    ) -> None:
        self.kind = kind
        self.frame = frame
        self.progress = progress
        self.aligned = aligned
        self.questions = dict(questions or {})
        self.uncounted_reasons = dict(uncounted_reasons or {})
        self.is_frame_complete = is_frame_complete
        self.suggestions = {answer.spine: answer for answer in suggestions}
        self._changes: list[dict[int, SpineAnswer]] = []

    @property
    def answers(self) -> dict[int, SpineAnswer]:
        """The current answer for every spine, by number."""
        return self.suggestions | self._changed_answers

    @property
    def spines(self) -> list[int]:
        """The spines that are shown, and that `apply_to` confirms: those of `questions`, then any that was changed."""
        return list(self.questions | dict.fromkeys(self._changed_answers))

    @property
    def has_changes(self) -> bool:
        """Whether the user has changed an answer."""
        return bool(self._changes)

    def table(self) -> pd.DataFrame:
        """Return a row for each spine that is shown.

        Returns
        -------
        pd.DataFrame
            The columns are ``step`` (its kind), ``spine``, ``question``, ``answer`` (see `describe_answer`), ``since``
            and ``frame`` (the two days), and ``y``, ``x`` and ``z`` in the later one.
        """
        answers = self.answers
        rows = []
        for spine in self.spines:
            answer = answers[spine]
            since = answer.previous.seed.frame if answer.previous else None
            row = self.kind, spine, self.questions.get(spine, ""), describe_answer(answer), since, self.frame
            position = self.aligned.series.convert_to_source(self.frame, answer.current.seed.position)
            rows.append((*row, *position.to_yx()))
        table = pd.DataFrame(rows, columns=["step", "spine", "question", "answer", "since", "frame", "y", "x", "z"])
        return table.astype({"since": "Int64", "z": float}).round(2)

    def reverse_answer(self, spine: int) -> None:
        """Give the opposite answer: two spines for an unsure link, and otherwise absent for present or the reverse.

        Parameters
        ----------
        spine : int
            The spine number. If it becomes present beside a spine that is new on this day, the two are linked.
        """
        answer = self._get_answer(spine)
        if answer.is_split or (self.questions.get(spine) == "link" and describe_answer(answer) == "stayed"):
            self.toggle_split(spine)
        else:
            self.set_state(spine, "absent" if answer.current.state == "present" else "present")

    def set_state(self, spine: int, state: PresenceState, frame: int | None = None) -> None:
        """Set the state of a spine.

        Parameters
        ----------
        spine : int
            The spine number.
        state : PresenceState
            "present", "absent" or "unobservable".
        frame : int, optional
            The earlier of the spine's two days. By default the day that is scored.
        """
        if state not in get_args(PresenceState):
            raise InputError(f"state cannot be {state!r}. Choose from: {', '.join(get_args(PresenceState))}.")
        answer = self._get_answer(spine)
        observation = self._get_observation(answer, self.frame if frame is None else frame)
        is_current = observation is answer.current
        if is_current and state == "present" and observation.state != state and _is_present(answer.previous):
            gains = [other for other in self._list_counted_answers() if describe_answer(other) == "new"]
            if gain := self._find_nearest(observation.seed, gains, SITE_RADIUS_UM):
                self.place_spine(spine, gain.current.seed)
                return
        observation = observation._replace(state=state)
        if is_current:
            self._changes.append({spine: SpineAnswer(spine, answer.previous, observation)})
        else:
            current = answer.current._replace(is_placed=answer.current.is_placed or answer.head_spine is not None)
            self._changes.append({spine: SpineAnswer(spine, observation, current)})

    def toggle_split(self, spine: int) -> None:
        """Declare that `spine` is a different spine on each of its two days, or withdraw that."""
        answer = self._get_answer(spine)
        if not (_is_present(answer.previous) and _is_present(answer.current)):
            raise InputError(f"Spine {spine} is not present on both days, so it cannot be two spines.")
        self._changes.append({spine: answer._replace(is_split=not answer.is_split)})

    def place_spine(self, spine: int, seed: Seed) -> None:
        """Declare that a spine is present at a position. A spine that had that head is then absent.

        Parameters
        ----------
        spine : int
            The spine number.
        seed : Seed
            The head, on either of the spine's two days.
        """
        check_position("The position", f"spine {spine}", seed, self.aligned.series)
        answer = self._get_answer(spine)
        observation = Observation("present", seed, is_placed=True)
        if self._get_observation(answer, seed.frame) is not answer.current:
            losses = [other for other in self._list_counted_answers() if describe_answer(other) == "lost"]
            loss = self._find_nearest(seed, losses, _HEAD_RADIUS_UM)
            if loss and loss.spine != spine and _is_present(answer.current):
                self.place_spine(loss.spine, answer.current.seed)
            else:
                self._changes.append({spine: answer._replace(previous=observation)})
            return
        change = {spine: SpineAnswer(spine, answer.previous, observation)}
        others = [other for other in self.answers.values() if other.spine != spine and _is_present(other.current)]
        if other := self._find_nearest(seed, others, _HEAD_RADIUS_UM):
            if not _is_present(answer.previous):
                raise InputError(f"That is spine {other.spine} already.")
            change[other.spine] = SpineAnswer(other.spine, other.previous, other.current._replace(state="absent"))
            if not other.current.is_placed and spine in self.suggestions:
                change[spine] = SpineAnswer(spine, answer.previous, other.current, other.head_spine or other.spine)
        self._changes.append(change)

    def toggle_head(self, y: float, x: float, z: float | None = None) -> int:
        """Apply a click on the day's image: a present spine there becomes absent, and otherwise one becomes present.

        That is the nearest spine that was expected within 1 µm, or else a new one.

        Parameters
        ----------
        y, x : float
            The head, in pixels of the day that is scored.
        z : float, optional
            Its slice, in a z-stack.

        Returns
        -------
        int
            The spine's number. That of a new spine is provisional.
        """
        if self.kind not in ("questions", "day"):
            raise InputError(f"The step {self.kind!r} has no spines to change.")
        series = self.aligned.series
        seed = Seed(self.frame, series.convert_from_source(self.frame, series.make_position(y, x, z)))
        check_position("The position", "the spine", seed, self.aligned.series)
        present_answers = [answer for answer in self.answers.values() if _is_present(answer.current)]
        if answer := self._find_nearest(seed, present_answers, _HEAD_RADIUS_UM):
            self.set_state(answer.spine, "absent")
            return answer.spine
        missing_answers = [answer for answer in self._list_counted_answers() if not _is_present(answer.current)]
        if answer := self._find_nearest(seed, missing_answers, SITE_RADIUS_UM):
            self.place_spine(answer.spine, seed)
            return answer.spine
        spine = max(self.answers.keys() | self.uncounted_reasons.keys(), default=0) + 1
        earlier_seeds = (self.aligned.transfer_seed(seed, frame) for frame in reversed(range(self.frame)))
        previous = next(
            (Observation("absent", other) for other in earlier_seeds if is_observable(self.aligned, other)), None
        )
        self._changes.append({spine: SpineAnswer(spine, previous, Observation("present", seed, is_placed=True))})
        return spine

    def undo_change(self) -> None:
        """Withdraw the last change to an answer, if there is one."""
        del self._changes[-1:]

    def discard_changes(self) -> None:
        """Withdraw every change to an answer."""
        self._changes = []

    def copy_changes(self, other: ScoringStep) -> None:
        """Copy the changes of `other` if it is this same step, built before the project was last measured."""
        if other._get_identity() == self._get_identity():
            self._changes = other._changes

    def apply_to(self, project: Project) -> None:
        """Accept the step with its current answers, as one undo step.

        Parameters
        ----------
        project : Project
            The project that the step was built from, with no edit since. Modified in place.
        """
        if self.kind == "segment":
            scoring_edits.select_whole_field(project)
        elif self.kind == "carry":
            scoring_edits.carry_marks_forward(project)
        elif self.kind != "done":
            answers = self.answers
            shown_answers = [answers[spine] for spine in self.spines]
            scoring_edits.apply_answers(project, self.aligned, self.frame, shown_answers, self.is_frame_complete)

    @property
    def _changed_answers(self) -> dict[int, SpineAnswer]:
        return {spine: answer for change in self._changes for spine, answer in change.items()}

    def _get_identity(self) -> tuple[object, ...]:
        states = {spine: describe_answer(answer) for spine, answer in self.suggestions.items()}
        return self.kind, self.frame, self.questions, states

    def _get_answer(self, spine: int) -> SpineAnswer:
        if reason := self.uncounted_reasons.get(spine):
            raise InputError(f"Spine {spine} is not counted ({reason}), so it is not scored.")
        if spine not in self.answers:
            raise InputError(f"There is no spine {spine} in this step.")
        return self.answers[spine]

    def _get_observation(self, answer: SpineAnswer, frame: int) -> Observation:
        for observation in (answer.current, answer.previous):
            if observation and observation.seed.frame == frame:
                return observation
        raise InputError(f"This step does not show spine {answer.spine} in frame {frame}.")

    def _list_counted_answers(self) -> list[SpineAnswer]:
        return [answer for spine, answer in self.answers.items() if spine not in self.uncounted_reasons]

    def _find_nearest(self, seed: Seed, answers: Sequence[SpineAnswer], radius_um: float) -> SpineAnswer | None:
        """Return the answer whose spine is nearest to `seed` after registration, if it is within `radius_um`."""
        distances_um = [measure_distance_um(self.aligned, seed, get_reference_seed(answer)) for answer in answers]
        return answers[int(np.argmin(distances_um))] if min(distances_um, default=np.inf) < radius_um else None


def describe_answer(answer: SpineAnswer) -> str:
    """Return "stayed", "new", "lost", "two spines", or else the spine's state on the day that is scored."""
    if answer.is_split:
        return "two spines"
    states = answer.previous.state if answer.previous else "", answer.current.state
    descriptions = {("present", "present"): "stayed", ("absent", "present"): "new", ("present", "absent"): "lost"}
    return descriptions.get(states, answer.current.state)


def get_reference_seed(answer: SpineAnswer) -> Seed:
    """Return the last position at which the spine of `answer` is present, or else where it is expected."""
    if answer.previous and _is_present(answer.previous) and not _is_present(answer.current):
        return answer.previous.seed
    return answer.current.seed


def measure_distance_um(aligned: AlignedDays, first: Seed, second: Seed) -> float:
    """Return the distance between two positions after registration, with depth weighted by the axial resolution.

    Parameters
    ----------
    aligned : AlignedDays
        Maps both to the template.
    first, second : Seed
        Positions in any frames. Depth is ignored unless both have one.
    """
    offset_grid = aligned.map_to_template(first.frame, [first])[0] - aligned.map_to_template(second.frame, [second])[0]
    z_step_um = aligned.series.z_step if first.position.has_depth and second.position.has_depth else 0.0
    return float(np.linalg.norm(offset_grid * [z_step_um, GRID_PITCH_UM, GRID_PITCH_UM] * AXIS_WEIGHTS))


def _is_present(observation: Observation | None) -> bool:
    return observation is not None and observation.state == "present"
