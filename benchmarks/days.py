"""A scripted user scores marked dendrites through guided scoring, and its actions are counted.

    python benchmarks/days.py MARKS PROJECTS [--cases GLOB] [--out DIR]

MARKS has a directory for each dendrite, with a table truth.csv of spine, frame, z, y, x and present. PROJECTS has a
tracked project with the name of each. The user knows the marks, and answers only what each step shows. Every key and
every click is one action: each changed answer, each accepted step, and choosing the segment.
With --out, the scored projects and their tables are saved.
"""

import argparse
from collections import Counter
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from spinetrace import Days, InputError
from spinetrace.analysis.counting import select_counted_rows
from spinetrace.analysis.scoring_step import ScoringStep
from spinetrace.analysis.spines_by_day import align_days
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.settings import Settings
from spinetrace.project.scoring_edits import SpineAnswer

MATCH_RADIUS_UM = 1.2  # from a head to its mark, which is at or beyond the tip
RECOGNITION_RADIUS_UM = 1.5  # the same, for a spine that the user has already identified with that mark
SHAFT_RADIUS_UM = 3.5  # from a mark to the centre line of its dendrite
END_CANDIDATES = slice(0, 160, 16)  # of the shaft points, by distance from an outermost mark


class ScriptedUser:
    """Answers each step of guided scoring from manual marks.

    Parameters
    ----------
    days : Days
        The project to score.
    marks : DataFrame
        The present marks, with the columns spine, frame, z, y and x.

    Attributes
    ----------
    action_counts : Counter
        The number of keys and clicks, by purpose.
    """

    def __init__(self, days: Days, marks: pd.DataFrame):
        self.days = days
        self.series = days.project.series
        limits = np.roll(self.series.shape[1:], -1) - 1
        self.marks = [
            {row.spine: np.clip([row.y, row.x, row.z], 0, limits) for row in marks[marks.frame == frame].itertuples()}
            for frame in range(len(self.series))
        ]
        self.action_counts = Counter()
        self.refused_count = 0
        self.identities = {}  # by frame: the mark of each spine, as last accepted

    def score_all_days(self):
        """Choose the segment, and answer steps until none is left."""
        self.choose_segment()
        while (step := self.days.get_step()).kind != "done":
            self.answer_step(step)
            self.identities[step.frame] = {
                spine: mark
                for spine, mark in self.match_marks(step).items()
                if spine in step.suggestions and not step.answers[spine].is_split
            }
            self.action_counts[f"accept {step.kind}"] += 1
            self.days.accept()

    def choose_segment(self):
        """Count every protrusion, as the marks do, on the shortest piece of shaft that passes the most marks."""
        project = self.days.project
        project.configure(settings=Settings.from_mapping(vars(project.settings) | {"min_protrusion": 0.0}))
        aligned = align_days(project)
        seeds = [self.make_seed(frame, mark) for frame, marks in enumerate(self.marks) for mark in marks]
        positions_px = np.array([aligned.transfer_seed(seed, 0).position.yx_px for seed in seeds])
        tubes = project.series_model.get_frame(0).full_decomposition.shafts.tubes
        points_px = self.series.grid.to_pixels(np.vstack([tube.line for tube in tubes]))
        points_px = points_px[((points_px >= 0) & (points_px <= np.subtract(self.series.plane_shape, 1))).all(1)]
        radius_px = SHAFT_RADIUS_UM / self.series.pixel_size
        outer_indices = np.unravel_index(cdist(positions_px, positions_px).argmax(), (len(seeds),) * 2)
        candidates = [
            points_px[np.hypot(*(points_px - positions_px[index]).T).argsort()[END_CANDIDATES]]
            for index in outer_indices
        ]
        rankings = {}
        for first_end, second_end in product(*candidates):
            try:
                self.days.stretch(1, 0, *first_end, *second_end)
            except InputError:
                continue
            segment = self.days.result.stretches[1]
            distances_px = KDTree(self.series.grid.to_pixels(segment.centre_line_grid)).query(positions_px)[0]
            rankings[*first_end, *second_end] = np.minimum(distances_px, radius_px).sum().round(), segment.length
            self.days.undo()
        self.days.stretch(1, 0, *min(rankings, key=rankings.get))
        self.action_counts["segment"] += 5  # the button, two ends, and a click and a key in the box of the protrusion

    def answer_step(self, step: ScoringStep):
        """Correct each spine that `step` shows. If it shows the day's image, click each mark that has no ring."""
        for spine in list(step.spines):
            self.correct_answer(step, step.answers[spine])
        if not step.is_frame_complete:
            return
        for mark in self.marks[step.frame]:
            if mark not in self.match_marks(step).values():
                self.perform_action("missed spine", step.toggle_head, *self.marks[step.frame][mark])
                added_spine = step.spines[-1] if step.spines else None
                if added_spine and step.answers[added_spine].current.is_placed:
                    self.correct_answer(step, step.answers[added_spine])

    def correct_answer(self, step: ScoringStep, answer: SpineAnswer):
        """Make one spine's answer agree with the marks, with one action."""
        spine = answer.spine
        is_present = answer.current.state == "present"
        was_present = answer.previous is not None and answer.previous.state == "present"
        current_mark = self.match_marks(step).get(spine)
        previous_mark = self.match_previous_marks(step).get(spine)
        if previous_mark in self.marks[step.frame]:
            if not is_present or self.measure_distance_um(answer.current.seed, previous_mark) > RECOGNITION_RADIUS_UM:
                self.perform_action("still there", step.place_spine, spine, self.make_seed(step.frame, previous_mark))
        elif is_present and current_mark is None:
            self.perform_action("not there" if was_present else "no spine", step.set_state, spine, "absent")
        elif is_present and was_present and not answer.is_split:
            self.perform_action("two spines", step.toggle_split, spine)

    def perform_action(self, purpose, action, *arguments):
        """Count and run one action. The window reports one that is refused, and the user continues."""
        self.action_counts[purpose] += 1
        try:
            action(*arguments)
        except InputError:
            self.refused_count += 1

    def match_previous_marks(self, step: ScoringStep):
        """Return the mark of each spine that is present on the day before `step`, by spine."""
        seeds = {
            spine: answer.previous.seed
            for spine, answer in step.answers.items()
            if answer.previous and answer.previous.state == "present" and answer.previous.seed.frame == step.frame - 1
        }
        known_marks = self.identities.get(step.frame - 1, {})
        return self.extend_matches(step, known_marks, seeds, step.frame - 1, RECOGNITION_RADIUS_UM)

    def match_marks(self, step: ScoringStep):
        """Return the mark of each spine that is present in `step`, by spine. A spine keeps its mark if it can."""
        seeds = {
            spine: answer.current.seed for spine, answer in step.answers.items() if answer.current.state == "present"
        }
        known_marks = {
            spine: mark
            for spine, mark in self.match_previous_marks(step).items()
            if spine in seeds
            and mark in self.marks[step.frame]
            and self.measure_distance_um(seeds[spine], mark) <= RECOGNITION_RADIUS_UM
        }
        for spine, mark in self.identities.get(step.frame, {}).items():
            if spine not in known_marks and mark not in known_marks.values():
                known_marks[spine] = mark
        return self.extend_matches(step, known_marks, seeds, step.frame, MATCH_RADIUS_UM)

    def extend_matches(self, step: ScoringStep, known_marks, seeds, frame, radius_um):
        """Return `known_marks` for the spines of `seeds`, with the other counted ones assigned to the free marks."""
        matches = {spine: mark for spine, mark in known_marks.items() if spine in seeds}
        spines = [spine for spine in seeds if spine not in matches and spine not in step.uncounted_reasons]
        marks = [mark for mark in self.marks[frame] if mark not in matches.values()]
        distances_um = [self.measure_distance_um(seeds[spine], mark) for spine in spines for mark in marks]
        distances_um = np.reshape(distances_um, (len(spines), len(marks)))
        is_near = distances_um <= radius_um
        pairs = zip(*linear_sum_assignment(np.where(is_near, distances_um, 10)), strict=True)
        return matches | {spines[row]: marks[column] for row, column in pairs if is_near[row, column]}

    def measure_distance_um(self, seed: Seed, mark):
        """Return the lateral distance from `seed` to the mark number `mark` in the same frame."""
        y, x, _ = self.marks[seed.frame][mark]
        return ((seed.position.y_px - y) ** 2 + (seed.position.x_px - x) ** 2) ** 0.5 * self.series.pixel_size

    def make_seed(self, frame, mark):
        """Return a click on the mark number `mark` in `frame`."""
        return Seed(frame, self.series.make_position(*self.marks[frame][mark].tolist()))


