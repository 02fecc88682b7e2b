"""Creates a study's sheet from its image files, and saves an edited sheet."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

import pandas as pd

from spinetrace.api.inputs import AnyPath
from spinetrace.core.errors import InputError
from spinetrace.io.output_writer import Destination, OutputSet, read_output_set_names
from spinetrace.io.readers import thorimage
from spinetrace.io.readers.files import READERS
from spinetrace.io.readers.prairie import PLANE_NAME
from spinetrace.io.sample import SAMPLE_OUTPUT_SET_NAME
from spinetrace.io.spreadsheets import write_table
from spinetrace.study.sheet import FILE_KEYWORDS, format_relative_path, get_option_keyword

COLUMNS = ("image", "group", "animal", "cell", "stimulus", "stimulated")
MAX_ROWS = 2000
_IMAGE_SUFFIXES = tuple(ending for ending, reader in READERS.items() if reader != "png_jpeg")


def new_sheet(images: AnyPath | Iterable[AnyPath], out: AnyPath | None = None) -> pd.DataFrame:
    """Create a sheet for `batch`, with a row for each series, for the user to complete.

    Parameters
    ----------
    images : path or iterable of paths
        Files with one series each, or directories to search for them. For a file in a subdirectory, that
        subdirectory's name is its animal, and the name of the subdirectory above that is its group.
    out : path, optional
        The CSV file to write. It must not exist.

    Returns
    -------
    DataFrame
        Text columns image, group, animal, cell, stimulus and stimulated.

    Raises
    ------
    InputError
        If there are no images or over `MAX_ROWS`, or if `out` exists or is not a CSV file.
    """
    if isinstance(images, str | os.PathLike):
        images = [images]
    paths = [Path(image).absolute() for image in images]
    rows = list(islice((row for path in paths for row in _generate_rows(path)), MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise InputError(f"There are over {MAX_ROWS} images, too many for a sheet. Choose a smaller folder.")
    if not rows:
        raise InputError(f"There is no image in {', '.join(map(str, paths))}. Choose the series' files.")
    table = pd.DataFrame(rows, columns=COLUMNS).astype(str).fillna("").drop_duplicates("image", ignore_index=True)
    if out is not None:
        if Path(out).suffix.lower() != ".csv":
            raise InputError(f"A new sheet is a CSV file. Name it {Path(out).stem}.csv.")
        if os.path.lexists(out):
            raise InputError(f"{out} exists, and may have been filled in. Give a new name for the sheet.")
        _write_sheet(table, Path(out))
    return table


def save_sheet(table: pd.DataFrame, directory: Path, previous_path: Path | None = None) -> Path:
    """Save a sheet without overwriting a file of the user's.

    Parameters
    ----------
    table : DataFrame
        The sheet's text.
    directory : Path
        Where a new file is created, as sheet.csv, sheet-2.csv and so on.
    previous_path : Path, optional
        The file that the sheet was loaded from. It is overwritten if Spinetrace wrote it.

    Returns
    -------
    Path
        The file that was written.
    """
    if previous_path is not None and previous_path in _make_destination(previous_path).list_superseded_files():
        path = previous_path
    else:
        candidates = (directory / ("sheet.csv" if number == 1 else f"sheet-{number}.csv") for number in count(1))
        path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    _write_sheet(table, path)
    return path


def _make_destination(sheet_path: Path) -> Destination:
    return Destination(sheet_path.parent, OutputSet("a sheet", [sheet_path.name]))


def _write_sheet(table: pd.DataFrame, path: Path) -> None:
    """Write `table` as CSV, with its absolute paths made relative to the sheet's directory."""

    def make_relative(text: str) -> str:
        return format_relative_path(path.parent, Path(text)) if Path(text).is_absolute() else text

    file_headers = [header for header in table.columns if get_option_keyword(header) in FILE_KEYWORDS]
    table = table.assign(**{header: table[header].map(make_relative) for header in file_headers})
    _make_destination(path).write_files({path.name: partial(write_table, table)})


def _generate_rows(path: Path) -> Iterator[dict[str, str]]:
    """Yield a row for the file `path`, or for each series under the directory `path`."""
    if not path.exists():
        raise InputError(f"{path} is not there. Check the path.")
    for image in _find_images(path) if path.is_dir() else [path]:
        directory_names = image.relative_to(path).parts[:-1]
        yield {"image": str(image)} | dict(zip(("animal", "group"), reversed(directory_names), strict=False))


def _find_images(root: Path) -> Iterator[Path]:
    """Yield the series under `root`, except Spinetrace's outputs and snapshots such as PNG files.

    A Prairie View, ThorImage or Zarr directory is one series.
    """
    for directory, subdirectories, files in root.walk():
        if directory.suffix == ".zarr" or any(map(PLANE_NAME.fullmatch, files)) or thorimage.is_acquisition(directory):
            subdirectories.clear()
            yield directory
            continue
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(".") and not name.endswith(".oif.files")
        )
        outputs = {
            name
            for name, output_set in read_output_set_names(directory).items()
            if output_set != SAMPLE_OUTPUT_SET_NAME
        }
        for name in sorted(files):
            if name.lower().endswith(_IMAGE_SUFFIXES) and not name.startswith(".") and name not in outputs:
                yield directory / name
