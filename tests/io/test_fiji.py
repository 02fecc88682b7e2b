"""Import of ImageJ ROIs as initial masks and anchors, and their export."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi, roiread, roiwrite

import spinetrace
from spinetrace import Result, Settings
from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import Segmentation, SliceExtent
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.patch import Patch
from spinetrace.io.priors import load_builtin_prior
from spinetrace.io.rois import rasterize_roi, write_rois
from spinetrace.io.segmentation_import import read_anchors, read_initial_seeds
from spinetrace.project.project import Project
from spinetrace.project.state import ProjectState

Y, X = np.mgrid[:40, :40] + 0.5
DISC = np.hypot(Y - 14, X - 24) < 4
BOX = {"left": 20, "top": 10, "right": 28, "bottom": 18}


def make_blank_series(*leading_shape, channel_count=1):
    frames = np.zeros((*leading_shape, 40, 40))
    return Series(frames, 0.1, z_step=1, other_channels=dict.fromkeys(range(1, channel_count), frames))


def render_mask(mask):
    image = np.zeros((40, 40), bool)
    mask.paint_label(image, True)
    return image


def make_square_roi(left, top=10, name="", **roi_position):
    return ImagejRoi.frompoints(
        [(left, top), (left + 6, top), (left + 6, top + 6), (left, top + 6)], name=name, **roi_position
    )


def write_roi_set(directory, rois):
    roiwrite(directory / "RoiSet.zip", rois, name=[f"{index}.roi" for index in range(len(rois))], mode="w")
    return directory / "RoiSet.zip"


def make_spline_roi():
    roi = ImagejRoi.frompoints([(24, 10), (28, 14), (24, 18), (20, 14)])
    roi.roitype = ROI_TYPE.POLYGON
    roi.options = ROI_OPTIONS.SPLINE_FIT
    return roi


def make_bezier_ring_roi():
    handle = 4 * 0.5523  # the handle of a Bézier quarter circle
    path = [0, 28, 14, 3, 28, 14 + handle, 24 + handle, 18, 24, 18, 3, 24 - handle, 18, 20, 14 + handle, 20, 14]
    path += [3, 20, 14 - handle, 24 - handle, 10, 24, 10, 3, 24 + handle, 10, 28, 14 - handle, 28, 14, 4]
    path += [0, 23, 13, 1, 25, 13, 1, 25, 15, 1, 23, 15, 4]
    return ImagejRoi(roitype=ROI_TYPE.RECT, multi_coordinates=np.float32(path), shape_roi_size=len(path), **BOX)


@pytest.mark.parametrize(
    ("roi", "expected"),
    [
        (ImagejRoi(roitype=ROI_TYPE.OVAL, **BOX), DISC),
        (ImagejRoi(roitype=ROI_TYPE.RECT, rounded_rect_arc_size=20, **BOX), DISC),
        (ImagejRoi(roitype=ROI_TYPE.RECT, **BOX), np.maximum(abs(Y - 14), abs(X - 24)) < 4),
        (
            ImagejRoi(roitype=ROI_TYPE.RECT, rounded_rect_arc_size=4, **BOX),
            (np.maximum(abs(Y - 14), abs(X - 24)) < 4) & (abs(Y - 14) + abs(X - 24) < 7),
        ),
        (make_spline_roi(), DISC),
        (make_bezier_ring_roi(), DISC & (np.hypot(Y - 14, X - 24) > 1)),
        (ImagejRoi.frompoints([(4, 0), (8, 4), (0, 4)]), (Y < 4) & (X > 4 - Y) & (X <= 4 + Y)),
    ],
)
def test_area_roi_is_rasterized_as_in_imagej(roi, expected):
    assert_array_equal(render_mask(rasterize_roi(ImagejRoi.frombytes(roi.tobytes()))), expected)


def test_point_rois_keep_their_position_and_plane(tmp_path):
    roi = ImagejRoi.frompoints([(20.25, 10.0), (5.0, 30.5)])
    roi.roitype = ROI_TYPE.POINT
    roi.counters = np.uint8([0, 0])
    roi.counter_positions = np.uint32([3, 17])
    seeds = read_initial_seeds(write_roi_set(tmp_path, [roi]), 0, make_blank_series(2, 5, channel_count=2))
    assert [
        (seed.frame, seed.position.optional_z_slices, seed.position.y_px, seed.position.x_px) for seed in seeds.values()
    ] == [(0, 1, 10, 20.25), (1, 3, 30.5, 5)]


@pytest.mark.parametrize(
    ("frame_count", "key", "depths"), [(1, "position", [2, 2, 6]), (2, "z", [2, 2, 6]), (2, "position", [None] * 3)]
)
def test_areas_that_overlap_in_successive_slices_are_one_spine(tmp_path, frame_count, key, depths):
    rois = [make_square_roi(left + z, **{key: z}) for left in (5, 11) for z in (1, 2, 3)] + [
        make_square_roi(7, **{key: 6})
    ]
    seeds = read_initial_seeds(write_roi_set(tmp_path, rois), 0, make_blank_series(frame_count, 8))
    assert [(seed.initial_mask.left, seed.initial_mask.right) for seed in seeds.values()] == [
        (6, 14),
        (12, 20),
        (7, 13),
    ]
    assert [seed.position.optional_z_slices for seed in seeds.values()] == depths


@pytest.mark.parametrize(
    ("leading_shape", "channel_count", "frame", "position"),
    [((3,), 1, 2, (3, 0, 0)), ((3,), 2, 2, (0, 0, 3)), ((1, 5), 1, 0, (2, 0, 0)), ((3, 5), 1, 2, (0, 2, 3))],
)
def test_exported_rois_keep_their_plane_and_are_imported_as_anchors(
    tmp_path, leading_shape, channel_count, frame, position
):
    series = make_blank_series(*leading_shape, channel_count=channel_count)
    state = ProjectState()
    slice_extent = SliceExtent(1, 0, 2) if leading_shape[1:] else None
    segmentation = Segmentation.from_drawn_mask(Patch.from_mask(DISC), slice_extent)
    state.segmentations[7, frame] = segmentation
    state.segmentations[8, frame] = segmentation.replace_state("unobservable")
    write_rois(Result(Project(series, Settings(), load_builtin_prior(), state)), tmp_path / "out.zip")
    rois = roiread(tmp_path / "out.zip")
    assert (rois[0].position, rois[0].z_position, rois[0].t_position) == position
    rois[0].left += 2
    (key, anchor), *remaining_anchors = read_anchors(write_roi_set(tmp_path, rois), series).items()
    assert key == (7, frame)
    assert (anchor.depth and anchor.depth.slices) == (range(3) if leading_shape[1:] else None)
    assert remaining_anchors == []
    assert_array_equal(render_mask(anchor.mask), np.roll(DISC, 2, axis=1))


def test_unnamed_roi_is_assigned_to_the_spine_missing_in_its_frame(tmp_path):
    rois = [
        make_square_roi(6, position=1),
        make_square_roi(37, position=1),
        make_square_roi(5, name="spine004-frame0000", position=0),
    ]
    anchors = read_anchors(write_roi_set(tmp_path, rois), make_blank_series(3))
    assert {key: (anchor.mask.left, anchor.mask.right) for key, anchor in anchors.items()} == {
        (4, 0): (5, 11), (4, 1): (6, 12), (5, 1): (37, 40),
    }  # fmt: skip


@pytest.mark.parametrize(
    ("roi", "expected_message"),
    [
        (make_square_roi(5), "which frame"),
        (make_square_roi(5, position=3), "frames are 0 to 2"),
        (make_square_roi(50, position=0), "outside"),
    ],
)
def test_anchor_outside_the_series_is_rejected(tmp_path, roi, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_anchors(write_roi_set(tmp_path, [roi]), make_blank_series(3))


def test_track_uses_an_edited_roi_as_an_anchor(tmp_path, small_series, tracked_result):
    write_rois(tracked_result, tmp_path / "out.zip")
    roi = next(roi for roi in roiread(tmp_path / "out.zip") if roi.name == "spine002-frame0001")
    roi.left += 1
    result = spinetrace.track(
        small_series.frames[:2], anchors=write_roi_set(tmp_path, [roi]), pixel_size=small_series.pixel_size
    )
    assert_array_equal(result.labels[1] == 2, np.roll(tracked_result.labels[1] == 2, 1, axis=1))
    assert (result.labels[0] == 2).any()