def list_events(table: pd.DataFrame):
    """Return (events, 5): the earlier frame, the later frame, whether it is a gain, and the y and x of its head."""
    events = []
    for _, rows in table[table.state.isin(["present", "absent"])].sort_values("frame").groupby("spine"):
        for before, after in pairwise(rows.itertuples()):
            if before.state != after.state:
                head = after if after.state == "present" else before
                events.append((before.frame, after.frame, head is after, head.y, head.x))
    return np.reshape(events, (-1, 5))


def count_matched_events(days: Days, marks: pd.DataFrame):
    """Return the numbers of matched, counted and marked events. A match has the same kind, interval and position."""
    series = days.project.series
    cells = pd.MultiIndex.from_product([marks.spine.unique(), range(len(series))], names=["spine", "frame"])
    marked_table = marks.assign(state="present").set_index(["spine", "frame"]).reindex(cells)
    marked = list_events(marked_table.fillna({"state": "absent"}).reset_index())
    counted = list_events(select_counted_rows(days.result.measurements))
    is_mismatch = cdist(marked[:, 3:], counted[:, 3:]) * series.pixel_size > MATCH_RADIUS_UM
    is_mismatch |= marked[:, None, 2] != counted[:, 2]
    is_mismatch |= (marked[:, None, 1] <= counted[:, 0]) | (marked[:, None, 1] > counted[:, 1])
    return int((~is_mismatch[linear_sum_assignment(is_mismatch)]).sum()), len(counted), len(marked)


