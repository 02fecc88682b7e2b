"""Detection and measurement can each be called alone, and agree with `track`."""

import numpy as np
import pandas as pd
import pytest

import spinetrace


def test_tracking_detected_seeds_equals_tracking_without_seeds(small_series):
    frames = small_series.frames[:3]
    options = {"pixel_size": small_series.pixel_size, "frame_interval": "4 d"}
    seeds = spinetrace.detect(frames, **options)
    assert list(seeds.columns) == ["spine", "frame", "y", "x", "detected"]
    assert len(seeds) >= 3

    staged_result = spinetrace.track(frames, seeds, **options)
    expected_result = spinetrace.track(frames, **options)
    assert expected_result.measurements.volume.notna().any()
    assert np.array_equal(staged_result.labels, expected_result.labels)
    for name, expected_table in expected_result.tables().items():
        pd.testing.assert_frame_equal(staged_result.tables()[name], expected_table, check_exact=True)


def test_stack_is_detected_and_measured(stack_file):
    seeds = spinetrace.detect(stack_file)
    assert list(seeds.columns) == ["spine", "frame", "y", "x", "z", "detected"]
    assert len(seeds) >= 3
    assert seeds.z.between(2, 7).all()

    labels = spinetrace.track(stack_file, seeds[:2]).labels
    result = spinetrace.measure(stack_file, labels)
    assert np.array_equal(result.labels, labels)
    assert (result.measurements.volume > 0).all()


def test_measuring_tracked_labels_reproduces_volumes(small_series, tracked_result):
    result = spinetrace.measure(small_series.frames, tracked_result.labels, pixel_size=small_series.pixel_size)
    assert np.array_equal(result.labels, tracked_result.labels)
    assert result.measurements.volume.notna().all()
    np.testing.assert_allclose(result.measurements.volume, tracked_result.measurements.volume, rtol=0.1)


def test_missing_label_is_absent_and_empty_frame_is_unobservable(small_series, tracked_result, input_files, tmp_path):
    labels = tracked_result.labels.copy()
    labels[2][labels[2] == 1] = 0
    labels[4] = 0
    project_path = tmp_path / "measured.spinetrace"
    result = spinetrace.measure(input_files[0], labels, out=tmp_path / "results", project=project_path)

    assert np.array_equal(result.labels, labels)
    states = result.measurements.pivot(index="frame", columns="spine", values="state")
    assert states.loc[2].tolist() == ["absent", "present", "present", "present"]
    assert set(states.loc[4]) == {"unobservable"}
    exported_table = pd.read_csv(tmp_path / "results/measurements.csv")
    assert exported_table.state.tolist() == result.measurements.state.tolist()
    assert np.array_equal(spinetrace.measure_again(project_path).labels, labels)


def test_measure_rejects_empty_labels(small_series, tmp_path):
    labels = np.zeros(small_series.frames.shape, np.uint16)
    with pytest.raises(spinetrace.InputError, match="labels contains no spine"):
        spinetrace.measure(small_series.frames, labels, pixel_size=small_series.pixel_size, out=tmp_path / "results")
    assert not (tmp_path / "results").exists()


def test_detect_rejects_invalid_sensitivity(small_series):
    with pytest.raises(spinetrace.InputError, match="sensitivity=2 is not valid"):
        spinetrace.detect(small_series.frames, pixel_size=small_series.pixel_size, sensitivity=2)
