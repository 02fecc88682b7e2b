"""The window's names for the options that messages mention. Imports no Qt, since the batch process uses it too."""

from collections.abc import Mapping
from dataclasses import fields
from functools import partial

from spinetrace.core.errors import get_error_message
from spinetrace.core.image.metadata import METADATA_FIELDS, OPTION_PREFIX
from spinetrace.core.messages import Option, format_message
from spinetrace.core.settings import Settings, TrainingSettings

WORDING_VARIABLE = "SPINETRACE_WORDING"
"""The environment variable that the window sets to "window" for its batch process, whose messages it shows."""
_SETTINGS = (*fields(Settings), *fields(TrainingSettings))
CONTROLS_BY_OPTION = {
    **{setting.name: f"the {setting.metadata['label']} box" for setting in _SETTINGS},
    **{OPTION_PREFIX + name: f"the {specification.label} box" for name, specification in METADATA_FIELDS.items()},
    "times": "the Times button",
    "seeds": "the Load button",
    "start": "the Load button",
    "marks": "Load → Manual marks",
    "stretch": "Choose segment, under Days",
    "swc": "Load SWC…",
    "landmarks": "the Landmarks button",
    "prior": "Training masks",
    "also": "the Export tab",
    "out": "the Export button",
    "project": "Save project as…",
    "skip_corrections": "Raw data, on the Open tab",
    "paired": "the Pairing box",
}
"""The control for each option, by Python keyword. Any other option has a box of the same name."""


def format_control(option: Option, controls: Mapping[str, str] = CONTROLS_BY_OPTION) -> str:
    """Return the control that sets an option.

    Parameters
    ----------
    option : Option
        A boolean value is omitted, since no control shows it as text.
    controls : mapping of str to str
        The controls by Python keyword.

    Returns
    -------
    str
        Such as "the Z step box" or "ZYX in the Axes box".
    """
    label = option.name.replace("_", " ").capitalize()
    control = controls.get(option.name, f"the {label} box")
    if option.value is None or isinstance(option.value, bool):
        return control
    return f"{option.value} in {control}"


def format_for_window(message: str | BaseException, controls: Mapping[str, str] = CONTROLS_BY_OPTION) -> str:
    """Return a message or an error with each option named as its control.

    Call it before any string operation or Qt signal, since those discard the options of a `Message`.

    Parameters
    ----------
    message : str or BaseException
        A plain string is returned unchanged.
    controls : mapping of str to str
        The controls by Python keyword, for a page that has controls of its own.

    Returns
    -------
    str
        The text to show.
    """
    if isinstance(message, BaseException):
        message = get_error_message(message)
    return format_message(message, partial(format_control, controls=controls))
