"""Counts the corrections that a scripted user needs to bring each series to a mean Dice of 0.93.

One user always redraws the least confident segmentation, and the correction propagates. The other redraws every
segmentation in frame order, with no retracking.
"""

import numpy as np
from cases import compute_dice, load_cases

from spinetrace.analysis.review import sort_unchecked_by_confidence
from spinetrace.core.image.series import Series
from spinetrace.core.settings import Settings
from spinetrace.io.priors import load_builtin_prior
from spinetrace.project import edits
from spinetrace.project.label_masks import crop_label_masks
from spinetrace.project.project import Project
from spinetrace.project.seeding import parse_seed_table
from spinetrace.project.state import ProjectState

TARGET_DICE = 0.93


def score_segmentations(project: Project, truth):
    """Return the Dice coefficient for each (spine, frame) in `truth`, a mapping to true masks."""

    def score_segmentation(key, true_mask):
        mask = project.state.segmentations[key].mask
        if mask is None:
            return 0.0
        box = mask.merge_mask(true_mask)
        return compute_dice(*(box.crop_image(patch.values, patch.top, patch.left) for patch in (mask, true_mask)))

    return np.array([score_segmentation(key, true_mask) for key, true_mask in truth.items()])


def count_corrections(case, seeds):
    """Return the corrections that reach `TARGET_DICE`: by ascending confidence, and in frame order."""
    series = Series(case.frames, case.pixel_size)
    project = Project(series, Settings(), load_builtin_prior(), ProjectState(parse_seed_table(seeds, series)))
    project.frame_cache_bytes = 10**9
    project.track_all_spines()
    project.run_pending_jobs()
    truth = {
        (spine, frame): mask
        for frame, labels in enumerate(case.labels)
        for spine, mask in crop_label_masks(labels).items()
    }
    initial_scores = score_segmentations(project, truth)
    after_redrawing = initial_scores.mean() + np.concatenate([[0], np.cumsum(1 - initial_scores)]) / len(initial_scores)
    guided_count = 0
    while score_segmentations(project, truth).mean() < TARGET_DICE:
        key = sort_unchecked_by_confidence(project.state)[0]
        edits.redraw_masks(project, {key: truth.get(key)})
        project.run_pending_jobs()
        guided_count += 1
    return guided_count, int(np.argmax(after_redrawing >= TARGET_DICE))


if __name__ == "__main__":
    totals = np.zeros(2, int)
    for name, case, seeds in load_cases(__doc__):
        counts = count_corrections(case, seeds)
        totals += counts
        print(f"{name:12} least confident first {counts[0]:4}   in frame order {counts[1]:4}", flush=True)
    print(f"In all: {totals[0]} against {totals[1]}, a ratio of {totals[0] / totals[1]:.2f}")
