"""Outline and measure dendritic spines through two-photon time series."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spinetrace.core.errors import InputError
from spinetrace.core.settings import Settings

if TYPE_CHECKING:
    from spinetrace.analysis.results import Result
    from spinetrace.api.agreement import compare
    from spinetrace.api.days import Days
    from spinetrace.api.dendrites import Dendrites
    from spinetrace.api.detection import detect
    from spinetrace.api.measurement import measure, measure_again
    from spinetrace.api.tracking import track
    from spinetrace.api.training import train
    from spinetrace.study.drafts import new_sheet
    from spinetrace.study.running import batch
    from spinetrace.study.saved_plots import save_plot

__all__ = [
    "Days",
    "Dendrites",
    "InputError",
    "Result",
    "Settings",
    "batch",
    "compare",
    "detect",
    "measure",
    "measure_again",
    "new_sheet",
    "save_plot",
    "track",
    "train",
]
_MODULES_BY_NAME = {
    "Days": "api.days",
    "Dendrites": "api.dendrites",
    "Result": "analysis.results",
    "compare": "api.agreement",
    "detect": "api.detection",
    "measure": "api.measurement",
    "measure_again": "api.measurement",
    "track": "api.tracking",
    "train": "api.training",
    "batch": "study.running",
    "new_sheet": "study.drafts",
    "save_plot": "study.saved_plots",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `spinetrace --help` does not load the numerical libraries."""
    if name in _MODULES_BY_NAME:
        return getattr(import_module(f"spinetrace.{_MODULES_BY_NAME[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
