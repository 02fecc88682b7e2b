"""Reads and writes SWC files (Cannon et al. 1998): a line for each node, as index type x y z radius parent."""

import math
from pathlib import Path

import numpy as np

from spinetrace.core.dendrite.tree import COORDINATE_DECIMALS, MAX_TREE_LENGTH_UM, DendriteTree
from spinetrace.core.dendrite.tree_operations import merge_coincident_nodes
from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array

MAX_FILE_BYTES = 50_000_000
"""About a million nodes."""
_SOMA_TYPE, _AXON_TYPE, _DENDRITE_TYPE, _APICAL_TYPE = 1, 2, 3, 4
_COLUMN_NAMES = "index type x y z radius parent"
_MAX_VALUE = 1e12


def read_swc(path: Path) -> DendriteTree:
    """Read the dendrites of a tracing.

    Nodes may be in any order. Edges within a soma are left out, and so is the axon if other nodes are typed as
    dendrites.

    Parameters
    ----------
    path : Path
        An SWC file in µm.

    Returns
    -------
    DendriteTree
        With the file's roots. Its `voxel_size_um` is 1, since it belongs to no image yet.

    Raises
    ------
    InputError
        If the file cannot be read, is malformed or too large, or has no branch.
    """
    line_numbers, rows = _parse_rows(path, _read_text(path))
    parents = _find_parent_indices(path, line_numbers, rows)
    types = rows[:, 1]
    children = np.flatnonzero(parents >= 0)
    edges = np.column_stack([children, parents[children]])
    empty_tree = DendriteTree.create_empty((1.0, 1.0, 1.0))
    points_um, radii_um = rows[:, [4, 3, 2]], rows[:, 5].clip(0)
    roots = np.flatnonzero(parents < 0).tolist()
    if len(empty_tree.replace_graph(points_um, radii_um, edges, roots).edges) < len(edges):
        raise InputError(f"{path.name} is not a tree: its parents form a loop. Give the root the parent -1.")
    is_dendrite = (types[edges] != _SOMA_TYPE).any(1)
    if np.isin(types, (_DENDRITE_TYPE, _APICAL_TYPE)).any():
        is_dendrite &= (types[edges] != _AXON_TYPE).all(1) | np.isin(types[children], (_DENDRITE_TYPE, _APICAL_TYPE))
    edges = edges[is_dendrite]
    roots = np.setdiff1d(edges[:, 1], edges[:, 0]).tolist()
    tree = merge_coincident_nodes(empty_tree.replace_graph(points_um, radii_um, edges, roots))
    if not tree.branches:
        raise InputError(f"{path.name} has no dendrite: no two of its nodes are connected outside a soma or an axon.")
    if tree.length_um > MAX_TREE_LENGTH_UM:
        raise InputError(
            f"{path.name} traces {tree.length_um:.3g} µm, over the limit of {MAX_TREE_LENGTH_UM}. Give µm."
        )
    return tree


def write_swc(tree: DendriteTree, path: Path) -> None:
    """Write a tree, with each parent before its children and every node typed as a dendrite.

    Parameters
    ----------
    tree : DendriteTree
        An empty one gives a file with only the header.
    path : Path
        Overwritten directly. See `Destination` for atomic writing.
    """
    lines = [
        f"# Dendrites traced by Spinetrace, in micrometres from the centre of the first voxel of frame {tree.frame}",
        f"# {_COLUMN_NAMES}",
    ]
    values = np.column_stack([tree.points_um[:, ::-1], tree.radii_um]).tolist()
    for index, (row, parent) in enumerate(zip(values, tree.parent_indices.tolist(), strict=True), 1):
        numbers = " ".join(f"{value:z.{COORDINATE_DECIMALS}f}" for value in row)
        lines.append(f"{index} {_DENDRITE_TYPE} {numbers} {parent + 1 or -1}")
    path.write_text("\n".join(lines) + "\n", "ascii", newline="\n")


def _read_text(path: Path) -> str:
    """Return the contents of `path`. Only comments may have characters outside ASCII, so none is an error."""
    if not path.is_file():
        raise InputError(f"There is no SWC file at {path}. Check the path.")
    try:
        with path.open("rb") as file:
            contents = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(contents) > MAX_FILE_BYTES:
        raise InputError(f"{path.name} is over {MAX_FILE_BYTES // 10**6} MB, the limit for an SWC file.")
    return contents.decode("utf-16" if contents[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")


def _parse_rows(path: Path, text: str) -> tuple[list[int], Array]:
    """Return the line number and the seven values (n, 7) of each node. Further columns are ignored."""
    line_numbers = []
    rows = []
    for line_number, line in enumerate(text.splitlines(), 1):
        fields = line.partition("#")[0].split()
        if not fields:
            continue
        try:
            row = [float(field.rstrip(",")) for field in fields[:7]]
        except ValueError:
            row = []
        is_valid = len(row) == 7 and all(math.isfinite(value) and abs(value) < _MAX_VALUE for value in row)
        if not (is_valid and row[0].is_integer() and row[6].is_integer()):
            raise InputError(
                f"{path.name} is not a valid SWC file: line {line_number} is {line.strip()[:50]!r}. "
                f"Each line needs seven numbers: {_COLUMN_NAMES}."
            )
        line_numbers.append(line_number)
        rows.append(row)
    if not rows:
        raise InputError(f"{path.name} has no node. An SWC file has a line for each: {_COLUMN_NAMES}.")
    return line_numbers, np.array(rows)


def _find_parent_indices(path: Path, line_numbers: list[int], rows: Array) -> Array:
    """Return (n,): the row of each node's parent, or -1 for a root."""
    rows_by_index: dict[int, int] = {}
    for row, index in enumerate(rows[:, 0].astype(np.int64).tolist()):
        if rows_by_index.setdefault(index, row) != row:
            raise InputError(f"{path.name} has node {index} twice, again in line {line_numbers[row]}. Renumber one.")
    parents = []
    for line_number, parent in zip(line_numbers, rows[:, 6].astype(np.int64).tolist(), strict=True):
        if parent > 0 and parent not in rows_by_index:
            raise InputError(
                f"Line {line_number} of {path.name} has the parent {parent}, which is no node of the file. "
                "A root has the parent -1."
            )
        parents.append(rows_by_index.get(parent, -1) if parent >= 0 else -1)
    return np.array(parents)
