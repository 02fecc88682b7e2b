"""The disk cache of compiled kernels. This is the only module that uses numba's private interfaces.

Two things are needed that ``cache=True`` does not give:

- Invalidation when any file of `spinetrace.core` changes. Numba checks only the kernel's own file, and so would load
  machine code that contains an outdated callee from another file.
- A lock between processes that add signatures to one kernel's index.

Numba 0.68 has no public hook for the lock. Its setting ``NUMBA_CACHE_LOCATOR_CLASSES`` could change the invalidation,
but applies to every library in the process, including napari. If an upgrade changes the private interfaces, kernels
are compiled without a cache, and ``tests/core/test_kernel_cache.py`` fails.
"""

import hashlib
import logging
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

from filelock import FileLock

_logger = logging.getLogger(__name__)


def enable_cache(dispatcher: Any) -> None:
    """Attach the disk cache to a kernel, or leave the kernel uncached if that is not possible.

    Parameters
    ----------
    dispatcher : numba dispatcher
        The result of `numba.njit`, not yet compiled.
    """
    try:
        function_cache = _build_cache_class()(dispatcher.py_func)
        # A cache that ignored the custom locators would load outdated machine code.
        if function_cache._impl.locator.get_source_stamp() == _hash_core_sources():
            dispatcher._cache = function_cache
    except Exception:  # no cache directory is writable, or numba's private interfaces have changed
        _logger.debug("The kernel %s is compiled without a disk cache.", dispatcher, exc_info=True)


def is_missing_from_cache(dispatcher: Any, signature: tuple[Any, ...]) -> bool:
    """Return whether compiling a signature in another process would save this process from compiling it.

    Parameters
    ----------
    dispatcher : numba dispatcher
        The kernel.
    signature : tuple of numba types
        The types of its arguments.

    Returns
    -------
    bool
        False if the signature is cached already, or if the kernel has no cache.
    """
    with suppress(Exception):  # numba's private interfaces have changed
        if isinstance(dispatcher._cache, _build_cache_class()):
            return dispatcher._cache.load_overload(signature, dispatcher.targetctx) is None
    return False


@cache
def _hash_core_sources() -> bytes:
    """Return the digest of `spinetrace.core`, computed once for each process."""
    return _hash_directory(files("spinetrace.core"))


def _hash_directory(directory: Traversable) -> bytes:
    """Return the SHA-256 digest of the Python files under `directory`."""
    digest = hashlib.sha256()
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            digest.update(_hash_directory(entry))
        elif entry.name.endswith(".py"):
            digest.update(entry.read_bytes())
    return digest.digest()


@cache
def _build_cache_class() -> type[Any]:
    """Subclass numba's function cache. This is deferred so that a change in numba cannot fail an import."""
    caching: Any = import_module("numba.core.caching")
    overrides = {"get_source_stamp": staticmethod(_hash_core_sources)}

    class _CoreCacheImplementation(caching.CompileResultCacheImpl):  # type: ignore[misc]
        _locator_classes = tuple(
            type(locator.__name__, (locator,), overrides) for locator in caching.CacheImpl._locator_classes
        )

    class _CoreCache(caching.FunctionCache):  # type: ignore[misc]
        _impl_class = _CoreCacheImplementation

        def load_overload(self, *args: Any, **kwargs: Any) -> Any:
            """Return the cached machine code, or None, which makes numba compile it."""
            with suppress(Exception):
                return super().load_overload(*args, **kwargs)
            return None

        def save_overload(self, *args: Any, **kwargs: Any) -> None:
            """Save under a lock: concurrent writers would give two signatures the same data file."""
            with suppress(Exception), FileLock(f"{self.cache_path}/saving.lock"):
                super().save_overload(*args, **kwargs)

    return _CoreCache
