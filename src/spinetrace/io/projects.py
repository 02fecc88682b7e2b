"""Project files, which hold everything about a project except the image's pixels."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.image.metadata import Metadata
from spinetrace.core.image.series import Series
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import Settings
from spinetrace.core.tracking.job import ALL_FRAMES, MEASURE_ONLY
from spinetrace.core.training.spines import TrainingSet
from spinetrace.io.archive import ArchiveFormat
from spinetrace.io.headers import ImageHeader, ProjectHeader
from spinetrace.io.images import ImageSource, open_image
from spinetrace.io.priors import pack_prior, unpack_prior
from spinetrace.io.stored_corrections import pack_corrections, unpack_corrections
from spinetrace.io.stored_state import pack_state, pack_training_masks, unpack_state, unpack_training_masks
from spinetrace.project.project import Project
from spinetrace.project.state import ProjectState

PROJECT_FORMAT = ArchiveFormat("project", 5, ProjectHeader, is_edited_in_place=True)
PROJECT_SUFFIX = ".spinetrace"
_MAX_HASHED_PIXELS = 100_000_000  # limits the time to fingerprint a long series


class ImageUnavailableError(InputError):
    """The project file is valid, but its image is missing or has different pixels."""


@dataclass(frozen=True)
class ProjectSnapshot:
    """Copy of a project that another thread can write while editing continues.

    Apart from `source`, which is None if the image is not from a file, the attributes are those of `Project`.
    """

    series: Series
    source: ImageSource | None
    settings: Settings
    prior: ShapePrior
    state: ProjectState
    edit_log: Sequence[tuple[str, str]]
    training_masks: TrainingSet

    @classmethod
    def from_project(cls, project: Project, source: ImageSource | None) -> ProjectSnapshot:
        """Take a snapshot, on the thread that edits the project.

        Parameters
        ----------
        project : Project
            Its state and its log are copied. The other attributes are immutable, and are shared.
        source : ImageSource or None
            The image's files and read options. None for an array.
        """
        return cls(
            project.series,
            source,
            project.settings,
            project.prior,
            project.state.copy(),
            list(project.log),
            project.training_masks,
        )

    def write_file(self, path: Path) -> None:
        """Write the project atomically.

        Parameters
        ----------
        path : Path
            The project file. An existing one is replaced only if it is an unmodified project.
        """
        with self.stage_file(path):
            pass

    def stage_file(self, path: Path) -> AbstractContextManager[None]:
        """Return a context manager that writes a temporary file, and commits it if its block succeeds.

        Parameters
        ----------
        path : Path
            The project file. The image's relative path is stored relative to its directory.
        """
        prior_header, prior_arrays = pack_prior(self.prior)
        training_header, training_arrays = pack_training_masks(self.training_masks)
        state_header, state_arrays = pack_state(self.state)
        header = {
            "image": _build_image_header(self.series, self.source, path),
            "settings": vars(self.settings),
            "prior": prior_header,
            "log": self.edit_log,
            "training": training_header,
            **state_header,
        }
        arrays = {f"prior/{name}": array for name, array in prior_arrays.items()}
        return PROJECT_FORMAT.stage_file(path, header, arrays | state_arrays | training_arrays)


def _build_image_header(series: Series, source: ImageSource | None, project_path: Path) -> dict[str, Any]:
    """Return the entries of `ImageHeader`, by stored key."""
    additional_paths = []
    if source:
        additional_paths = [
            _get_relative_path(path, source.path.parent) or str(path) for path in source.additional_paths
        ]
    return {
        "path": source and str(source.path.resolve()),
        "relative_path": source and _get_relative_path(source.path, project_path.resolve().parent),
        "axes": source and source.axes,
        "channel": source and source.channel,
        "stage_position": source and source.stage_position,
        "fingerprint": get_fingerprint(series),
        "pixel_size": series.pixel_sizes,
        "z_step": series.given_z_step,
        "more": additional_paths,
        "times": None if series.times is None else series.times.tolist(),
        "metadata": series.metadata.to_options(),
        "corrections": pack_corrections(series.corrector),
    }


def open_project(path: Path, image: Path | Any | None = None) -> tuple[Project, ImageSource | None]:
    """Read a project file, and open its image.

    Parameters
    ----------
    path : Path
        The project file.
    image : Path or Any or None
        The image's current path, or its frames as an array. None searches the stored paths.

    Returns
    -------
    tuple[Project, ImageSource or None]
        The project, and the source of its image, which is None for an array.

    Raises
    ------
    ImageUnavailableError
        If no candidate image has the stored fingerprint.
    InputError
        If the project file is unreadable or corrupt.
    """
    with PROJECT_FORMAT.open_for_reading(path) as (header, arrays):
        prior = unpack_prior(header.prior, {name.removeprefix("prior/"): array for name, array in arrays.items()})
        state = unpack_state(header, arrays)
        settings = Settings.from_mapping(header.settings)
        training_masks = tuple(unpack_training_masks(header.training, arrays))
    frames, other_channels, source, image_metadata = _find_image(path, header.image, image)
    with PROJECT_FORMAT.translate_read_errors(path):
        image_header = header.image
        metadata = image_header.parse_metadata() or image_metadata
        series = Series(
            frames,
            image_header.pixel_size,
            image_header.times,
            prior.zoom,
            image_header.z_step,
            other_channels,
            metadata,
            *unpack_corrections(image_header.corrections, np.shape(frames)),
        )
        _check_indices(state, series)
        project = Project(series, settings, prior, state, header.log)
    project.training_masks = training_masks
    return project, source


def _find_image(
    path: Path, image_header: ImageHeader, image: Any
) -> tuple[Any, Mapping[int, Any], ImageSource | None, Metadata | None]:
    """Return the frames, other channels, source and metadata of the image with the stored fingerprint."""
    if image is not None:
        candidates = [image]
    else:
        absolute_paths = [Path(image_header.path)] if image_header.path else []
        names = image_header.relative_path, *(image_path.name for image_path in absolute_paths)
        relative_candidates = [base.parent / name for base in (path, path.resolve()) for name in names if name]
        candidates = [
            candidate for candidate in dict.fromkeys(relative_candidates + absolute_paths) if candidate.exists()
        ]
    for is_legacy, candidate in product((False, True), candidates):
        frames = candidate
        other_channels = {}
        source = None
        metadata = None
        with suppress(InputError):
            if isinstance(candidate, Path):
                additional_paths = tuple(candidate.parent / name for name in image_header.additional_paths)
                source = ImageSource(
                    candidate,
                    image_header.axes,
                    image_header.channel,
                    additional_paths,
                    image_header.stage_position,
                    is_legacy,
                )
                opened_image = open_image(source)
                frames = opened_image.frames
                other_channels = opened_image.other_channels
                metadata = opened_image.metadata
            if _compute_fingerprint(frames) == image_header.fingerprint:
                return frames, other_channels, source, metadata
    if not candidates:
        raise ImageUnavailableError(
            f"The image of {path.name} is not at {image_header.path or 'any known path'}. Give its current path."
        )
    name = candidates[0] if isinstance(candidates[0], Path) else "That layer"
    raise ImageUnavailableError(f"{name} is not the image that {path.name} was made from. Choose the original.")


def _check_indices(state: ProjectState, series: Series) -> None:
    """Raise ValueError if `state` refers to a spine or a frame that does not exist."""
    keys = [
        *state.segmentations,
        *((spine, 0 if frame in (ALL_FRAMES, MEASURE_ONLY) else frame) for spine, frame in state.pending),
    ]
    frames = [frame for _, frame in (*keys, *state.landmarks, *state.classes)]
    frames += state.scored_frames
    frames += [end.frame for ends in state.stretches.values() for end in ends]
    frames += [
        *state.drawn_shafts,
        *state.added_shafts,
        *(tree.frame for tree in state.trees.values()),
        *(seed.frame for seed in (*state.seeds.values(), *state.rejected_seeds.values())),
    ]
    keys += [(spine, reference.frame) for spine, reference in state.references.items()]
    frames += [reference.frame for reference in state.references.values()]
    if not all(spine in state.seeds for spine, _ in keys):
        raise ValueError("The project refers to a spine that has no seed.")
    if not all(0 <= frame < len(series) for frame in frames):
        raise ValueError(f"The project refers to a frame outside 0 to {len(series) - 1}.")


@lru_cache(2)
def get_fingerprint(series: Series) -> str:
    """Return the cached fingerprint of `series`, so that repeated saves do not read the image."""
    return _compute_fingerprint(series.frames)


def _compute_fingerprint(frames: Any) -> str:
    """Return the SHA-256 digest of the shape and pixels. A long series is sampled at evenly spaced frames."""
    frames = frames if len(np.shape(frames)) > 2 else np.asarray(frames)[None]
    shape = tuple(map(int, np.shape(frames)))
    digest = hashlib.sha256(repr(shape).encode())
    max_frame_count = max(_MAX_HASHED_PIXELS // math.prod(shape[1:]), 2)
    for frame in np.linspace(0, shape[0] - 1, min(shape[0], max_frame_count)).round():
        digest.update(np.ascontiguousarray(frames[int(frame)], "<f4").data)
    return digest.hexdigest()


def _get_relative_path(path: Path, directory: Path) -> str | None:
    """Return `path` relative to `directory` in POSIX form, or None if they are on different drives."""
    path = path.resolve()
    directory = directory.resolve()
    return Path(os.path.relpath(path, directory)).as_posix() if path.anchor == directory.anchor else None
