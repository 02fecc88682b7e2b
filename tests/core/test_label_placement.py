"""Labels stay clear of the spines, the dendrite and one another."""

from itertools import combinations

import numpy as np
import pytest

from spinetrace.plotting.label_placement import compute_foreground, place_labels

HEAD_RADIUS_PX = 5
SHAFT_ROWS = slice(55, 66)


@pytest.fixture
def foreground():
    """Of a noisy image of a horizontal shaft."""
    intensity = np.full((120, 300), 20.0)
    intensity[SHAFT_ROWS] = 400
    return compute_foreground(np.random.default_rng(0).poisson(intensity).astype(float))


@pytest.mark.parametrize(("head_count", "is_complete"), [(25, True), (250, False)])
def test_labels_cover_nothing(foreground, head_count, is_complete):
    heads = np.random.default_rng(1).uniform((45, 5), (75, 295), (head_count, 2))
    size = np.array([7, 14])
    layout = place_labels(heads, HEAD_RADIUS_PX, np.tile(size, (head_count, 1)), foreground, 30)
    centres = layout.centres[layout.placed_indices]
    assert (len(centres) == head_count) == is_complete
    assert layout.placed_indices[:10] == list(range(10))
    assert all((np.abs(first - second) >= size).any() for first, second in combinations(centres, 2))
    head_gaps = np.linalg.norm((np.abs(centres[:, None] - heads) - size / 2).clip(0), axis=2)
    assert head_gaps.min() > HEAD_RADIUS_PX - 1
    assert ((centres[:, 0] + size[0] / 2 < SHAFT_ROWS.start) | (centres[:, 0] - size[0] / 2 > SHAFT_ROWS.stop)).all()
    assert ((centres - size / 2 >= -0.5) & (centres + size / 2 <= np.array(foreground.shape) - 0.5)).all()


def test_head_on_a_soma_is_still_labelled():
    layout = place_labels(np.array([[50.0, 50.0]]), HEAD_RADIUS_PX, np.array([[7, 14]]), np.ones((100, 100)), 20)
    assert layout.placed_indices == [0]


def test_noise_is_not_foreground():
    assert (compute_foreground(np.random.default_rng(0).poisson(3, (100, 100)).astype(float)) >= 1).mean() < 0.002
