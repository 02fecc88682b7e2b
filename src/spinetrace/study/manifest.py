"""The file study.json, which records the design and which directory belongs to which row of the sheet."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from pydantic import model_validator, with_config

from spinetrace.core.errors import InputError
from spinetrace.study.inputs import find_missing_input
from spinetrace.study.records import read_record, write_record
from spinetrace.study.row_directory import RowDirectory
from spinetrace.study.sheet import Row, get_option_texts

MANIFEST = "study.json"
_MOVED_IMAGE, _SAME_PATH, _SAME_NAME = range(3)  # ranks of a match between a row and a directory, the strongest first
_WINDOWS_RESERVED_NAME = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)


@with_config(extra="forbid")
@dataclass
class Manifest:
    """The contents of study.json. The field names are its keys.

    Attributes
    ----------
    cells : dict of str to dict of str to str
        Each row's text by header, by the name of the row's directory. A row that was removed from the sheet stays
        here, so that it gets its directory back if it is restored.
    series : list of str
        The directories that are included in the tables, in the sheet's order.
    by : list of str
        The headers of the columns that define the groups.
    unit : str or None
        The header of the experimental unit's column. None if each series is a unit.
    paired : bool or None
        Whether a unit's name means the same individual in every group. If None, it does unless the genotypes differ.
    sheet : str or None
        The sheet's path, relative to the study's directory.
    """

    cells: dict[str, dict[str, str]] = field(default_factory=dict)
    series: list[str] = field(default_factory=list)
    by: list[str] = field(default_factory=list)
    unit: str | None = None
    paired: bool | None = None
    sheet: str | None = None

    @classmethod
    def read(cls, study_directory: Path) -> Manifest:
        """Read a study's manifest, or return an empty one if there is none.

        Parameters
        ----------
        study_directory : Path

        Raises
        ------
        InputError
            If study.json is damaged or was not written by Spinetrace.
        """
        return read_record(study_directory / MANIFEST, cls) or cls()

    @model_validator(mode="after")
    def _validate_rows(self) -> Manifest:
        """Reject a file with no rows, such as an unrelated JSON object, or whose series lack a grouping column."""
        if not self.cells or not all(set(self.by) <= self.cells.get(name, {}).keys() for name in self.series):
            raise ValueError("cells must have an entry for each of series, with each header of by")
        return self

    def write(self, study_directory: Path) -> None:
        """Replace study.json in `study_directory` atomically."""
        write_record(study_directory / MANIFEST, self)

    def assign_directories(self, rows: Sequence[Row], study_directory: Path) -> None:
        """Give each row its existing directory or a new name, and update `cells` and `series`.

        Parameters
        ----------
        rows : sequence of Row
            The whole sheet.
        study_directory : Path
            It must exist. Nothing is created in it.
        """
        directory_names = self._match_directories(rows, study_directory)
        # In lower case, because some file systems ignore case.
        used_names = {name.lower() for name in (*self.cells, *(path.name for path in study_directory.iterdir()))}
        for index, row in enumerate(rows):
            if index not in directory_names:
                stem = _make_directory_stem(row)
                candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
                directory_names[index] = next(name for name in candidates if name.lower() not in used_names)
                used_names.add(directory_names[index].lower())
            self.cells[directory_names[index]] = row.cells
        self.series = [directory_names[index] for index in range(len(rows))]

    def _match_directories(self, rows: Sequence[Row], study_directory: Path) -> dict[int, str]:
        """Return the name of the existing directory of each row that has one, by the row's index.

        A directory is matched by its image: the same pixels, or else the same path. Only a directory without
        corrections, which is simply tracked again, can be matched by the row's name alone. Matches are assigned
        greedily, by rank and then by the number of differences.
        """
        stored_options = {directory: get_option_texts(cells) for directory, cells in self.cells.items()}
        row_options = [get_option_texts(row.cells) for row in rows]
        directories_by_key = defaultdict(list)
        for directory, texts in stored_options.items():
            directories_by_key[_get_image_key(texts)].append(directory)
            if "name" in texts and not RowDirectory(study_directory / directory).is_corrected:
                directories_by_key["name", texts["name"]].append(directory)
        ranks: dict[tuple[int, str], int] = {}
        for index, texts in enumerate(row_options):
            for rank, key in ((_SAME_NAME, ("name", texts.get("name", ""))), (_SAME_PATH, _get_image_key(texts))):
                ranks |= {(index, directory): rank for directory in directories_by_key[key]}
        ranks |= dict.fromkeys(_find_moved_images(rows, study_directory, self.cells, ranks), _MOVED_IMAGE)

        candidates = []
        for (index, directory), rank in ranks.items():
            changed_options = {name for name, _ in row_options[index].items() ^ stored_options[directory].items()}
            changed_cells = rows[index].cells.items() ^ self.cells[directory].items()
            needs_tracking = bool(changed_options - {"name"})
            differences = needs_tracking, "name" in changed_options, len(changed_options), len(changed_cells)
            candidates.append((rank, differences, index, directory))
        matches: dict[int, str] = {}
        matched_directories = set()
        for *_, index, directory in sorted(candidates, key=lambda candidate: candidate[:3]):
            if index not in matches and directory not in matched_directories:
                matches[index] = directory
                matched_directories.add(directory)
        return matches


def _get_image_key(option_texts: Mapping[str, str]) -> tuple[str, ...]:
    """Return what identifies a row's series: the normalised image path and the stage position."""
    path = posixpath.normpath(option_texts.get("image", "").replace("\\", "/"))
    return "image", path, option_texts.get("stage_position", "0")


def _find_moved_images(
    rows: Sequence[Row], study_directory: Path, directories: Iterable[str], ranks: Mapping[tuple[int, str], int]
) -> Iterator[tuple[int, str]]:
    """Yield (row index, directory) where a corrected project was made from the pixels of a row with another path.

    Pixels are read only for the rows and the corrected directories that are not known to be unchanged.
    """
    options = {}
    for index, row in enumerate(rows):
        with suppress(InputError):  # the batch reports it
            options[index] = row.parse_options()
    options = {index: row_options for index, row_options in options.items() if not find_missing_input(row_options)}
    corrected = [directory for directory in directories if RowDirectory(study_directory / directory).is_corrected]
    if not corrected:
        return
    unchanged_pairs = [
        (index, directory)
        for (index, directory), rank in ranks.items()
        if rank == _SAME_PATH
        and index in options
        and RowDirectory(study_directory / directory).is_tracked_with(options[index])
    ]
    unchanged_directories = {directory for _, directory in unchanged_pairs}
    unmatched_rows = sorted(options.keys() - {index for index, _ in unchanged_pairs})
    for directory in corrected:
        if directory in unchanged_directories:
            continue
        row_directory = RowDirectory(study_directory / directory)
        indices = [index for index in unmatched_rows if row_directory.has_image(options[index])]
        if all(ranks.get((index, directory)) != _SAME_PATH for index in indices):
            yield from ((index, directory) for index in indices)


def _make_directory_stem(row: Row) -> str:
    """Return a directory name that is valid on every platform, from the row's name or else its image's."""
    texts = get_option_texts(row.cells)
    name = texts.get("name") or PureWindowsPath(texts.get("image", "")).stem
    stem = re.sub(r"\W+", "-", name)[:60].strip("-") or "series"
    return f"series-{stem}" if _WINDOWS_RESERVED_NAME.fullmatch(stem) else stem
