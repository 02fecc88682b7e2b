"""Links centre lines into trees: end to end across a crossing or a gap, and end to side at a fork."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from spinetrace.core.dendrite.centre_lines import detect_ridge, get_voxel_size, is_inside_image, sample_intensity
from spinetrace.core.dendrite.tree import (
    DEPTH_WEIGHT,
    NODE_SPACING_UM,
    DendriteTree,
    compute_arc_lengths,
    resample_line,
)
from spinetrace.core.dendrite.tree_operations import (
    merge_coincident_nodes,
    select_nodes,
    snap_to_branch_end,
    subdivide_edges,
)
from spinetrace.core.image.binned_frame import BinnedFrame
from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """Criteria for linking lines, and for the trees that are kept."""

    direction_length_um: float = 4.0  # of the end of a line, which gives its direction
    max_gap_um: float = 9.0  # that a link bridges: a crossing at 20° hides this much
    max_gap_angle: float = 0.7  # radians between a gap and the direction of each of its ends
    # The largest angle in radians between an end's direction and its link to a parent, by the link's length in µm.
    fork_distances_um: tuple[float, ...] = (1.0, 2.0, 4.5, 6.0)
    max_fork_angles: tuple[float, ...] = (3.2, 1.4, 0.7, 0.4)
    max_depth_step_um: float = 1.6  # across a link, beyond `max_slope`: more separates dendrites that cross
    max_slope: float = 0.25
    fork_angle_cost_um: float = 2.5  # per radian between a link and the direction of its end, plus its length
    min_fork_fraction: float = 0.25  # of the parent's intensity: a dimmer line is an axon that passes it
    min_link_fraction: float = 0.4  # of the intensity of the dimmer line, which a link has everywhere
    min_stub_length_um: float = 2.5  # a shorter terminal branch is a spine
    # A relative intensity is a fraction of the main dendrite's, and an equivalent length is a length times that.
    bright_line_intensity: float = 0.25  # relative: a dimmer line is background unless it has `min_line_length_um`
    min_line_length_um: float = 2.0  # equivalent
    min_tree_intensity: float = 0.12  # relative, of a tree's brightest branch: a dimmer tree is an axon
    min_tree_length_um: float = 3.5  # equivalent: less is debris, or a row of spines whose dendrite is out of view
    min_hairpin_angle: float = 2.1  # radians: a sharper turn is a fork whose parent is out of view
    border_distance_um: float = 1.5  # an end this near to a border of the image continues outside it
    max_root_candidates: int = 20


PARAMETERS = Parameters()
_DIRECTION_STEP_COUNT = round(PARAMETERS.direction_length_um / NODE_SPACING_UM)


class _Link(NamedTuple):
    """A candidate edge from the end of a line to a node of another. Links are applied in order."""

    is_fork: bool
    cost_um: float
    end_node: int
    target_node: int


def build_tree(binned: BinnedFrame, lines: Sequence[Array], *, are_drawn: bool = False) -> DendriteTree:
    """Link centre lines into a minimum spanning forest (Kruskal's algorithm), and choose a root for each tree.

    Parameters
    ----------
    binned : BinnedFrame
        The frame that `lines` refer to. A link must be bright in it.
    lines : sequence of (n, 4) float
        From `extract_centre_lines`.
    are_drawn : bool
        Whether the user drew the lines, so that none is rejected as too dim or too short.
    """
    tree = DendriteTree.create_empty(get_voxel_size(binned.series), binned.index)
    intensities = np.array([np.median(sample_intensity(binned, line)) for line in lines])
    if not are_drawn and len(lines) > 1:
        fluorescence = intensities * [compute_arc_lengths(line[:, :3])[-1] for line in lines]
        main_intensity = intensities[fluorescence.argmax()]
        is_dendrite = intensities >= PARAMETERS.bright_line_intensity * main_intensity
        is_dendrite |= fluorescence >= PARAMETERS.min_line_length_um * main_intensity
        is_dendrite &= [detect_ridge(binned, line).mean() >= 0.5 for line in lines]
        is_dendrite[fluorescence.argmax()] = True
        lines = [line for line, is_kept in zip(lines, is_dendrite, strict=True) if is_kept]
        intensities = intensities[is_dendrite]
    if not lines:
        return tree
    graph = _LineGraph(binned, lines, intensities)
    tree = merge_coincident_nodes(tree.replace_graph(graph.nodes[:, :3], graph.nodes[:, 3], graph.link_lines(), []))
    tree = _prune_stubs(binned, tree)
    if not are_drawn:
        tree = _reject_minor_trees(binned, tree)
    roots = [_choose_root(binned, tree, number) for number in range(1, len(tree.root_indices) + 1)]
    return subdivide_edges(tree.replace_graph(tree.points_um, tree.radii_um, tree.edges, roots))


def find_fork_node(tree: DendriteTree, line: Array) -> int:
    """Return the node at which a new line meets the tree: the one ahead of its last point, or a near end or fork.

    Parameters
    ----------
    tree : DendriteTree
        With at least one branch.
    line : (n, 4) float
        A centre line that stops short of the tree.
    """
    inner_index = max(len(line) - 1 - _DIRECTION_STEP_COUNT, 0)
    steps_um = tree.points_um - line[-1, :3]
    distances_um = np.linalg.norm(steps_um * [DEPTH_WEIGHT, 1, 1], axis=1)
    costs_um = _compute_fork_costs(distances_um, _compute_angles(steps_um, line[-1, :3] - line[inner_index, :3]))
    return snap_to_branch_end(tree, int(costs_um.argmin()))


class _LineGraph:
    """The concatenated points of centre lines, and the links between them."""

    def __init__(self, binned: BinnedFrame, lines: Sequence[Array], intensities: Array) -> None:
        self.nodes = np.vstack(lines)
        self._binned = binned
        self._points_um = self.nodes[:, :3]
        counts = np.array([len(line) for line in lines])
        self._line_indices = np.arange(len(lines)).repeat(counts)
        self._intensities = intensities.repeat(counts)
        self._directions: dict[int, Array] = {}
        for first, last in zip((counts.cumsum() - counts).tolist(), (counts.cumsum() - 1).tolist(), strict=True):
            step_count = min(_DIRECTION_STEP_COUNT, last - first)
            for end, inner in ((first, first + step_count), (last, last - step_count)):
                self._directions[end] = self._points_um[end] - self._points_um[inner]

    def link_lines(self) -> Array:
        """Return the edges (m, 2) along the lines, and the links that join each end at most once and close no cycle."""
        inner_nodes = np.flatnonzero(np.diff(self._line_indices) == 0)
        edges = np.column_stack([inner_nodes, inner_nodes + 1]).tolist()
        components = DisjointSet(np.unique(self._line_indices))
        linked_ends: set[int] = set()
        for link in sorted(self._iterate_links()):
            ends = {link.end_node} if link.is_fork else {link.end_node, link.target_node}
            line_indices = self._line_indices[[link.end_node, link.target_node]]
            if linked_ends.isdisjoint(ends) and components.merge(*line_indices):
                linked_ends |= ends
                edges.append([link.end_node, link.target_node])
        return np.array(edges)

    def _iterate_links(self) -> Iterator[_Link]:
        """Yield each plausible link between two ends, and the best one from each end to each line near it."""
        search_tree = KDTree(self._points_um[:, 1:])
        for end, direction in self._directions.items():
            nodes = np.array(search_tree.query_ball_point(self._points_um[end, 1:], PARAMETERS.max_gap_um))
            steps_um = self._points_um[nodes] - self._points_um[end]
            distances_um = np.hypot(*steps_um[:, 1:].T)
            slope = direction[0] / max(np.hypot(*direction[1:]), NODE_SPACING_UM)
            depth_errors_um = np.minimum(np.abs(steps_um[:, 0]), np.abs(steps_um[:, 0] - slope * distances_um))
            is_candidate = depth_errors_um < PARAMETERS.max_depth_step_um + PARAMETERS.max_slope * distances_um
            is_candidate &= self._line_indices[nodes] != self._line_indices[end]
            for node, distance_um in zip(nodes[is_candidate].tolist(), distances_um[is_candidate], strict=True):
                if node > end and node in self._directions and self._is_continuation(end, node):
                    yield _Link(False, distance_um, end, node)
            angles = _compute_angles(steps_um, direction)
            costs_um = _compute_fork_costs(distances_um, angles)
            is_candidate &= angles < np.interp(distances_um, PARAMETERS.fork_distances_um, PARAMETERS.max_fork_angles)
            is_candidate &= self._intensities[end] >= PARAMETERS.min_fork_fraction * self._intensities[nodes]
            for line_index in np.unique(self._line_indices[nodes[is_candidate]]):
                indices = np.flatnonzero(is_candidate & (self._line_indices[nodes] == line_index))
                for index in indices[costs_um[indices].argsort()]:
                    if self._is_bright_between(end, nodes[index]):
                        yield _Link(True, costs_um[index], end, int(nodes[index]))
                        break

    def _is_continuation(self, first_end: int, second_end: int) -> bool:
        """Return whether two ends face each other across a bright gap."""
        gap_um = self._points_um[second_end] - self._points_um[first_end]
        directions = np.array([self._directions[first_end], -self._directions[second_end]])
        # The direction of a short gap is mostly noise, so it is blended with that of the lines.
        mean_direction = (directions / np.linalg.norm(directions, axis=1, keepdims=True)).mean(0)
        angles = _compute_angles(directions, gap_um + mean_direction)
        return bool(angles.max() < PARAMETERS.max_gap_angle) and self._is_bright_between(first_end, second_end)

    def _is_bright_between(self, first_node: int, second_node: int) -> bool:
        """Return whether a path within 0.5 µm of the straight one between two nodes has no dark point."""
        points_um = resample_line(self._points_um[[first_node, second_node]])
        offsets_um = 0.5 * np.array([(0, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)])
        intensity = np.max([sample_intensity(self._binned, points_um + offset) for offset in offsets_um], axis=0)
        return bool(
            intensity.min() >= PARAMETERS.min_link_fraction * self._intensities[[first_node, second_node]].min()
        )


def _compute_fork_costs(distances_um: Array, angles: Array) -> Array:
    """Return the cost in µm of each link from an end, which favours the parent's point straight ahead."""
    return np.asarray(distances_um + (PARAMETERS.fork_angle_cost_um + distances_um) * angles)


def _compute_angles(vectors_um: Array, direction_um: Array) -> Array:
    """Return (n,): the angle in radians between each vector (n, 3) and a direction, with z weighted down."""
    vectors_um, direction_um = vectors_um * [DEPTH_WEIGHT, 1, 1], direction_um * [DEPTH_WEIGHT, 1, 1]
    return np.asarray(np.arctan2(np.linalg.norm(np.cross(vectors_um, direction_um), axis=1), vectors_um @ direction_um))


def _is_near_border(binned: BinnedFrame, points_um: Array, distance_um: float) -> Array:
    """Return (n,) bool: whether each point (n, 3) is within `distance_um` of a face of the imaged volume."""
    offsets_um = distance_um * np.diag([binned.is_stack, 1, 1])
    is_inside = [is_inside_image(binned.series, points_um + offset) for offset in (*offsets_um, *-offsets_um)]
    return np.asarray(~np.all(is_inside, axis=0))


def _prune_stubs(binned: BinnedFrame, tree: DendriteTree) -> DendriteTree:
    """Remove the short terminal branches at forks, leaving each fork at least two branches.

    One that runs from inside the image to its border is the start of a longer branch, and is kept.
    """
    is_at_border = _is_near_border(binned, tree.points_um, NODE_SPACING_UM)
    is_kept = np.ones(len(tree.points_um), bool)
    degrees = tree.degrees.copy()
    for branch in sorted(tree.branches.values(), key=lambda branch: branch.length_um):
        tip, fork = sorted(branch.node_indices[[0, -1]], key=tree.degrees.__getitem__)
        is_stub = branch.length_um < PARAMETERS.min_stub_length_um and (is_at_border[fork] or not is_at_border[tip])
        if is_stub and tree.degrees[tip] == 1 and degrees[fork] > 2:
            is_kept[branch.node_indices[branch.node_indices != fork]] = False
            degrees[fork] -= 1
    return select_nodes(tree, is_kept)


def _reject_minor_trees(binned: BinnedFrame, tree: DendriteTree) -> DendriteTree:
    """Remove the connected trees that are dim or short. The one with the most fluorescence is always kept."""
    node_intensities = sample_intensity(binned, tree.points_um)
    lengths_um = np.bincount(tree.tree_numbers, tree.edge_lengths_um)
    intensities = np.zeros(len(lengths_um))
    for branch in tree.branches.values():
        intensity = np.median(node_intensities[branch.node_indices])
        intensities[branch.tree_number] = max(intensities[branch.tree_number], intensity)
    main_number = (lengths_um * intensities)[1:].argmax() + 1
    is_kept = intensities >= PARAMETERS.min_tree_intensity * intensities[main_number]
    is_kept &= lengths_um * intensities >= PARAMETERS.min_tree_length_um * intensities[main_number]
    is_kept[main_number] = True
    return select_nodes(tree, is_kept[tree.tree_numbers])


def _find_hairpin(tree: DendriteTree, nodes: Array) -> int | None:
    """Return the apex of the sharpest turn of an unbranched tree, or None if that is no hairpin."""
    end = nodes[tree.degrees[nodes] == 1][0]
    nodes = nodes[_compute_path_distances(tree, np.array([end]))[0, nodes].argsort()]
    step_count = 2 * _DIRECTION_STEP_COUNT
    chords_um = tree.points_um[nodes[step_count:], 1:] - tree.points_um[nodes[:-step_count], 1:]
    headings = np.arctan2(*chords_um.T)
    cosines = np.cos(headings[step_count:] - headings[:-step_count])
    if cosines.min(initial=1) > np.cos(PARAMETERS.min_hairpin_angle):
        return None
    return int(nodes[cosines.argmin() + step_count])


def _compute_path_distances(tree: DendriteTree, sources: Array) -> Array:
    """Return (sources, nodes): the distance in µm along the tree from each of the nodes `sources`."""
    children, parents = tree.edges.astype(np.int32).T
    graph = sparse.csr_array((tree.edge_lengths_um[children], (children, parents)), (len(tree.points_um),) * 2)
    return np.asarray(dijkstra(graph, directed=False, indices=sources))


def _choose_root(binned: BinnedFrame, tree: DendriteTree, tree_number: int) -> int:
    """Return the node of a connected tree that is probably nearest to the soma.

    That is an end which leaves the image, and is thick. Branches point away from it, so the paths from it are straight.
    Of two equal ends of an unbranched dendrite, it is the left or upper one, as for the column `position`.
    """
    nodes = np.flatnonzero(tree.tree_numbers == tree_number)
    ends = nodes[tree.degrees[nodes] == 1]
    is_at_border = _is_near_border(binned, tree.points_um[ends], PARAMETERS.border_distance_um)
    if len(ends) == 2:
        if (hairpin := _find_hairpin(tree, nodes)) is not None:
            return hairpin
        coordinates_um = tree.points_um[ends, 1:]
        order_um = coordinates_um[:, np.ptp(coordinates_um, axis=0).argmax()]
        return int(ends[np.lexsort((order_um, ~is_at_border))[0]])
    branch_nodes = [tree.branches[number].node_indices for number in tree.branch_numbers[ends].tolist()]
    intensities = [np.median(sample_intensity(binned, tree.points_um[indices])) for indices in branch_nodes]
    scores = 0.1 * is_at_border + 0.1 * np.log(np.maximum(intensities, 1e-30))
    candidates = np.argsort(-scores)[: PARAMETERS.max_root_candidates]
    path_distances_um = _compute_path_distances(tree, ends[candidates])[:, nodes]
    distances_um = np.linalg.norm(tree.points_um[nodes] - tree.points_um[ends[candidates], None], axis=2)
    straightness = distances_um.sum(1) / path_distances_um.sum(1)
    return int(ends[candidates[(scores[candidates] + straightness).argmax()]])
