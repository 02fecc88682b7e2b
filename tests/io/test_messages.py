"""Each interface names the options of an error or a warning in its own terms."""

import logging
import pickle
import sys

import numpy as np
import pytest
import tifffile

from spinetrace.cli import main
from spinetrace.core.errors import InputError
from spinetrace.core.messages import Message, Option, format_log_record, format_message, join_messages
from spinetrace.core.option_flags import format_flag
from spinetrace.io.axes import ChannelRequiredError
from spinetrace.plotting.report import TEMPLATES
from spinetrace.study.sheet import format_column
from spinetrace.ui.wording import WORDING_VARIABLE, format_for_window


@pytest.mark.parametrize(
    ("option", "keyword", "flag", "control", "column"),
    [
        (Option("z_step"), "z_step=", "--z-step", "the Z step box", "the column z_step"),
        (Option("axes", "ZYX"), "axes=ZYX", "--axes ZYX", "ZYX in the Axes box", "ZYX in the column axes"),
        (Option("times"), "times=", "--times", "the Times button", "the column times"),
        (Option("motion", 0), "motion=0", "--set motion=0", "0 in the Motion (µm) box", "0 in the column motion"),
        (Option("particles"), "particles=", "--particles", "the Particles box", "the column particles"),
    ],
)
def test_each_interface_names_the_option(option, keyword, flag, control, column):
    error = InputError(t"Use {option}.")
    assert error.options == (option,)
    assert str(error) == f"Use {keyword}."
    assert format_message(error.message, format_flag) == f"Use {flag}."
    assert format_for_window(error) == f"Use {control}."
    assert format_message(error.message, format_column) == f"Use {column}."


def test_false_pairing_has_its_own_flag():
    message = Message(Option("paired", False))
    assert format_message(message, format_flag) == "--unpaired"
    assert format_for_window(message) == "the Pairing box"


def test_file_name_that_resembles_a_flag_is_unchanged():
    file_name = "a --times {copy} 100%.tif"
    message = Message(t"{file_name!r} has {0.123:.1f} s. Use {Option('times')}.")
    assert format_for_window(message) == f"{file_name!r} has 0.1 s. Use the Times button."


def test_nesting_and_joining_preserve_options():
    cause = InputError(t"Give {Option('axes')}.")
    message = join_messages([Message(t"a.tif: {cause.message}"), "Or", Option("channel", 0)])
    assert format_message(message, format_flag) == "a.tif: Give --axes. Or --channel 0"


def test_error_subclass_survives_pickling():
    error = ChannelRequiredError("a.tif", 3)
    restored_error = pickle.loads(pickle.dumps(error))
    assert type(restored_error) is ChannelRequiredError
    assert str(restored_error) == str(error)
    assert restored_error.channel_count == 3
    assert restored_error.options == (Option("channel", "0 to 2"),)


@pytest.mark.parametrize(
    ("message", "arguments"), [(Message(t"5% use {Option('by')}"), ()), ("%d%% use %s", (5, Message(Option("by"))))]
)
def test_log_record_keeps_options(message, arguments):
    record = logging.makeLogRecord({"msg": message, "args": arguments})
    assert format_log_record(record, format_flag) == "5% use --by"
    assert record.getMessage() == "5% use by="


@pytest.mark.parametrize(("wording", "expected"), [("", "--channel 0 to 1"), ("window", "0 to 1 in the Channel box")])
def test_command_uses_the_requested_wording(wording, expected, tmp_path, monkeypatch):
    path = tmp_path / "channels.tif"
    tifffile.imwrite(path, np.ones((3, 2, 32, 32), np.uint16), imagej=True, metadata={"axes": "TCYX"})
    monkeypatch.setenv(WORDING_VARIABLE, wording)
    monkeypatch.setattr(sys, "argv", ["spinetrace", "track", str(path), f"--out={tmp_path / 'results'}"])
    with pytest.raises(SystemExit, match=expected):
        main()


def test_report_names_options_as_flags_and_escapes_the_text():
    warning = Message(t"<a.tif> needs {Option('times')}.")
    assert TEMPLATES.from_string("{{ warning }}").render(warning=warning) == "&lt;a.tif&gt; needs --times."
