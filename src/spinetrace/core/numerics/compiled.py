"""Decorators that compile kernels with numba, and the integer casts that kernels use."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

from spinetrace.core.numerics.kernel_cache import enable_cache

Array = NDArray[Any]
to_unsigned = cast(Callable[[float], int], np.uint64)
"""Cast a computed index in an inner loop. A signed index needs a check for negative values, which prevents SIMD."""
to_runtime_int = cast(Callable[[int], int], np.int64)
"""Cast a constant that one kernel passes to another. Numba would otherwise compile the callee for each literal."""
KERNELS: dict[str, Any] = {}
"""The dispatchers of the modules imported so far, by ``module:name``."""

# These fast-math flags omit `nnan` and `ninf`, so NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "arcp", "nsz", "afn"}, "error_model": "numpy", "no_cfunc_wrapper": True}


def jit_nogil[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that releases the GIL.

    Threads come from a pool, never from numba's `parallel` option: napari runs parallel kernels itself, and on
    numba's workqueue layer two concurrent ones abort the process.

    Parameters
    ----------
    function : callable
        A numba-compatible function that runs for more than about 20 µs.

    Returns
    -------
    callable
        The dispatcher, which compiles on the first call with each signature and caches the result on disk.
    """
    return _compile_kernel(function, nogil=True)


def jit[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that holds the GIL, because it returns sooner than another thread could acquire it.

    Parameters
    ----------
    function : callable
        A numba-compatible function that runs for less than about 20 µs.

    Returns
    -------
    callable
        The cached dispatcher.
    """
    return _compile_kernel(function)


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a small kernel that LLVM inlines into the inner loops that call it."""
    return _compile_kernel(function, forceinline=True)


def _compile_kernel[F: Callable[..., Any]](function: F, **options: bool) -> F:
    """Create a cached dispatcher and add it to `KERNELS`."""
    dispatcher = numba.njit(**_OPTIONS, **options)(function)
    enable_cache(dispatcher)
    KERNELS[f"{function.__module__}:{function.__qualname__}"] = dispatcher
    return cast(F, dispatcher)
