"""Differences between groups, where spines lie within cells and cells within units (animals).

    value = group mean + unit effect + cell effect + residual

REML gives the three variances, and so each unit's mean and its weight. The standard error is scaled by the scatter of
the units about their groups (Knapp and Hartung), and t has the units' degrees of freedom. A plain Wald test would find
far too many differences among few animals. With equal numbers everywhere, this is the t-test on the units' means.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from spinetrace.core.numerics.compiled import Array

MIN_UNIT_COUNT = 3
"""The number of units that each group needs for a confidence interval and a p-value."""
MAX_ITERATIONS = 1000
"""The iteration limit of the REML fit, which needs about 50."""
_UNIT_KEYS = ["group", "unit"]
_CELL_KEYS = ["group", "unit", "cell"]
_RELATIVE_TOLERANCE = 1e-9  # relative to the largest absolute value: smaller differences are rounding errors
_START_GRID = (0.0, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # arcsinh of a standard deviation over the residual one


class ConvergenceError(ArithmeticError):
    """The REML fit did not converge, so the weights of the units are unknown."""


@dataclass(frozen=True)
class GroupDifference:
    """A t-test of the difference between two groups. All but `difference` are NaN if no test is possible.

    Attributes
    ----------
    difference : float
        The first group's mean minus the second's.
    low, high : float
        The bounds of the 95% confidence interval.
    t, df, p : float
        The t statistic, its degrees of freedom, and the two-sided p-value.
    """

    difference: float
    low: float = math.nan
    high: float = math.nan
    t: float = math.nan
    df: float = math.nan
    p: float = math.nan


def estimate_unit_means(values: pd.DataFrame) -> pd.DataFrame:
    """Estimate each unit's mean and its precision under the nested random-effects model.

    Parameters
    ----------
    values : DataFrame
        A row for each observation, with the columns group, unit, cell and value.

    Returns
    -------
    DataFrame
        The columns value and weight, indexed by group and unit.

    Raises
    ------
    ConvergenceError
        If the variances could not be estimated.
    """
    model = _NestedModel(values)
    _, unit_means, unit_weights = model.pool_cells(*model.fit_variance_ratios())
    return pd.DataFrame({"value": unit_means, "weight": unit_weights}, model.units)


def compare_unpaired(first: pd.DataFrame, second: pd.DataFrame) -> GroupDifference:
    """Test the difference between two groups of independent units, by weighted least squares.

    Parameters
    ----------
    first, second : DataFrame
        The rows of `estimate_unit_means` for each group.

    Returns
    -------
    GroupDifference
        `first` minus `second`.
    """
    is_first = np.repeat([1.0, 0.0], [len(first), len(second)])
    design = np.column_stack([is_first, np.ones_like(is_first)])
    return _test_first_coefficient(pd.concat([first, second]), design, min(len(first), len(second)))


def compare_paired(first: pd.DataFrame, second: pd.DataFrame) -> GroupDifference:
    """Test the difference between two conditions of the same units.

    Cells are paired if more than half of them, and at least one of each unit, occur under both conditions. Otherwise
    the units' means are paired.

    Parameters
    ----------
    first, second : DataFrame
        The observations under each condition, with the columns unit, cell and value.

    Returns
    -------
    GroupDifference
        `first` minus `second`.

    Raises
    ------
    ConvergenceError
        If the variances could not be estimated.
    """
    cell_means = [condition.groupby(["unit", "cell"]).value.mean() for condition in (first, second)]
    changes = cell_means[0] - cell_means[1]
    if changes.notna().mean() <= 0.5 or changes.groupby("unit").count().min() == 0:
        unit_changes = cell_means[0].groupby("unit").mean() - cell_means[1].groupby("unit").mean()
        changes = pd.concat({"": unit_changes}, names=["cell"])
    units = estimate_unit_means(changes.dropna().reset_index().assign(group=""))
    return _test_first_coefficient(units, np.ones((len(units), 1)), len(units))


def _test_first_coefficient(units: pd.DataFrame, design: np.ndarray, smallest_group_size: int) -> GroupDifference:
    """Regress the units' values on `design` (units, coefficients), and test the first coefficient."""
    from statsmodels.regression.linear_model import WLS  # slow to load

    values = units.value.to_numpy()
    fit = WLS(values, design, units.weight.to_numpy() / units.weight.mean()).fit()
    if smallest_group_size < MIN_UNIT_COUNT or np.abs(fit.resid).max() <= _RELATIVE_TOLERANCE * np.abs(values).max():
        return GroupDifference(float(fit.params[0]))
    return GroupDifference(
        *map(float, (fit.params[0], *fit.conf_int()[0], fit.tvalues[0], fit.df_resid, fit.pvalues[0]))
    )


