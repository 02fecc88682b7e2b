"""Reads and writes shape prior files."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from spinetrace.core.detection.adaptation import Detector, FineTuningExamples
from spinetrace.core.levelset.group import AnyShapeSpace, GroupSpace
from spinetrace.core.levelset.space import FIRST_MODE, ShapeSpace
from spinetrace.core.models.spine.shape_grid import GRID_ORIGIN
from spinetrace.core.networks.segmenter import Adaptation, Segmenter
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.priors.relative_pose import RelativePose
from spinetrace.core.priors.shapes import PoseStatistics, ShapePrior
from spinetrace.io.archive import ArchiveFormat
from spinetrace.io.headers import PriorHeader
from spinetrace.io.networks import check_network, load_builtin_network, pack_network, unpack_network

PRIOR_FORMAT = ArchiveFormat("prior", 4, PriorHeader)
PRIOR_SUFFIX = ".spineprior"
BUILTIN_PRIOR_PATH = Path(__file__).with_name(f"builtin{PRIOR_SUFFIX}")


@cache
def load_builtin_prior() -> ShapePrior:
    """Return the prior that ships with the package. It is read once per process."""
    return read_prior(BUILTIN_PRIOR_PATH)


def write_prior(prior: ShapePrior, path: Path) -> None:
    """Write a prior file atomically.

    Parameters
    ----------
    prior : ShapePrior
        Written with its fine-tuned networks, if it has any.
    path : Path
        An existing file is replaced only if it is an unmodified prior.
    """
    with PRIOR_FORMAT.stage_file(path, *pack_prior(prior)):
        pass


def read_prior(path: Path) -> ShapePrior:
    """Read a prior file of any format version.

    Parameters
    ----------
    path : Path
        The .spineprior file.

    Raises
    ------
    InputError
        If the file is unreadable or corrupt.
    """
    with PRIOR_FORMAT.open_for_reading(path) as (header, arrays):
        return unpack_prior(header, arrays)


def pack_prior(prior: ShapePrior) -> tuple[dict[str, Any], dict[str, Array]]:
    """Serialize a prior.

    Parameters
    ----------
    prior : ShapePrior
        A network is included only if it is fine-tuned.

    Returns
    -------
    tuple[dict[str, Any], dict[str, ndarray]]
        The entries of `PriorHeader` and the arrays, by stored key.
    """
    header: dict[str, Any] = {
        "classes": prior.class_names,
        "kernel_size": prior.kernel_size,
        "persistence": prior.persistence,
        "habit": None,
        "parts": prior.component_count,
    }
    if statistics := prior.pose_statistics:
        header["habit"] = {
            "zoom": statistics.zoom,
            "turn": statistics.angle_sigma,
            "scaling": statistics.log_scale_sigma,
        }
    arrays = {
        "before": prior.before,
        "after": prior.after,
        "representatives": prior.representatives,
        "classes": prior.classes,
    }
    if prior.times is not None:
        arrays["times"] = prior.times
    spaces = prior.space.components if isinstance(prior.space, GroupSpace) else [prior.space]
    for index, space in enumerate(spaces):
        arrays |= {f"mean{index or ''}": space.mean, f"modes{index or ''}": space.modes}
    if isinstance(prior.space, GroupSpace) and (pose := prior.relative_pose):
        arrays |= {
            "units": prior.space.units,
            "poses": pose.poses,
            "widths": pose.widths,
            "arrangement": pose.arrangement,
        }
    if prior.detector and prior.detector.examples_by_image:
        header["lessons"] = list(prior.detector.examples_by_image)
        for key, examples in prior.detector.examples_by_image.items():
            arrays[f"lessons/{key}"] = np.column_stack(examples).astype(np.float32)
        arrays |= pack_network(prior.detector.network, "detector/")
    if prior.segmenter and (adaptation := prior.segmenter.adaptation):
        header["adaptation"] = adaptation._asdict()
        arrays |= {"readout": adaptation.readout} | pack_network(prior.segmenter.network, "outline/")
    return header, arrays


def unpack_prior(header: PriorHeader, arrays: Mapping[str, Array]) -> ShapePrior:
    """Deserialize a prior. Every shape and index is validated, since compiled kernels have no bounds checks.

    Parameters
    ----------
    header : PriorHeader
        Validated header.
    arrays : Mapping[str, ndarray]
        Arrays by stored key, without the prefix that they have in a project.

    Raises
    ------
    ValueError
        If an array has the wrong shape or is not finite.
    """
    pair_count = len(arrays["before"])
    component_count = header.component_count
    statistics = header.pose_statistics
    if statistics and not (0 < statistics.zoom <= 1 and min(statistics.angle_sigma, statistics.log_scale_sigma) >= 0):
        raise ValueError(f"The pose statistics are out of range: {statistics}.")

    def read_array(name: str, shape: tuple[int, ...], dtype: type = np.float64) -> Array:
        if arrays[name].shape != shape or not arrays[name].size or not np.isfinite(arrays[name]).all():
            raise ValueError(f"The array {name} must be finite and non-empty, with shape {shape}.")
        return np.ascontiguousarray(arrays[name], dtype)

    def unpack_space(suffix: int | str) -> ShapeSpace:
        height, width, mode_count = arrays[f"modes{suffix}"].shape
        grid_shape = (height, width)
        origin = (height // 2, width // 2) if statistics else GRID_ORIGIN
        if min(grid_shape) < 4 or origin[0] >= height or origin[1] >= width:
            raise ValueError(f"The shape grid {grid_shape} is too small.")
        mean = read_array(f"mean{suffix}", grid_shape, np.float32)
        return ShapeSpace(mean, read_array(f"modes{suffix}", (*grid_shape, mode_count), np.float32), origin)

    def unpack_detector() -> Detector:
        if not header.fine_tuning_keys:
            return Detector(load_builtin_network("detector"))
        network = unpack_network(arrays, "detector/")
        column_count = check_network(network, "detector") + 2
        tables = {
            key: read_array(f"lessons/{key}", (len(arrays[f"lessons/{key}"]), column_count))
            for key in header.fine_tuning_keys
        }
        return Detector(
            network,
            {key: FineTuningExamples(table[:, :-2], table[:, -2], table[:, -1] > 0) for key, table in tables.items()},
        )

    def unpack_segmenter() -> Segmenter:
        if not header.adaptation:
            return Segmenter(load_builtin_network("outline"))
        network = unpack_network(arrays, "outline/")
        readout = read_array("readout", (check_network(network, "outline"),))
        return Segmenter(network, Adaptation(readout, **header.adaptation.model_dump()))

    space: AnyShapeSpace = unpack_space("")
    relative_pose = None
    if component_count > 1:
        space = GroupSpace(
            tuple(unpack_space(index or "") for index in range(component_count)),
            read_array("units", (component_count - 1, 4)),
        )
        poses = read_array("poses", (len(arrays["poses"]), 5 * component_count))
        relative_pose = RelativePose(
            poses, read_array("widths", (5 * component_count,)), read_array("arrangement", (component_count, 2))
        )
    mode_count = space.state_size - FIRST_MODE
    return ShapePrior(
        space,
        read_array("before", (pair_count, mode_count)),
        read_array("after", (pair_count, mode_count)),
        np.arange(pair_count)[read_array("representatives", (len(arrays["representatives"]),), np.int64)],
        np.arange(len(header.classes))[read_array("classes", (pair_count,), np.int64)],
        header.classes,
        header.kernel_size,
        header.persistence,
        relative_pose,
        PoseStatistics(statistics.zoom, statistics.angle_sigma, statistics.log_scale_sigma) if statistics else None,
        read_array("times", (pair_count,), np.int64) if "times" in arrays else None,
        unpack_detector() if statistics is None else None,
        unpack_segmenter() if statistics is None else None,
    )
