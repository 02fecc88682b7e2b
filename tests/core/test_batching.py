"""Coroutines that await batched functions get their own results, from as few calls as their shapes allow."""

import numpy as np
import pytest

from spinetrace.core.numerics.batching import batched, batched_nogil, gather, run_batched
from spinetrace.core.numerics.threads import open_threads


def test_calls_are_stacked_by_shape_and_option():
    batch_shapes = []

    @batched
    def scale_rows(rows, *, factor):
        batch_shapes.append((rows.shape, factor))
        return (factor * rows,)

    async def scale_twice(row, factor):
        (scaled,) = await scale_rows(row, factor=factor)
        return (await scale_rows(scaled, factor=factor))[0].tolist()

    inputs = [([1, 2], 2), ([3], 2), ([4, 5], 2), ([6, 7], 3)]
    results = run_batched(scale_twice(np.array(row), factor) for row, factor in inputs)
    assert results == [[4, 8], [12], [16, 20], [54, 63]]
    assert sorted(batch_shapes) == sorted(2 * [((2, 2), 2), ((1, 1), 2), ((1, 2), 3)])


def test_objects_that_iterate_longer_rejoin_the_batch():
    final_batch_sizes = []

    @batched
    def increment_values(values):
        return (values + 1,)

    @batched
    def negate_values(values):
        final_batch_sizes.append(len(values))
        return (-values,)

    async def count_to(limit):
        value = np.array(0)
        while value < limit:
            (value,) = await increment_values(value)
        return (await negate_values(value))[0]

    assert run_batched([gather(map(count_to, [1, 4])), gather(map(count_to, [2]))]) == [[-1, -4], [-2]]
    assert final_batch_sizes == [3]


@batched_nogil
def invert_matrices(matrices):
    return (np.linalg.inv(matrices),)


async def invert_value(value):
    return (await invert_matrices(np.full((1, 1), value)))[0].item()


@pytest.mark.parametrize("thread_count", [1, 3])
def test_results_from_workers_keep_their_order(thread_count):
    values = np.arange(1.0, 60)
    with open_threads(thread_count) as threads:
        np.testing.assert_allclose(run_batched(map(invert_value, values), threads), 1 / values)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_error_in_a_batch_reaches_the_caller(thread_count):
    with open_threads(thread_count) as threads, pytest.raises(np.linalg.LinAlgError):
        run_batched(map(invert_value, np.arange(-10.0, 10)), threads)
