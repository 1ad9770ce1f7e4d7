"""The assumed dependence between the two potential intermediates."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

from streamsvd.errors import InputError

GAUSSIAN, FGM, FRANK, CLAYTON = range(4)


@dataclass(frozen=True)
class Copula:
    """A one-parameter copula for (M1, M0) given the covariates. The data cannot identify it."""

    parameter: float
    family: ClassVar[int]
    _domain: ClassVar[str]

    def __post_init__(self) -> None:
        value = self.parameter
        if not (isinstance(value, Real) and math.isfinite(value) and self._allows(value)):
            raise InputError(
                f"{type(self).__name__}({value!r}): the parameter must be a number {self._domain}."
            )
        object.__setattr__(self, "parameter", float(value))

    def __str__(self) -> str:
        return f"{type(self).__name__.removesuffix('Copula')}({self.parameter:g})"

    @staticmethod
    def _allows(value: float) -> bool:
        raise InputError("Choose GaussianCopula, ClaytonCopula, FrankCopula or FGMCopula.")


class GaussianCopula(Copula):
    """Normal dependence with correlation `parameter` in (-1, 1); 0 is independence."""

    family, _domain = GAUSSIAN, "strictly between -1 and 1"

    @staticmethod
    def _allows(value: float) -> bool:
        return abs(value) < 1


class FGMCopula(Copula):
    """Farlie-Gumbel-Morgenstern: weak dependence, with `parameter` in [-1, 1]."""

    family, _domain = FGM, "from -1 to 1"

    @staticmethod
    def _allows(value: float) -> bool:
        return abs(value) <= 1


class FrankCopula(Copula):
    """Symmetric dependence with light tails; `parameter` is not 0, and at most 30 in size."""

    family, _domain = FRANK, "from -30 to 30 other than 0 (for independence use GaussianCopula(0))"

    @staticmethod
    def _allows(value: float) -> bool:
        return 0 < abs(value) <= 30


class ClaytonCopula(Copula):
    """Positive dependence, strongest among low values; `parameter` is in (0, 20]."""

    family, _domain = CLAYTON, "above 0 and at most 20"

    @staticmethod
    def _allows(value: float) -> bool:
        return 0 < value <= 20
