"""The command's names for options, which its messages and the HTML report use."""

from dataclasses import fields

from spinetrace.core.messages import Option
from spinetrace.core.settings import Settings, TrainingSettings

SETTINGS_WITH_FLAGS = ("method", "particles", "random_seed", "objects")
"""Every other setting is given with ``--set NAME=VALUE``."""
_SETTING_NAMES = {setting.name for setting in (*fields(Settings), *fields(TrainingSettings))}


def format_flag(option: Option) -> str:
    """Return an option as it is typed on the command line.

    Parameters
    ----------
    option : Option
        With or without a value.

    Returns
    -------
    str
        Such as ``--z-step``, ``--axes TZYX`` or ``--set blur=0.2``.
    """
    if option == Option("paired", False):
        return "--unpaired"
    if option.name in _SETTING_NAMES and option.name not in SETTINGS_WITH_FLAGS:
        return f"--set {option.name}" if option.value is None else f"--set {option.name}={option.value}"
    flag = "--" + option.name.replace("_", "-")
    return flag if option.value is None else f"{flag} {option.value}"
