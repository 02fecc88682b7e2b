"""An option that can have no effect is an error."""

import pytest

import spinetrace


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"also": ["report"]}, "also=report has no effect without an output directory"),
        ({"start_frame": 2}, "start_frame= has no effect without start="),
        ({"z_step": 0.5}, "z_step=0.5 has no effect"),
        ({"nwb_subject": "m1"}, "nwb_subject= has no effect without an NWB export"),
        ({"method": "static", "particles": 128}, "particles=128 has no effect with method=static"),
        ({"sensitivity": 0.8}, "sensitivity=0.8 has no effect when the spines are given"),
        ({"min_protrusion": 0.8}, "min_protrusion=0.8 has no effect without a stretch"),
        ({"laser_nm": 1000}, "laser_nm=1000.0 has no effect without objective_na"),
        ({"blur": 0.2, "objective_na": 1}, "objective_na=1.0 has no effect with blur=0.2"),
        ({"occlusion": False, "method": "static"}, "occlusion=False has no effect on spines"),
    ],
)
def test_track_rejects_an_unused_option(small_series, options, message):
    with pytest.raises(spinetrace.InputError, match=message):
        spinetrace.track(small_series.frames, small_series.seeds, pixel_size=small_series.pixel_size, **options)


def test_project_stores_an_unused_setting_but_extra_outputs_require_a_directory(tmp_path, input_files, small_series):
    project_path = tmp_path / "cell.spinetrace"
    spinetrace.track(input_files[0], small_series.seeds[:1], sensitivity=0.8, project=project_path)
    days = spinetrace.Days.open(project_path)
    assert days.project.settings.sensitivity == 0.8
    with pytest.raises(spinetrace.InputError, match="also=tables has no effect"):
        days.save(tmp_path / "copy.spinetrace", also="tables")
    with pytest.raises(spinetrace.InputError, match="also=tables has no effect"):
        spinetrace.measure_again(project_path, also="tables")
    assert not (tmp_path / "copy.spinetrace").exists()
