"""The kernel cache uses numba's private interfaces. If an upgrade changes them, these tests fail and users do not."""

from pathlib import Path

import numba
import pytest
from numba.core import caching

from spinetrace.core.numerics import kernel_cache

SIGNATURE = (numba.int64,)


def add_one(value):
    return value + 1


def build_kernel():
    kernel = numba.njit(add_one)
    kernel_cache.enable_cache(kernel)
    return kernel


def count_cache_hits():
    kernel = build_kernel()
    assert kernel(1) == 2
    return sum(kernel.stats.cache_hits.values())


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    numba.config.reload_config()
    kernel_cache._build_cache_class.cache_clear()
    yield
    monkeypatch.undo()
    numba.config.reload_config()
    kernel_cache._build_cache_class.cache_clear()


def test_installed_numba_saves_and_loads_kernels_under_the_lock(tmp_path, monkeypatch):
    lock_paths = []
    make_lock = kernel_cache.FileLock
    monkeypatch.setattr(kernel_cache, "FileLock", lambda path: lock_paths.append(path) or make_lock(path))
    assert kernel_cache.is_missing_from_cache(build_kernel(), SIGNATURE)
    assert count_cache_hits() == 0
    assert [Path(path).is_relative_to(tmp_path) for path in lock_paths] == [True]
    assert not kernel_cache.is_missing_from_cache(build_kernel(), SIGNATURE)
    assert count_cache_hits() == 1


@pytest.mark.parametrize(
    ("owner", "attribute"),
    [
        (caching, "FunctionCache"),
        (caching.CacheImpl, "_locator_classes"),
        (caching.Cache, "_load_overload"),
        (caching.Cache, "_save_overload"),
    ],
)
def test_kernels_compile_uncached_if_a_private_interface_is_removed(monkeypatch, owner, attribute):
    monkeypatch.delattr(owner, attribute)
    assert [count_cache_hits(), count_cache_hits()] == [0, 0]


def test_kernels_compile_uncached_if_numba_ignores_the_source_stamp(monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    numba.config.reload_config()
    assert [count_cache_hits(), count_cache_hits()] == [0, 0]
    assert not kernel_cache.is_missing_from_cache(build_kernel(), SIGNATURE)
