"""Fills numba's cache in parallel on first use.

numba compiles kernels serially, each at its first call. `kernels.json` lists the kernels and signatures of a typical
run, so that worker processes can compile them in advance. An unlisted kernel still compiles at its first call.
"""

import gc
import json
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from importlib import import_module
from importlib.resources import files
from pkgutil import resolve_name
from typing import Any

import numba

from spinetrace.core.numerics.compiled import KERNELS
from spinetrace.core.numerics.kernel_cache import is_missing_from_cache

SIGNATURES_FILE = files("spinetrace.io") / "kernels.json"
_MAX_WORKER_COUNT = 4  # the longest kernel alone takes a quarter of the time
_GC_THRESHOLD = 200_000  # allocations between garbage collections, which take 5% of the time at the default threshold
_lock = threading.Lock()
_is_warm = threading.Event()


def compile_kernels() -> None:
    """Block until the listed kernels are cached. Returns immediately if they already are."""
    with _lock:
        entries = [] if _is_warm.is_set() else json.loads(SIGNATURES_FILE.read_text())
        if entries and not all(map(_is_cache_ready, (entries[0], entries[-1]))):
            import loky  # slow to import

            # If a worker is killed, for example for lack of memory, the remaining kernels compile on first use.
            worker_count = min(loky.cpu_count(), _MAX_WORKER_COUNT)
            with (
                suppress(BrokenExecutor),
                loky.ProcessPoolExecutor(worker_count, initializer=gc.set_threshold, initargs=[_GC_THRESHOLD]) as pool,
            ):
                list(pool.map(_compile_entry, entries))
        _is_warm.set()


def start_background_compilation() -> None:
    """Compile and load the listed kernels in a daemon thread, so that the first run starts sooner."""

    def load_kernels() -> None:
        compile_kernels()
        for entry in json.loads(SIGNATURES_FILE.read_text()):
            _compile_entry(entry)

    if not (_is_warm.is_set() or _lock.locked()):
        threading.Thread(target=load_kernels, name="spinetrace-warm-up", daemon=True).start()


def is_compilation_finished() -> bool:
    """Return whether `compile_kernels` has completed in this process."""
    return _is_warm.is_set()


def list_compiled_signatures() -> Iterator[list[Any]]:
    """Yield an entry of `kernels.json` for each signature that this process has compiled."""
    for name, kernel in KERNELS.items():
        for signature in kernel.signatures:
            yield [name, [_serialize_type(argument_type) for argument_type in signature]]


def _is_cache_ready(entry: list[Any]) -> bool:
    """Return whether the kernel of `entry` is cached, or caching is unavailable."""
    kernel, signature = _resolve_entry(entry)
    return not is_missing_from_cache(kernel, signature)


def _compile_entry(entry: list[Any]) -> None:
    kernel, signature = _resolve_entry(entry)
    kernel.compile(signature)


def _resolve_entry(entry: list[Any]) -> tuple[Any, tuple[Any, ...]]:
    """Import the kernel of `entry`, and return it with its numba signature."""
    name, arguments = entry
    import_module(name.partition(":")[0])
    return KERNELS[name], tuple(map(_deserialize_type, arguments))


def _serialize_type(numba_type: Any) -> Any:
    """Return the JSON form of a numba scalar, array or tuple type."""
    if isinstance(numba_type, numba.types.Array):
        return f"{numba_type.dtype} {numba_type.ndim} {numba_type.layout}" + " readonly" * (not numba_type.mutable)
    if isinstance(numba_type, numba.types.BaseTuple):
        tuple_class = getattr(numba_type, "instance_class", None)
        return [
            tuple_class and f"{tuple_class.__module__}:{tuple_class.__qualname__}",
            *map(_serialize_type, numba_type),
        ]
    return str(numba_type)


def _deserialize_type(description: Any) -> Any:
    """Invert `_serialize_type`."""
    if isinstance(description, list):
        tuple_class, *element_descriptions = description
        return numba.types.BaseTuple.from_types(
            [_deserialize_type(element) for element in element_descriptions], tuple_class and resolve_name(tuple_class)
        )
    dtype, *array_fields = description.split()
    scalar_type = getattr(numba.types, dtype)
    if not array_fields:
        return scalar_type
    dimension_count, layout, *flags = array_fields
    return numba.types.Array(scalar_type, int(dimension_count), layout, readonly=bool(flags))