class _NestedModel:
    """The REML deviance in closed form, from the mean and size of each cell, with the residual variance profiled out.

    A variance ratio is the variance between units, or between the cells of a unit, over the residual variance.
    """

    def __init__(self, values: pd.DataFrame) -> None:
        by_cell = values.groupby(_CELL_KEYS).value
        cells = by_cell.agg(["mean", "size"])
        self._means = cells["mean"].to_numpy()
        self._sizes = cells["size"].to_numpy()
        self._unit_indices = cells.groupby(_UNIT_KEYS).ngroup().to_numpy()
        self.units = cells.groupby(_UNIT_KEYS).size().index
        self._group_indices = pd.factorize(self.units.get_level_values("group"))[0]
        self._within_cell_squares = float(((values.value - by_cell.transform("mean")) ** 2).sum())
        self._degrees_of_freedom = len(values) - values.group.nunique()
        # A level without replicates cannot be separated from its neighbour.
        self._has_cell_level = len(self.units) < len(cells) < len(values)
        lowest_means = values.groupby(_CELL_KEYS if self._has_cell_level else _UNIT_KEYS).value.transform("mean")
        is_constant = (values.value - lowest_means).std(ddof=0) <= _RELATIVE_TOLERANCE * values.value.abs().max()
        is_balanced = not np.ptp(self._sizes) and not np.ptp(np.bincount(self._unit_indices))
        self._has_equal_weights = is_constant or is_balanced or len(self.units) <= values.group.nunique()

    def fit_variance_ratios(self) -> tuple[float, float]:
        """Return the ratios of units and of cells. They are huge if no fit is needed, which gives equal weights."""
        if self._has_equal_weights:
            return 1e24, 1e12
        # The deviance can have several minima, and a gradient method stalls at a variance of 0. The parameters
        # are unbounded, and the deviance is smooth and symmetric in them at 0.
        start = np.array(min(product(_START_GRID, repeat=1 + self._has_cell_level), key=self._compute_deviance))
        simplex = start + 0.1 * np.eye(len(start) + 1, len(start), -1)
        options = {"initial_simplex": simplex, "xatol": 1e-5, "fatol": 1e-7, "maxiter": MAX_ITERATIONS}
        fit = minimize(self._compute_deviance, start, method="Nelder-Mead", options=options)
        if not (fit.success and np.isfinite(fit.fun)):
            raise ConvergenceError(fit.message)
        return _to_variance_ratios(fit.x)

    def pool_cells(self, unit_ratio: float, cell_ratio: float) -> tuple[Array, Array, Array]:
        """Return the weights of the cells, and the means and weights of the units. A weight is a precision."""
        cell_weights = 1 / (cell_ratio + 1 / self._sizes)
        total_weights = np.bincount(self._unit_indices, cell_weights)
        unit_means = np.bincount(self._unit_indices, cell_weights * self._means) / total_weights
        return cell_weights, unit_means, 1 / (unit_ratio + 1 / total_weights)

    def _compute_deviance(self, parameters: Array | tuple[float, ...]) -> float:
        """Return -2 times the restricted log-likelihood, up to a constant."""
        cell_weights, unit_means, unit_weights = self.pool_cells(*_to_variance_ratios(parameters))
        group_weights = np.bincount(self._group_indices, unit_weights)
        group_means = np.bincount(self._group_indices, unit_weights * unit_means) / group_weights
        sum_of_squares = self._within_cell_squares
        sum_of_squares += cell_weights @ (self._means - unit_means[self._unit_indices]) ** 2
        sum_of_squares += unit_weights @ (unit_means - group_means[self._group_indices]) ** 2
        log_determinant = np.log(np.bincount(self._unit_indices, cell_weights) / unit_weights).sum()
        log_determinant += np.log(group_weights).sum() - np.log(cell_weights).sum()
        return float(self._degrees_of_freedom * np.log(sum_of_squares) + log_determinant)


def _to_variance_ratios(parameters: Array | tuple[float, ...]) -> tuple[float, float]:
    """Convert the optimizer's unbounded parameters to the variance ratios of units and of cells."""
    ratios = [math.sinh(parameter) ** 2 for parameter in parameters]
    return ratios[0], ratios[1] if len(ratios) > 1 else 0.0
