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
    """Compile a serial loop that releases the GIL. Kernels do not check bounds."""

    def compiled(function: Function) -> Function:
        jit = {"nogil": True, "error_model": "numpy"} | options
        try:
            return cast(Function, numba.njit(cache=True, **jit)(function))
        except RuntimeError:  # no folder can be written, so there is nowhere to cache
            return cast(Function, numba.njit(**jit)(function))

    return compiled if function is None else compiled(function)
