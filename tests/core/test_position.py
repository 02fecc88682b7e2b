import numpy as np
import pytest

from spinetrace.core.image.position import Position
from spinetrace.core.image.series import Series


@pytest.mark.parametrize("z_slices", [None, 0.0, 2.5])
def test_position_round_trips_optional_z(z_slices):
    position = Position.from_yx(3.0, 4.0, z_slices)
    assert position.to_yx() == (3.0, 4.0, z_slices)
    assert position.z_slices == (z_slices or 0)


def test_depth_distance_is_zero_unless_both_positions_have_depth():
    position = Position(z_slices=6, y_px=3, x_px=4)
    assert position.get_depth_distance_um(Position(z_slices=2, y_px=0, x_px=0), z_step_um=0.5) == 2
    assert position.get_depth_distance_um(Position.from_yx(0, 0), z_step_um=0.5) == 0


@pytest.mark.parametrize(
    ("source_shape", "expected_shape", "is_stack"),
    [
        ((30, 40), (1, 1, 30, 40), False),
        ((2, 30, 40), (2, 1, 30, 40), False),
        ((2, 1, 30, 40), (2, 1, 30, 40), True),
        ((2, 5, 30, 40), (2, 5, 30, 40), True),
    ],
)
def test_series_is_always_tzyx(source_shape, expected_shape, is_stack):
    series = Series(np.zeros(source_shape), pixel_size=0.1)
    assert series.shape == expected_shape
    assert series.read_frame(0).shape == expected_shape[1:]
    assert series.make_position(3, 4, 0).has_depth == is_stack
