import numpy as np

import spinetrace
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed, Segmentation, SliceExtent
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.patch import Patch
from spinetrace.io.priors import load_builtin_prior
from spinetrace.project.project import Project
from spinetrace.project.state import ProjectState
from spinetrace.ui.layers.paintable_labels import PaintableLabels


def test_stroke_in_a_small_cross_section_preserves_the_remaining_mask():
    voxels = np.zeros((2, 6, 6), bool)
    voxels[0] = True
    voxels[1, 2:4, 2:4] = True
    segmentation = Segmentation.from_drawn_mask(Patch(10, 10, voxels[0]), SliceExtent(1, 1, 2, voxels))
    state = ProjectState({1: Seed(0, Position.from_yx(12, 12, 1))}, {(1, 0): segmentation})
    series = Series(np.ones((1, 4, 40, 40), np.uint16), 0.1, z_step=1.0)
    labels = PaintableLabels(Project(series, spinetrace.Settings(), load_builtin_prior(), state))
    labels[0, 2, 12, 16] = 1
    labels[0, 2, 13, 13] = 0
    actual = np.zeros((40, 40), bool)
    labels.pop_strokes()[2][1, 0].paint_label(actual, True)
    expected = np.zeros((40, 40), bool)
    expected[10:16, 10:16] = True
    expected[12, 16] = True
    expected[13, 13] = False
    np.testing.assert_array_equal(actual, expected)
