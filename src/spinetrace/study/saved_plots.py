"""Saves any of the window's plots to a file, from a result, a project or a study's directory."""

from pathlib import Path

from spinetrace.analysis.results import Result
from spinetrace.api.inputs import AnyPath
from spinetrace.core.errors import InputError
from spinetrace.core.messages import Option
from spinetrace.io.figure_files import save_figure
from spinetrace.io.projects import open_project
from spinetrace.plotting.photometry_plot import make_photometry_plot
from spinetrace.plotting.plots import make_plot
from spinetrace.project.project import Project
from spinetrace.study.combined import read_plotted_tables
from spinetrace.study.group_plots import make_group_plot
from spinetrace.study.manifest import MANIFEST
from spinetrace.study.running import is_outdated


def save_plot(source: Result | AnyPath, name: str, out: AnyPath, *, spine: int | None = None, frame: int = 0) -> None:
    """Save one plot as SVG, PDF or PNG.

    Parameters
    ----------
    source : Result or path
        A result of `track`, a project file, or the output directory of `batch`.
    name : str
        Such as figure, change, any column of the measurements, or channel1_dff. For a study, groups or one of its
        panels.
    out : path
        The file to write. Its suffix selects the format.
    spine : int, optional
        The spine to highlight.
    frame : int
        For the plot summed, which shows the pixels that were summed for `spine`.

    Raises
    ------
    InputError
        If there is no plot of that name (the message lists the valid ones), or a study's tables are outdated.
    """
    if not isinstance(source, Result):
        if Path(source).is_dir():
            return _save_study_plot(source, name, Path(out))
        project, _ = open_project(Path(source))
        project.run_pending_jobs()
        source = Result(project)
    if name == "summed":
        project = Project(source.series, source.settings, source.prior, source.state)
        return save_figure(make_photometry_plot(project, spine, frame), Path(out))
    return save_figure(make_plot(name, source, spine), Path(out))


def _save_study_plot(source: AnyPath, name: str, output_path: Path) -> None:
    """Save a group plot from the tables in the directory `source`."""
    study_directory = Path(source)
    if not (study_directory / MANIFEST).exists():
        raise InputError(t"{source} holds no study. For one series, give the file that {Option('project')} saved.")
    if is_outdated(study_directory):
        raise InputError(f"There are corrections that the tables lack. Run: spinetrace batch --out {source}")
    save_figure(make_group_plot(read_plotted_tables(study_directory), name), output_path)
