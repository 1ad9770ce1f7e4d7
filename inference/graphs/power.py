"""How large a power rs-RSVD needs: the thresholds of the thesis's section 2.3."""

import math
from typing import NamedTuple

from streamsvd.engine import InputError


class PowerAdvice(NamedTuple):
    """Least values of `RsRSVD`'s `power`, for a signal-to-noise ratio of ``n ** (beta / 2)``.

    Attributes
    ----------
    recovery
        Above ``1 / beta``: blocks are recovered exactly as n grows.
    optimal_rate
        From ``1 + 1 / beta``: the error falls as that of exact eigenvectors does. This is the
        thesis's advice for clustering.
    intervals
        From ``2 + 1 / beta``: ellipses and intervals hold.
    """

    recovery: int
    optimal_rate: int
    intervals: int
    beta: float


def advise_power(
    n: int,
    *,
    mean_degree: float | None = None,
    values: tuple[float, float] | None = None,
    rectangular: bool = False,
) -> PowerAdvice:
    """The `power` for `RsRSVD` that the thesis advises, from sparsity or from measured values.

    Parameters
    ----------
    n
        The number of nodes, or the longer side of the matrix.
    mean_degree
        Entries in a row, on average. This ignores constants, and so advises too little where
        blocks are weakly separated.
    values
        The last eigenvalue or singular value that is wanted, and the next: of a `BlockKrylov`
        result, ``(result.values[-1], result.next_value)``.
    rectangular
        Advise for `svd`, where a power g makes ``2 g + 1`` products.
    """
    if (mean_degree is None) == (values is None):
        raise InputError("Give either mean_degree or values.")
    if not n > 1:
        raise InputError(f"n must be at least 2, not {n!r}.")
    if values is None:
        assert mean_degree is not None
        if not 1 < mean_degree <= n:
            raise InputError(f"mean_degree must be above 1 and at most n, not {mean_degree!r}.")
        beta = math.log(mean_degree) / math.log(n)
    else:
        if values[1] is None or not abs(values[0]) > abs(values[1]):
            raise InputError(f"No power separates {values}: the first must be larger in magnitude.")
        beta = 2 * math.log(abs(values[0] / values[1])) / math.log(n) if values[1] else math.inf
    threshold = round(1 / beta, 9)  # so that rounding does not cost a pass at beta = 1/2
    products = math.floor(threshold) + 1, math.ceil(1 + threshold), math.ceil(2 + threshold)
    recovery, optimal_rate, intervals = (count // 2 if rectangular else count for count in products)
    return PowerAdvice(recovery, optimal_rate, intervals, beta)