def format_totals(totals: Counter):
    """Return one line with the event F1, and the actions for each mark."""
    f1_score = 2 * totals["matched"] / (totals["counted"] + totals["marked"])
    return f"event F1 {f1_score:.3f}, {totals['actions'] / totals['marks']:.3f} actions for each mark, {dict(totals)}"


def main():
    """Score the cases that the command line selects, and print each one's totals and the pooled totals."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("marks", type=Path)
    parser.add_argument("projects", type=Path)
    parser.add_argument("--cases", default="*", help="glob over the names of the dendrites")
    parser.add_argument("--out", type=Path, help="output directory for the scored projects and their tables")
    options = parser.parse_args()
    pooled_totals = Counter()
    for directory in sorted(options.marks.glob(options.cases)):
        marks = pd.read_csv(directory / "truth.csv").query("spine > 0 and present == 1")
        days = Days.open(options.projects / f"{directory.name}.spinetrace")
        user = ScriptedUser(days, marks)
        user.score_all_days()
        totals = Counter(dict(zip(("matched", "counted", "marked"), count_matched_events(days, marks), strict=True)))
        totals.update(marks=len(marks), actions=user.action_counts.total(), refused=user.refused_count)
        totals.update(user.action_counts)
        print(f"{directory.name}: {format_totals(totals)}", flush=True)
        pooled_totals += totals
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
            days.save(options.out / f"{directory.name}.spinetrace", out=options.out / directory.name)
    print(f"pooled: {format_totals(pooled_totals)}")


if __name__ == "__main__":
    main()
