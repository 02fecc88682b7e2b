"""The protocol of a plasticity experiment, as the user specifies it."""

import math
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.messages import Option
from spinetrace.core.numerics.compiled import Array

TimeWindow = tuple[float, float]
_TIME_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Experiment:
    """The stimulus and the analysis windows. Times are in minutes, or in frames if the series has no times.

    Attributes
    ----------
    stimulus : float
        The time since the first frame. A frame at exactly this time counts as after the stimulus.
    stimulated : tuple of int
        The numbers of the stimulated spines.
    baseline : float or None
        The duration of the baseline before the stimulus. None uses all earlier frames.
    transient, sustained : TimeWindow
        The start and end of each response window, relative to the stimulus.
    neighbourhood : float
        The distance along the dendrite within which a spine is a neighbour of a stimulated one, in µm.
    """

    stimulus: float
    stimulated: tuple[int, ...] = ()
    baseline: float | None = None
    transient: TimeWindow = (0.0, 5.0)
    sustained: TimeWindow = (15.0, 60.0)
    neighbourhood: float = 5.0

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Parse and validate the options of an experiment.

        Parameters
        ----------
        **options
            Numbers, or text such as "3, 7" for spines and "0-5" for a window. None or "" selects the default.

        Raises
        ------
        InputError
            If `stimulus` is missing or a value is invalid.
        """
        options = {name: value for name, value in options.items() if value is not None and value != ""}
        if "stimulus" not in options:
            subject = Option(next(iter(options))) if options else "The experiment"
            raise InputError(t"{subject} needs the time of the stimulus. Give {Option('stimulus')}.")
        values: dict[str, Any] = {}
        for name, value in options.items():
            numbers = _parse_numbers(name, value)
            if name == "stimulated" and not any(number % 1 for number in numbers):
                values[name] = tuple(sorted({int(number) for number in numbers}))
            elif name in ("transient", "sustained") and len(numbers) == 2 and numbers[0] <= numbers[1]:
                values[name] = tuple(numbers)
            elif name in ("stimulus", "baseline", "neighbourhood") and len(numbers) == 1:
                values[name] = numbers[0]
            else:
                raise _make_option_error(name, value)
        return cls(**values)

    def is_baseline(self, times: Array) -> Array:
        """Return whether each of `times`, from the first frame, is in the baseline before the stimulus."""
        relative_times = np.round(times - self.stimulus, 6)
        return np.asarray((relative_times < 0) & (relative_times >= -(self.baseline or np.inf) - _TIME_TOLERANCE))


def _parse_numbers(name: str, value: Any) -> list[float]:
    """Return the finite, non-negative numbers in the value of option `name`."""
    tokens = [value] if isinstance(value, int | float) else value
    if isinstance(value, str):
        # A comma separates spine numbers, and is a decimal mark elsewhere.
        if name == "stimulated":
            tokens = re.split(r"[\s,;]+", value.strip())
        else:
            tokens = re.split(r"\s*(?:-|–|:|to)\s*", value.replace(",", ".").strip())
    try:
        numbers = [float(token) for token in tokens]
    except (TypeError, ValueError) as error:
        raise _make_option_error(name, value) from error
    if not all(0 <= number < math.inf for number in numbers):
        raise _make_option_error(name, value)
    return numbers


def _make_option_error(name: str, value: Any) -> InputError:
    expected_formats = {
        "stimulated": "spine numbers, as in 3,7",
        "transient": "a window, as in 0-5",
        "sustained": "a window, as in 15-60",
    }
    return InputError(
        f"{name} cannot be {value!r}. Give {expected_formats.get(name, 'a number that is not negative')}."
    )
