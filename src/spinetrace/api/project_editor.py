"""The base class of the Python interfaces that correct a saved project: opening, undo, text actions and saving."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, Self

from spinetrace.analysis.results import Result
from spinetrace.api.inputs import AnyPath
from spinetrace.api.saving import check_project_path, plan_project_export, save_outputs
from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import Seed
from spinetrace.io.images import ImageSource
from spinetrace.io.projects import open_project
from spinetrace.project.project import Project

_TEXT_PARAMETERS = ("what", "name")  # all other parameters of the actions are numbers
_FRAME_CACHE_BYTES = 400_000_000  # analysed frames stay cached between actions


class ProjectEditor:
    """Base class of `Days` and `Dendrites`.

    Parameters
    ----------
    project : Project
        Modified in place. Its pending tracking runs first.
    source : ImageSource or None
        The project's image, which a saved project refers to.
    path : Path or None
        The project's file, which no export may replace.
    """

    ACTIONS: ClassVar[tuple[str, ...]] = ()
    """The names of the methods that `do` accepts."""

    def __init__(self, project: Project, source: ImageSource | None = None, path: Path | None = None) -> None:
        self.project = project
        self._source = source
        self._input_paths = [path] if path else []
        project.frame_cache_bytes = _FRAME_CACHE_BYTES
        project.run_pending_jobs()

    @classmethod
    def open(cls, project: AnyPath) -> Self:
        """Open a saved project for review.

        Parameters
        ----------
        project : AnyPath
            The path of the project file, which is never modified. See `save`.

        Returns
        -------
        Self
            The project under review.

        Raises
        ------
        InputError
            If the project or its image cannot be read.
        """
        return cls(*open_project(Path(project)), Path(project))

    @property
    def result(self) -> Result:
        """The measurements and tables, after any pending tracking has run."""
        self.project.run_pending_jobs()
        return Result(self.project, self._source.path.name if self._source else "")

    def undo(self) -> str | None:
        """Revert the last action. Return its description, or None if there is none."""
        return self.project.undo()

    def redo(self) -> str | None:
        """Apply the last undone action again. Return its description, or None if there is none."""
        return self.project.redo()

    def do(self, line: str) -> None:
        """Run an action that is given as text.

        Parameters
        ----------
        line : str
            The method's name and its arguments in order, separated by spaces or commas, such as ``"link 3 0 7 2"``.

        Raises
        ------
        InputError
            If the action is unknown, or its arguments are invalid.
        """
        name, *tokens = line.replace(",", " ").split() or [""]
        if name.lower() not in self.ACTIONS:
            raise InputError(f"There is no action named {name[:30]!r}. Choose from: {', '.join(self.ACTIONS)}.")
        action = getattr(self, name.lower())
        signature = inspect.signature(action)
        try:
            values = _parse_arguments(signature, tokens)
        except (TypeError, ValueError) as error:
            usage = " ".join(signature.parameters).upper()
            raise InputError(f"{line[:60]!r} cannot be read. Write it as: {name} {usage}") from error
        action(*values)

    def save(self, project: AnyPath | None = None, out: AnyPath | None = None, also: str | Iterable[str] = ()) -> None:
        """Save a new project file, the results, or both.

        Parameters
        ----------
        project : AnyPath or None
            The path of the project file to create.
        out : AnyPath or None
            The directory for the results, as `track` writes them.
        also : str or Iterable[str]
            More exports for that directory, as for `track`.

        Raises
        ------
        InputError
            If `project` exists, or a destination cannot be written.
        """
        check_project_path(project, out)
        self.project.run_pending_jobs()
        export_plan = plan_project_export(self.project, self._source, self._input_paths, out, also)
        save_outputs(self.project, self._source, project, export_plan)

    def _make_seed(self, frame: int, y: float, x: float, z: float | None) -> Seed:
        series = self.project.series
        return Seed(frame, series.convert_from_source(frame, series.make_position(y, x, z)))


def _parse_arguments(signature: inspect.Signature, tokens: Iterable[str]) -> list[str | int | float]:
    """Convert `tokens` to the types of an action's parameters. Raise TypeError or ValueError if they do not match."""
    values: list[str | int | float] = []
    for name, argument in signature.bind(*tokens).arguments.items():
        for token in argument if isinstance(argument, tuple) else [argument]:
            if name in _TEXT_PARAMETERS:
                values.append(token)
            elif signature.parameters[name].annotation is int:
                values.append(int(token))
            else:
                values.append(float(token))
    return values
