"""Converts the state and the training masks of a project to and from header entries and arrays.

The keys are part of the file format.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any, get_args

import numpy as np

from spinetrace.core.dendrite.tree import MAX_TREE_LENGTH_UM, DendriteTree
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import PresenceState, Seed, Segmentation, SegmentationSource, SliceExtent
from spinetrace.core.measure.experiment import Experiment
from spinetrace.core.models.spine.shape_grid import GRID_SHAPE
from spinetrace.core.networks.outline_inputs import WINDOW_SIDE
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.masks import TrainingMask
from spinetrace.core.tracking.job import MEASURE_ONLY
from spinetrace.core.training.alignment import Pose
from spinetrace.core.training.spines import AlignedMask, TrainingSet
from spinetrace.io.headers import MaskHeader, ProjectHeader, TreeHeader
from spinetrace.io.packed_arrays import pack_patches, pack_table, unpack_patches, unpack_table
from spinetrace.io.stored_measurements import pack_measurements, unpack_diagnostics, unpack_measurement
from spinetrace.project.state import TREE_KEY, ProjectState

# A file stores the index of each value, so the order is part of the format.
_STATES = get_args(PresenceState)
_SOURCES = get_args(SegmentationSource)


def pack_state(state: ProjectState) -> tuple[dict[str, Any], dict[str, Array]]:
    """Serialize the seeds, segmentations and annotations of a project.

    Parameters
    ----------
    state : ProjectState
        Not modified.

    Returns
    -------
    tuple[dict[str, Any], dict[str, ndarray]]
        Entries of `ProjectHeader` and arrays, by stored key. The arrays `outlines/...` have one row per segmentation.
    """
    header: dict[str, Any] = {
        "seeds": [[spine, seed.frame, *seed.position.to_yx()] for spine, seed in state.seeds.items()],
        "proposed": [spine for spine, seed in state.seeds.items() if seed.is_proposed],
        "references": [[spine, seed.frame, *seed.position.to_yx()] for spine, seed in state.references.items()],
        "rejected": [[*key, seed.position.optional_z_slices] for key, seed in state.rejected_seeds.items()],
        "exclusions": list(state.exclusions.items()),
        "shafts": [[frame, [line.tolist() for line in lines]] for frame, lines in state.drawn_shafts.items()],
        "tree": state.tree and {"frame": state.tree.frame, "voxel_size_um": state.tree.voxel_size_um},
        "added_shafts": [[frame, [line.tolist() for line in lines]] for frame, lines in state.added_shafts.items()],
        "landmarks": [[*key, position.y_px, position.x_px] for key, position in state.landmarks.items()],
        "experiment": state.experiment,
        "stretches": [
            [dendrite, [[end.frame, *end.position.to_yx()] for end in ends]]
            for dendrite, ends in state.stretches.items()
        ],
        "given_classes": [[*cell, name] for cell, name in state.classes.items()],
        "searches": state.searches,
        "scored_frames": list(state.scored_frames),
        "pending": list(state.pending),
        "outdated_frames": [
            [spine, sorted(frames)] for (spine, _), frames in state.pending.items() if isinstance(frames, frozenset)
        ],
    }
    keys = []
    numbers = []
    measurement_rows = []
    depth_rows: list[dict[str, float]] = []
    voxel_patches = []
    for cell, segmentation in state.segmentations.items():
        state_index = _STATES.index(segmentation.state)
        source_index = _SOURCES.index(segmentation.source)
        keys.append((*cell, state_index, source_index, segmentation.is_saturated))
        measurement = segmentation.measurement
        volume_px = measurement.unpooled_volume_px if measurement else math.nan
        numbers.append(
            (
                segmentation.y_px,
                segmentation.x_px,
                segmentation.confidence,
                volume_px,
                segmentation.effective_sample_size,
            )
        )
        measurement_rows.append(pack_measurements(segmentation.diagnostics, measurement))
        depth = segmentation.depth
        depth_rows.append(
            {"z": depth.head_z_slices, "first": depth.first_slice, "last": depth.last_slice} if depth else {}
        )
        voxel_patches.append(Patch(0, 0, np.concatenate(depth.voxels)) if depth and depth.voxels is not None else None)

    segmentations = state.segmentations.values()
    arrays: dict[str, Array] = {"outlines/keys": np.array(keys, np.int32), "outlines/numbers": np.array(numbers)}
    arrays |= pack_patches("seeds", [seed.initial_mask for seed in state.seeds.values()], bool)
    arrays |= pack_patches("masks", [segmentation.mask for segmentation in segmentations], bool)
    arrays |= pack_patches("probabilities", [segmentation.probability_map for segmentation in segmentations], np.uint8)
    class_rows = [segmentation.class_probabilities for segmentation in segmentations]
    header["classes"], arrays["outlines/classes"] = pack_table(class_rows)
    header["measures"], arrays["outlines/measures"] = pack_table(measurement_rows)
    header["depths"], arrays["outlines/depths"] = pack_table(depth_rows)
    arrays |= pack_patches("voxels", voxel_patches, bool)
    if state.tree:
        arrays["tree/nodes"] = np.column_stack([state.tree.points_um, state.tree.radii_um])
        arrays["tree/parents"] = state.tree.parent_indices.astype(np.int32)
    return header, arrays


def unpack_state(header: ProjectHeader, arrays: Mapping[str, Array]) -> ProjectState:
    """Deserialize what `pack_state` returned.

    Parameters
    ----------
    header : ProjectHeader
        Validated header of a project file.
    arrays : Mapping[str, ndarray]
        All arrays of that file, by stored key.

    Raises
    ------
    ValueError
        If the header and the arrays are inconsistent.
    """
    state = ProjectState(
        references={spine: Seed(frame, Position.from_yx(y, x, z)) for spine, frame, y, x, z in header.references},
        rejected_seeds={
            (frame, y, x): Seed(frame, Position.from_yx(y, x, z), is_proposed=True)
            for frame, y, x, z in header.rejected
        },
        exclusions=dict(header.exclusions),
        drawn_shafts={frame: tuple(np.reshape(line, (-1, 2)) for line in lines) for frame, lines in header.shafts},
        trees={TREE_KEY: _unpack_tree(header.tree, arrays)} if header.tree else {},
        added_shafts={frame: tuple(map(np.array, lines)) for frame, lines in header.added_shafts},
        landmarks={(number, frame): Position.from_yx(y, x) for number, frame, y, x in header.landmarks},
        experiments={0: Experiment.from_options(**vars(header.experiment))} if header.experiment else {},
        stretches={
            dendrite: tuple(Seed(frame, Position.from_yx(y, x, z)) for frame, y, x, z in ends)
            for dendrite, ends in header.stretches
        },
        classes={(spine, frame): name for spine, frame, name in header.given_classes},
        searches=dict(header.searches),
        scored_frames=dict.fromkeys(header.scored_frames, True),
        pending=dict.fromkeys(header.pending, True),
    )
    state.pending |= {(spine, MEASURE_ONLY): frozenset(frames) for spine, frames in header.outdated_frames}
    proposed_spines = set(header.proposed)
    initial_masks = unpack_patches("seeds", arrays, bool)
    for (spine, frame, y, x, z), initial_mask in zip(header.seeds, initial_masks, strict=True):
        state.seeds[spine] = Seed(frame, Position.from_yx(y, x, z), initial_mask, spine in proposed_spines)
    for key, numbers, mask, voxels, probability_map, class_row, measurement_row, depth_row in zip(
        arrays["outlines/keys"].astype(np.int64, casting="safe").tolist(),
        arrays["outlines/numbers"].astype(float, casting="safe").tolist(),
        unpack_patches("masks", arrays, bool),
        unpack_patches("voxels", arrays, bool),
        unpack_patches("probabilities", arrays, np.uint8),
        unpack_table(header.classes, arrays["outlines/classes"]),
        unpack_table(header.measures, arrays["outlines/measures"]),
        unpack_table(header.depths, arrays["outlines/depths"]),
        strict=True,
    ):
        depth = SliceExtent(depth_row["z"], int(depth_row["first"]), int(depth_row["last"])) if depth_row else None
        if depth and voxels and mask:
            depth = replace(depth, voxels=voxels.values.reshape(len(depth.slices), *mask.values.shape))
        spine, frame, state_index, source_index, is_saturated = key
        y_px, x_px, confidence, volume_px, effective_sample_size = numbers
        state.segmentations[spine, frame] = Segmentation(
            mask,
            _STATES[state_index],
            y_px,
            x_px,
            confidence,
            _SOURCES[source_index],
            effective_sample_size,
            probability_map,
            bool(is_saturated),
            class_row,
            depth,
            unpack_diagnostics(measurement_row),
            unpack_measurement(measurement_row, volume_px),
        )
    return state


def _unpack_tree(header: TreeHeader, arrays: Mapping[str, Array]) -> DendriteTree:
    """Return the stored dendrite tree, or raise ValueError if its arrays are not a forest of finite nodes."""
    parents = arrays["tree/parents"].astype(int, casting="safe").reshape(-1)
    nodes = arrays["tree/nodes"].astype(float, casting="safe").reshape(len(parents), 4)
    if not (np.isfinite(nodes).all() and (parents >= -1).all() and (parents < np.arange(len(parents))).all()):
        raise ValueError("tree/nodes is not finite, or a parent in tree/parents does not precede its child.")
    tree = DendriteTree(nodes[:, :3], nodes[:, 3], parents, header.voxel_size_um, header.frame)
    if tree.length_um > MAX_TREE_LENGTH_UM or not tree.degrees.all():
        raise ValueError(f"The tree is longer than {MAX_TREE_LENGTH_UM} µm, or has a node with no edge.")
    return tree


def pack_training_masks(masks: TrainingSet) -> tuple[list[Any], dict[str, Array]]:
    """Serialize aligned training masks.

    Parameters
    ----------
    masks : TrainingSet
        Each mask, with whether it is used for training.

    Returns
    -------
    tuple[list[Any], dict[str, ndarray]]
        The entries of one `MaskHeader` per mask, and the arrays `training/...`.
    """
    header = [
        {
            "name": aligned_mask.mask.name,
            "frames": len(aligned_mask.mask.frames),
            "pixel_size": aligned_mask.mask.pixel_size,
            "given_class": aligned_mask.mask.class_name,
            "class": aligned_mask.class_name,
            "head": aligned_mask.pose.head.tolist(),
            "angle": aligned_mask.pose.angle,
            "used": is_used,
            "objects": aligned_mask.mask.objects,
            "spine": aligned_mask.mask.spine,
            "window_count": 0 if aligned_mask.mask.windows is None else len(aligned_mask.mask.windows),
        }
        for aligned_mask, is_used in masks
    ]
    frames = [Patch(0, 0, frame) for aligned_mask, _ in masks for frame in aligned_mask.mask.frames]
    distances = np.concatenate(
        [np.empty((0, *GRID_SHAPE), np.float32), *(aligned_mask.distances for aligned_mask, _ in masks)]
    )
    windows = [aligned_mask.mask.windows for aligned_mask, _ in masks if aligned_mask.mask.windows is not None]
    arrays = {"training/distances": distances} | ({"training/windows": np.concatenate(windows)} if windows else {})
    return header, pack_patches("training", frames, np.uint8) | arrays


def unpack_training_masks(header: list[MaskHeader], arrays: Mapping[str, Array]) -> Iterator[tuple[AlignedMask, bool]]:
    """Yield each aligned training mask, with whether it is used for training.

    Parameters
    ----------
    header : list[MaskHeader]
        One entry per mask.
    arrays : Mapping[str, ndarray]
        All arrays of the project file, by stored key.

    Raises
    ------
    ValueError
        If the arrays do not match `header`, or are not finite.
    """
    frames = [patch.values for patch in unpack_patches("training", arrays, np.uint8) if patch]
    frame_counts = [mask_header.frame_count for mask_header in header]
    distances = arrays["training/distances"].reshape(sum(frame_counts), *GRID_SHAPE)
    if len(frames) != len(distances) or not np.isfinite(distances).all():
        raise ValueError("training/distances does not match the training masks, or is not finite.")
    window_counts = [mask_header.window_count for mask_header in header]
    windows = arrays.get("training/windows", np.empty(0)).reshape(sum(window_counts), 4, WINDOW_SIDE, WINDOW_SIDE)
    if not np.isfinite(windows).all():
        raise ValueError("training/windows is not finite.")
    for mask_header, frame_stop, window_stop in zip(
        header, accumulate(frame_counts), accumulate(window_counts), strict=True
    ):
        mask_windows = (
            windows[window_stop - mask_header.window_count : window_stop] if mask_header.window_count else None
        )
        frame_range = slice(frame_stop - mask_header.frame_count, frame_stop)
        mask_frames = [frame if mask_header.objects == "group" else frame > 0 for frame in frames[frame_range]]
        mask = TrainingMask(
            mask_header.name,
            mask_frames,
            mask_header.pixel_size,
            mask_header.given_class,
            mask_header.objects,
            mask_header.spine,
            (),
            mask_windows,
        )
        pose = Pose(np.array(mask_header.head), mask_header.angle, mask_header.inferred_class, 0.0)
        yield AlignedMask(mask, distances[frame_range], mask_header.inferred_class, pose), mask_header.is_used
