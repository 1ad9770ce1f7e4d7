"""Checks of arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamsvd.errors import InputError, NotFiniteError
from streamsvd.kernels.spans import Array


def require_count(name: str, value: Any, least: int) -> None:
    """Refuse the argument `name` unless its `value` is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}.")


def require_between(name: str, value: Any, low: float, high: float) -> None:
    """Refuse the argument `name` unless its `value` is a number from `low` to `high`."""
    if not (isinstance(value, int | float | np.number) and low <= value <= high):
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")


def require_level(level: Any) -> None:
    """Refuse a `level` that cannot be the coverage of an interval."""
    if not (isinstance(level, float | np.floating) and 0 < level < 1):
        raise InputError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    """Refuse the argument `name` unless its `value` is one of `choices`."""
    # By type too, because 0 is not False here, and an array cannot be compared.
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def float_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype in which stored values are used: float32 if that is all they have."""
    stored = np.dtype(dtype)
    return np.dtype(np.float32 if stored.kind in "bf" and stored.itemsize <= 4 else np.float64)


def require_matrix(shape: Sequence[int], dtype: Any, what: object) -> None:
    """Refuse anything but real numbers in two dimensions, neither of them empty."""
    if len(shape) != 2 or not all(shape):
        raise InputError(
            f"{what} has shape {tuple(shape)}, but a matrix needs two dimensions, neither empty."
        )
    if np.dtype(dtype).kind == "c":
        raise InputError(f"{what} holds complex values ({dtype}); only real matrices work.")
    if np.dtype(dtype).kind not in "biuf":
        raise InputError(f"{what} holds values of type {dtype}, which are not numbers.")


def require_finite(summary: Array) -> None:
    """Check a small summary of a product, which is finite only if the whole product is."""
    if not np.isfinite(summary).all():
        raise NotFiniteError
