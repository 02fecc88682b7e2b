"""Combines components of frame times, such as a day column and a minutes column, into seconds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array

DAY_SECONDS = 86400.0


@dataclass(frozen=True)
class TimeComponent:
    """One column or name field that contributes to the frame times.

    Attributes
    ----------
    name : str
        For error messages.
    seconds : (frame_count,) float64
        From any origin.
    unit : float
        Seconds in the unit that the values were written in.
    is_time_of_day : bool
        Whether `seconds` counts from midnight.
    """

    name: str
    seconds: Array
    unit: float
    is_time_of_day: bool = False


def combine_components(components: Sequence[TimeComponent], source_name: str) -> Array:
    """Return the seconds of each frame, from the origin of the components.

    A finer component either repeats the coarser ones with more precision, and replaces them, or is an offset within
    their unit, and is added.

    Parameters
    ----------
    components : sequence of TimeComponent
        At least one, in any order.
    source_name : str
        Where they are from, for error messages.

    Returns
    -------
    (frame_count,) float64

    Raises
    ------
    InputError
        If a component fits neither interpretation, or fits both with different results.
    """
    coarsest, *finer = sorted(components, key=lambda component: -component.unit)
    total = coarsest.seconds
    unit = coarsest.unit
    names = coarsest.name
    for component in finer:
        if np.ptp(total) == 0:
            total = component.seconds
        elif np.ptp(component.seconds) == 0:
            continue
        else:
            total = _combine_pair(total, unit, component, f"In {source_name}, {names} and {component.name}")
        unit = component.unit
        names += f", {component.name}"
    return total


def _combine_pair(total: Array, unit: float, finer: TimeComponent, subject: str) -> Array:
    """Add `finer` to `total`, or replace `total` with it. `unit` is the resolution of `total` in seconds."""
    if finer.is_time_of_day and unit == DAY_SECONDS and not np.any(total % unit):
        return np.asarray(total + finer.seconds)
    discrepancy = np.abs((finer.seconds - finer.seconds[0]) - (total - total[0])).max()
    is_integral = np.allclose(total / unit, np.round(total / unit), rtol=0, atol=1e-9)
    is_offset = is_integral and np.ptp(finer.seconds) < unit
    if is_offset and discrepancy >= unit / 2:
        return np.asarray(total + finer.seconds)
    if not is_offset and discrepancy < (unit if is_integral else unit / 5):
        return finer.seconds
    cause = "could be summed or could be the same time in two units" if is_offset else "give different times"
    raise InputError(f"{subject} {cause}. Give one column with the whole time, or a date and a time of day.")
