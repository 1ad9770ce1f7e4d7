"""Checks of estimators' parameters."""

from typing import Any

import numpy as np

from streamsvd.errors import InputError


def require_between(name: str, value: Any, low: float, high: float) -> None:
    if not (isinstance(value, int | float | np.number) and low <= value <= high):
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")


def require_choice(name: str, value: Any, *choices: str) -> None:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
