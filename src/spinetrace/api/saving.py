"""Saves a project together with its exports, for every function of the Python interface."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from spinetrace.analysis.results import Result
from spinetrace.api.inputs import AnyPath
from spinetrace.core.errors import InputError
from spinetrace.core.messages import Option
from spinetrace.io.exports import RESULT_OUTPUTS, ExportPlan, export_result, plan_optional_export
from spinetrace.io.images import ImageSource, open_image
from spinetrace.io.projects import PROJECT_FORMAT, ProjectSnapshot
from spinetrace.project.project import Project


def check_project_path(project_path: AnyPath | None, output_directory: AnyPath | None) -> None:
    """Check that a new project can be written. Call it before a long run, so that the run fails early.

    Parameters
    ----------
    project_path : path or None
        The option `project`. None is always valid.
    output_directory : path or None
        The option `out`.

    Raises
    ------
    InputError
        If `project_path` exists, is not writable, or conflicts with a path of the exports.
    """
    if project_path is None:
        return
    if os.path.lexists(project_path):
        raise InputError(f"{project_path} exists, and may hold corrections. Give a new name for the project.")
    if output_directory is not None and _has_path_conflict(project_path, output_directory):
        raise InputError(
            t"{Option('project', project_path)} conflicts with an output path in {Option('out', output_directory)}. "
            t"Choose a different project path."
        )
    PROJECT_FORMAT.check_destination(Path(project_path))


def plan_project_export(
    project: Project,
    source: ImageSource | None,
    input_paths: Iterable[Path],
    output_directory: AnyPath | None,
    extra_outputs: str | Iterable[str],
) -> ExportPlan | None:
    """Return the validated export plan for a project that was opened from a file.

    Parameters
    ----------
    project : Project
        Its experiment determines which tables and plots exist.
    source : ImageSource or None
        The project's image, whose files no export may replace.
    input_paths : iterable of Path
        The project's file and any other inputs, which no export may replace.
    output_directory, extra_outputs
        The options `out` and `also`.

    Returns
    -------
    ExportPlan or None
        None if no export is requested.
    """
    image_files = open_image(source).files if source else ()
    has_stimulus = project.state.experiment is not None
    return plan_optional_export(
        output_directory, extra_outputs, [*input_paths, *image_files], has_stimulus=has_stimulus
    )


def save_outputs(
    project: Project, source: ImageSource | None, project_path: AnyPath | None, export_plan: ExportPlan | None
) -> Result:
    """Save a new project file and the exports. If an export fails, the project file is not created.

    Parameters
    ----------
    project : Project
        With no pending jobs.
    source : ImageSource or None
        The image that the project file refers to. None for an array.
    project_path : path or None
        The project file to create, or None for no file.
    export_plan : ExportPlan or None
        The exports to write, or None for no exports.

    Returns
    -------
    Result
        The results that were exported.

    Raises
    ------
    InputError
        If a destination cannot be written. The checks are repeated here, since a file can appear during a long run.
    """
    result = Result(project, source.path.name if source else "")
    check_project_path(project_path, export_plan.destination.directory if export_plan else None)
    with ExitStack() as stack:
        if project_path is not None:
            stack.enter_context(ProjectSnapshot.from_project(project, source).stage_file(Path(project_path)))
        if export_plan:
            export_result(result, export_plan)
    return result


def _has_path_conflict(project_path: AnyPath, output_directory: AnyPath) -> bool:
    """Return whether one path would contain the other. Case is ignored, as on macOS and Windows."""
    project_file = _normalize_path(project_path)
    directory = _normalize_path(output_directory)
    if directory.is_relative_to(project_file):
        return True
    return any(project_file.is_relative_to(directory / name.casefold()) for name in RESULT_OUTPUTS.file_names)


def _normalize_path(path: AnyPath) -> Path:
    return Path(str(Path(path).resolve()).casefold())
