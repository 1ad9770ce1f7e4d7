"""Checks of arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamsvd.errors import InputError


def require_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}.")


def require_between(name: str, value: Any, low: float, high: float) -> None:
    if not (isinstance(value, int | float | np.number) and low <= value <= high):
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    # By type too, because 0 is not False here, and an array cannot be compared.
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
