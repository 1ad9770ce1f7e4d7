"""What an estimate of the covariance matrix gives; and the quick one, from observed shares."""

from typing import NamedTuple, Protocol

import numpy as np

from streamsvd.engine import Array, Operator, Panel

from .features import Features, Scaling


class GapModel(Protocol):
    """Gives each gap its expected value, given the rest of its row."""

    def impute(self, A: Operator) -> Panel:
        """Dense `A` with its gaps filled."""

    def project(self, A: Operator, scaling: Scaling, vectors: Panel) -> Panel:
        """`A` imputed, after `scaling`, times `vectors`."""


class Estimate(NamedTuple):
    """The `covariance` of the features after `scaling`, and its `diagonal`.

    Without a `gap_model` of its own, gaps are filled from the components.
    """

    covariance: Array | Operator
    diagonal: Array
    scaling: Scaling
    gap_model: GapModel | None = None
    converged: bool = True

    def rescaled(self, scales: Array) -> "Estimate":
        """The same, for features that are divided by `scales` instead."""
        factors, Q = self.scaling.scales / scales, self.covariance
        return self._replace(
            covariance=Q.scale(factors, factors)
            if isinstance(Q, Operator)
            else Q * np.outer(factors, factors),
            diagonal=self.diagonal * factors**2,
            scaling=self.scaling._replace(scales=scales),
        )


def estimate_by_rates(A: Operator, features: Features) -> Estimate:
    """For features that go missing independently of each other. It takes no pass of its own."""
    scaling, n = features.scaling(standardize=True), features.n_samples
    diagonal = features.variances(1) / scaling.scales**2
    divisors = features.moments.counts.clip(1) / n * np.sqrt(n - 1)
    return Estimate(products_over(A, features, scaling, divisors, diagonal), diagonal, scaling)


def products_over(
    A: Operator, features: Features, scaling: Scaling, divisors: Array, diagonal: Array
) -> Operator:
    """``Y'Y / (divisor_j divisor_l)`` with `diagonal`, where `Y` has zeros in its gaps."""
    counts, means, squares = features.moments
    weighted = scaling._replace(scales=scaling.scales * divisors)
    Y = weighted.complete(A) if features.complete else weighted.filled(A)
    own = (squares + counts * (means - scaling.means) ** 2) / weighted.scales**2
    return Y.gram_operator().add_diagonal(diagonal - own)
