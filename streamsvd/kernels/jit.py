"""The one decorator that compiles kernels."""

from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


@overload
def kernel(function: Function, /) -> Function: ...
@overload
def kernel(**options: Any) -> Callable[[Function], Function]: ...
def kernel(function: Any = None, /, **options: Any) -> Any:
    """Compile a serial loop that releases the GIL. It checks bounds if NUMBA_BOUNDSCHECK is 1."""

    def compiled(function: Function) -> Function:
        jit = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True} | options
        # The cache does not tell a checked build from an unchecked one.
        cache = not numba.config.BOUNDSCHECK
        try:
            return cast(Function, numba.njit(cache=cache, **jit)(function))
        except RuntimeError:  # no folder can be written, so there is nowhere to cache
            return cast(Function, numba.njit(**jit)(function))

    return compiled if function is None else compiled(function)
