"""Linear algebra on stacks of small float64 matrices."""

import math

import numpy as np

from spinetrace.core.numerics.compiled import Array, jit_inline, jit_nogil


def compute_inverse_root(matrices: Array) -> Array:
    """Compute a triangular square root of each matrix's inverse.

    Parameters
    ----------
    matrices : (..., size, size) float64 ndarray
        Symmetric and positive definite.

    Returns
    -------
    (..., size, size) float64 ndarray
        Upper triangular R with R @ R.T = matrix⁻¹.
    """
    reduced = matrices.reshape(-1, *matrices.shape[-2:]).copy()
    roots = np.zeros(reduced.shape)
    _eliminate_rows(reduced, roots, np.empty((2, matrices.shape[-1])))
    return roots.reshape(matrices.shape)


@jit_nogil
def _eliminate_rows(reduced: Array, roots: Array, buffers: Array) -> None:
    """Fill `roots` by the factorization L D Lᵀ. Gaussian elimination leaves L⁻¹ below the diagonal of `reduced`.

    Whole rows are updated, which is faster than updating only the triangle that is needed.
    """
    size = reduced.shape[1]
    for index in range(len(reduced)):
        for j in range(size):
            buffers[0, j] = reduced[index, j, j]
        for j in range(size):
            # Rounding in float32 sums can make a pivot of a positive definite matrix negative.
            inverse_pivot = 1 / max(reduced[index, j, j], 1e-7 * buffers[0, j] + 1e-300)
            reduced[index, j, j] = 1.0
            for k in range(size):
                buffers[1, k] = reduced[index, j, k]
            for k in range(j + 1):
                roots[index, k, j] = math.sqrt(inverse_pivot) * buffers[1, k]
            for i in range(j + 1, size):
                factor = reduced[index, i, j] * inverse_pivot
                for k in range(size):
                    reduced[index, i, k] -= factor * buffers[1, k]
                reduced[index, i, j] = -factor


def compute_moments(samples: Array, weights: Array) -> tuple[Array, Array]:
    """Compute the weighted mean and covariance of the rows of each matrix.

    Parameters
    ----------
    samples : (..., n, size) ndarray
    weights : (..., n) ndarray
        They must sum to 1.

    Returns
    -------
    mean : (..., size) ndarray
    covariance : (..., size, size) ndarray
    """
    mean = np.vecmat(weights, samples)
    deviations = samples - mean[..., None, :]
    return mean, deviations.mT @ (weights[..., None] * deviations)


def normalise_rows(logits: Array) -> Array:
    """Apply the softmax function along the last axis, in place.

    Parameters
    ----------
    logits : (..., k) float64 ndarray
        C-contiguous. Unnormalised log probabilities, which are overwritten with probabilities.

    Returns
    -------
    (...) ndarray
        The log-sum-exp of each original row.
    """
    log_sums = np.empty(logits.shape[:-1])
    _normalise_rows(logits.reshape(-1, logits.shape[-1], copy=False), log_sums.reshape(-1))
    return log_sums


@jit_nogil
def _normalise_rows(logits: Array, log_sums: Array) -> None:
    row_count, column_count = logits.shape
    for n in range(row_count):
        max_logit = -np.inf
        total = 0.0
        for i in range(column_count):
            max_logit = logits[n, i] if logits[n, i] > max_logit else max_logit
        for i in range(column_count):
            logits[n, i] = _approximate_exp(logits[n, i] - max_logit)
            total += logits[n, i]
        for i in range(column_count):
            logits[n, i] /= total
        log_sums[n] = max_logit + math.log(total)


@jit_inline
def _approximate_exp(x: float) -> float:
    """Return exp(x) for x ≤ 0, to eight digits, or 0 below −20. Unlike the C library's, it is vectorized."""
    t = max(x, -20.0) / 64
    # The Taylor series of exp(x / 64), then squared six times.
    y = 1 + t * (
        1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * (1 / 720 + t * (1 / 5040 + t / 40320))))))
    )
    for _ in range(6):
        y *= y
    return y if x > -20 else 0.0
