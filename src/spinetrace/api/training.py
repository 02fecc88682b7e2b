"""`train`: learns a prior from masks, their images, and projects."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from spinetrace.api.inputs import AnyPath
from spinetrace.core.detection.adaptation import Detector, FineTuningExamples
from spinetrace.core.errors import InputError
from spinetrace.core.priors.learning import TrainingResult
from spinetrace.core.priors.masks import TrainingMask
from spinetrace.core.settings import TrainingKeywords, TrainingSettings
from spinetrace.core.training import train as training
from spinetrace.io.networks import load_builtin_network
from spinetrace.io.priors import BUILTIN_PRIOR_PATH, PRIOR_FORMAT, load_builtin_prior, write_prior
from spinetrace.io.projects import PROJECT_SUFFIX, open_project
from spinetrace.io.training_images import TrainingImages
from spinetrace.io.training_masks import find_mask_files, read_masks
from spinetrace.project.proposals import MIN_POINT_COUNT, collect_fine_tuning_examples
from spinetrace.project.training_mask_extraction import extract_checked_masks


def train(
    masks: AnyPath | Sequence[Any] | Mapping[str, Sequence[Any]],
    *,
    images: Any = None,
    pixel_size: float | None = None,
    out: AnyPath | None = None,
    **settings: Unpack[TrainingKeywords],
) -> TrainingResult:
    """Learn a prior from masks. Pass the result's `prior` to `track`.

    Parameters
    ----------
    masks : path, array, list of those, or mapping of class name to list
        Files, directories or zips (TIFF, PNG, ImageJ ROIs), or YX or TYX label arrays. A project gives its training
        masks and its drawn or accepted outlines, with their images, and its points adapt the detector.
    images : path, array or list of those, optional
        The images that the masks were drawn on, which adapt the outline network. Files and directories pair with the
        masks by file name; two lists of the same length pair in order. A mask with no image adds only its shape.
    pixel_size : float, optional
        Of the masks and images, in µm. Needed for spines, unless the files have it.
    out : path, optional
        The prior file to write.
    **settings
        Any field of `TrainingSettings`, such as objects or blend.

    Returns
    -------
    TrainingResult
        The prior, with the statistics that its `summary()` reports.

    Raises
    ------
    InputError
        If an argument is invalid, there are too few masks, or `out` cannot be written.
    """
    validated_settings = TrainingSettings.from_mapping(settings)
    builtin_prior = load_builtin_prior()
    entries = _list_sources(masks)
    project_entries = [(name, source) for name, source in entries if _is_project(source)]
    entries = [(name, source) for name, source in entries if not _is_project(source)]
    if (project_entries or images is not None) and validated_settings.objects != "spine":
        raise InputError(
            f"Projects and images adapt the networks for spines, not objects={validated_settings.objects}. Omit them."
        )
    sources = [source for _, source in entries]
    training_images = None if images is None else TrainingImages(images, sources, pixel_size)
    if out is not None:
        mask_files = [file for source in sources if isinstance(source, Path) for file in find_mask_files(source)]
        image_files = training_images.files if training_images else ()
        PRIOR_FORMAT.check_destination(Path(out), [BUILTIN_PRIOR_PATH, *mask_files, *image_files])
    training_masks = read_masks(
        sources, pixel_size, validated_settings.objects, training_images, [name for name, _ in entries]
    )
    examples: dict[str, FineTuningExamples] = {}
    for class_name, path in project_entries:
        project_masks, project_examples = _read_project(path)
        training_masks += [mask.with_class(class_name) if class_name else mask for mask in project_masks]
        examples |= project_examples
    if project_entries and not training_masks:
        result = TrainingResult(builtin_prior, {}, 0.0, None)
    else:
        result = training.train_prior(
            training.align_masks(training_masks, builtin_prior), builtin_prior, validated_settings
        )
    if examples:
        detector = Detector(load_builtin_network("detector"), examples)
        result = replace(result, prior=replace(result.prior, detector=detector))
    if out is not None:
        write_prior(result.prior, Path(out))
    return result


def _list_sources(masks: Any) -> list[tuple[str | None, Any]]:
    """Return each path or array, with its class if `masks` gives one."""
    sources_by_class: Iterable[tuple[Any, Any]] = masks.items() if isinstance(masks, Mapping) else [(None, masks)]
    entries = []
    for key, sources in sources_by_class:
        class_name = None if key is None else str(key)
        is_single_source = isinstance(sources, str | PathLike) or hasattr(sources, "shape")
        for source in [sources] if is_single_source else sources:
            entries.append((class_name, Path(source) if isinstance(source, str | PathLike) else source))
    return entries


def _is_project(source: Any) -> bool:
    return isinstance(source, Path) and source.suffix.lower() == PROJECT_SUFFIX


def _read_project(path: Path) -> tuple[list[TrainingMask], dict[str, FineTuningExamples]]:
    """Return the training masks of the project file at `path`, and its fine-tuning examples for the detector."""
    project, _ = open_project(path)
    try:
        if not project.object_kind.is_spine:
            raise InputError("Its objects are not spines. Leave it out.")
        # A spine's current segmentations take precedence over its stored training masks.
        masks = extract_checked_masks(project.state, project.series, "spine")
        outlined_spines = {mask.spine for mask in masks}
        masks += [
            aligned_mask.mask
            for aligned_mask, is_used in project.training_masks
            if is_used
            and aligned_mask.mask.objects == "spine"
            and aligned_mask.mask.spine not in outlined_spines - {None}
        ]
        masks = [replace(mask, spine=mask.spine and f"{path}:{mask.spine}") for mask in masks]
        if masks and len(project.state.seeds) < MIN_POINT_COUNT:
            return masks, {}
        project.configure(prior=load_builtin_prior())  # features of different detectors cannot be pooled
        return masks, collect_fine_tuning_examples(project.state, project.get_site_detections())
    except InputError as error:
        raise InputError(t"{path.name}: {error.message}") from error
