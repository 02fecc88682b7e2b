"""The window's controls for NWB metadata and for dated times."""

from datetime import UTC, datetime

import pytest

from spinetrace.io.projects import open_project

pynwb = pytest.importorskip("pynwb", reason="h5py has no build for Python 3.15")


def test_typed_metadata_and_loaded_dates_are_exported_and_saved(project_user, project_path, tmp_path):
    user = project_user
    page = project_user.dock.export_page
    rows = "".join(f"{frame},2024-03-01 09:0{frame}:00\n" for frame in range(8))
    (tmp_path / "times.csv").write_text("frame,date\n" + rows)
    user.dock.image_page.reading_form.load_times(tmp_path / "times.csv")
    user.dock.show_page(page)
    assert not page.nwb_form.isVisible()
    page.output_checkboxes["nwb"].setChecked(True)
    assert page.nwb_form.fields["start_time"].text() == "2024-03-01 09:00:00+00:00"
    user.qtbot.keyClicks(page.nwb_form.fields["species"], "rat")
    page.export_results(tmp_path / "out")
    user.wait_until_idle()
    with pynwb.NWBHDF5IO(tmp_path / "out" / "results.nwb") as stream:
        nwb_file = stream.read()
        assert nwb_file.subject.species == "Rattus norvegicus"
        assert nwb_file.session_start_time == datetime(2024, 3, 1, 9, tzinfo=UTC)
    user.workspace.document.autosave.flush()
    assert open_project(project_path)[0].series.metadata.species == "Rattus norvegicus"
