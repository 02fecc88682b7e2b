"""Merges the detector's proposals with the user's seeds, and derives fine-tuning examples from those seeds."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.spatial import KDTree

from spinetrace.core.detection.adaptation import FineTuningExamples
from spinetrace.core.detection.keyframes import convert_to_um
from spinetrace.core.detection.site_detections import FrameLine, SiteDetections
from spinetrace.core.errors import InputError
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.project import edits
from spinetrace.project.change import Change
from spinetrace.project.change_builders import build_addition_change, build_removal_change
from spinetrace.project.project import Project
from spinetrace.project.state import GAINS_KEY, ProjectState

_DUPLICATE_RADIUS_UM = 0.6  # a proposal this close to an existing spine is that spine
_ANNOTATED_RADIUS_UM = 3.0  # around the seeds. A site beyond it may be on a dendrite that was not annotated
_MIN_EXAMPLE_SCORE = -3.0  # an unmarked site with a lower score is uninformative
MIN_POINT_COUNT = 5
"""The number of seeds on detected sites that fine-tuning requires."""


def apply_proposals(project: Project, detections: SiteDetections, lines: Sequence[FrameLine | None]) -> int:
    """Add and remove proposed seeds to match the sensitivity of the settings, as one undo step.

    Parameters
    ----------
    project : Project
        Modified in place. Spines that the user added, moved, deleted or corrected are preserved.
    detections : SiteDetections
        The detector's sites in the project's series.
    lines : Sequence[FrameLine or None]
        Each selects the dendrite under it. None selects the whole field.

    Returns
    -------
    int
        The number of spines that the detector finds in the selected region.
    """
    state = project.state
    is_in_region = np.any([detections.is_along_line(line) for line in lines], axis=0)
    selected_sites = set(np.flatnonzero(detections.is_spine(project.settings.sensitivity) & is_in_region).tolist())
    sites = _match_seeds_to_sites(detections, state.seeds)
    edited_spines = _get_edited_spines(state)
    change = Change()
    for spine, site in sites.items():
        if is_in_region[site] and site not in selected_sites and spine not in edited_spines:
            change |= build_removal_change(project, spine)
    occupied_sites = {*sites.values(), *_match_seeds_to_sites(detections, state.rejected_seeds).values()}
    new_seeds = [
        seed
        for seed in detections.create_seeds(sorted(selected_sites - occupied_sites))
        if not _has_unmatched_spine(project, seed, sites)
    ]
    change |= build_addition_change(project, dict(zip(project.iter_unused_spine_numbers(), new_seeds, strict=False)))
    if state.seeds and not state.gains_sought:  # the search counts even if it finds no new spine
        change.searches[GAINS_KEY] = True
    project.apply_edit(f"Detected spines at a sensitivity of {project.settings.sensitivity:g}", change)
    return len(selected_sites)


def collect_fine_tuning_examples(state: ProjectState, detections: SiteDetections) -> dict[str, FineTuningExamples]:
    """Label the detector's sites with the user's seeds.

    Parameters
    ----------
    state : ProjectState
        Each seed is a positive example. Deleted proposals and unmarked sites near a seed are negative examples.
    detections : SiteDetections
        The detector's sites in the project's series.

    Returns
    -------
    dict[str, FineTuningExamples]
        One entry, under a digest of the series, so that training twice on a series replaces its examples.

    Raises
    ------
    InputError
        If fewer than `MIN_POINT_COUNT` seeds are on detected sites.
    """
    sites = _match_seeds_to_sites(detections, state.seeds)
    spine_sites = [site for spine, site in sites.items() if spine not in state.exclusions]
    if len(spine_sites) < MIN_POINT_COUNT:
        raise InputError(
            f"The detector needs {MIN_POINT_COUNT} points on heads to learn from, and there are {len(spine_sites)}. "
            "Mark every spine on a stretch of dendrite."
        )
    positions_um = detections.evidence.positions_um[:, 0, 1:]
    is_annotated = KDTree(positions_um[spine_sites]).query(positions_um)[0] < _ANNOTATED_RADIUS_UM
    # Distant sites that were not proposed are negative examples too, or the fit would be free to accept them.
    is_negative_example = (is_annotated | (detections.site_scores < 0)) & (detections.site_scores > _MIN_EXAMPLE_SCORE)
    # Seeds in the first session alone do not label the spines that appear later.
    is_negative_example &= state.gains_sought | detections.evidence.is_detected[:, 0]
    is_negative_example[list(_match_seeds_to_sites(detections, state.rejected_seeds).values())] = True
    is_negative_example[list(sites.values())] = False
    example_sites = np.r_[spine_sites, np.flatnonzero(is_negative_example)]
    series = detections.series_model.series
    digest = hashlib.sha256(np.ascontiguousarray(series.read_frame(0)[series.slice_count // 2])).hexdigest()[:16]
    return {
        digest: FineTuningExamples(
            detections.evidence.features[example_sites],
            detections.site_scores[example_sites],
            np.isin(example_sites, spine_sites),
        )
    }


def _match_seeds_to_sites[Key](detections: SiteDetections, seeds: Mapping[Key, Seed]) -> dict[Key, int]:
    """Return the index of the site under each seed. Seeds on no site are omitted."""
    sites: dict[Key, int] = {}
    series_model = detections.series_model
    series = series_model.series
    for frame in {seed.frame for seed in seeds.values()}:
        frame_keys = [key for key, seed in seeds.items() if seed.frame == frame]
        positions_um = []
        for key in frame_keys:
            position = seeds[key].position
            if series.is_stack and not position.has_depth:
                z_slices = series_model.get_frame(frame).binned.estimate_peak_depth(
                    series.grid.to_grid(position.yx_px), None
                )
                position = Position(z_slices, position.y_px, position.x_px)
            positions_um.append(convert_to_um(series, position))
        sites |= {
            frame_keys[index]: site for index, site in detections.match_sites(frame, np.array(positions_um)).items()
        }
    return sites


def _get_edited_spines(state: ProjectState) -> set[int]:
    """Return the spines that the user seeded, corrected or annotated."""
    return {
        *(spine for spine, seed in state.seeds.items() if not seed.is_proposed),
        *(spine for (spine, _), segmentation in state.segmentations.items() if segmentation.is_fixed),
        *(spine for spine, _ in state.classes),
        *(state.experiment.stimulated if state.experiment else ()),
        *state.exclusions,
        *state.references,
    }


def _has_unmatched_spine(project: Project, seed: Seed, sites: Mapping[int, int]) -> bool:
    """Return whether `seed` is on an existing spine that has no entry in `sites`."""
    if len(sites) == len(project.state.seeds):
        return False
    spine = edits.find_spine_at(project, seed, _DUPLICATE_RADIUS_UM)
    return spine is not None and spine not in sites
