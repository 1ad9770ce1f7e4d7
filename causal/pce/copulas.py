"""The assumed dependence between the two potential intermediates."""

from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

from streamsvd.engine import InputError

GAUSSIAN, FGM, FRANK, CLAYTON = range(4)


@dataclass(frozen=True)
class Copula:
    """A one-parameter copula for (M1, M0) given the covariates. The data cannot identify it."""

    parameter: float
    family: ClassVar[int]
    # The parameter lies within `_range` and is none of `_excluded`; `_domain` says so in words.
    _range: ClassVar[tuple[float, float]]
    _excluded: ClassVar[tuple[float, ...]] = ()
    _domain: ClassVar[str]

    def __post_init__(self) -> None:
        if type(self) is Copula:
            raise InputError("Choose GaussianCopula, ClaytonCopula, FrankCopula or FGMCopula.")
        value, (low, high) = self.parameter, self._range
        if not (isinstance(value, Real) and low <= value <= high and value not in self._excluded):
            raise InputError(
                f"{type(self).__name__}({value!r}): the parameter must be a number {self._domain}."
            )
        object.__setattr__(self, "parameter", float(value))

    def given_means(self, own_share: float) -> "Copula":
        """The copula of what is left by means in which the row itself has that share.

        Such means take that share of the noise, and add it to both intermediates alike. Only a
        Gaussian copula stays in its family, so the others are for shares too small to matter.
        """
        if self.family != GAUSSIAN:
            return self
        return GaussianCopula((self.parameter - own_share) / (1 - own_share))

    def __str__(self) -> str:
        return f"{type(self).__name__.removesuffix('Copula')}({self.parameter:g})"


class GaussianCopula(Copula):
    """Normal dependence with correlation `parameter` in (-1, 1); 0 is independence."""

    family, _domain = GAUSSIAN, "strictly between -1 and 1"
    _range = _excluded = (-1, 1)


class FGMCopula(Copula):
    """Farlie-Gumbel-Morgenstern: weak dependence, with `parameter` in [-1, 1]."""

    family, _domain = FGM, "from -1 to 1"
    _range = (-1, 1)


class FrankCopula(Copula):
    """Symmetric dependence with light tails; `parameter` is not 0, and at most 30 in size."""

    family, _domain = FRANK, "from -30 to 30 other than 0 (for independence use GaussianCopula(0))"
    _range, _excluded = (-30, 30), (0,)


class ClaytonCopula(Copula):
    """Positive dependence, strongest among low values; `parameter` is in (0, 20]."""

    family, _domain = CLAYTON, "above 0 and at most 20"
    _range, _excluded = (0, 20), (0,)


FAMILIES: dict[str, type[Copula]] = {
    "gaussian": GaussianCopula,
    "clayton": ClaytonCopula,
    "frank": FrankCopula,
    "fgm": FGMCopula,
}
