"""Columns of integers that name things, and that a curve through their values would misread."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from streamsvd.engine import Array, InputError

from .rows import Batch
from .study import Study

_ID_NAME = re.compile(r"(^|[\W_])(?i:id)$|[a-z](Id|ID)$")
_LEAST_VALUES, _MANY_VALUES = 50, 500
_LEAST_PAIRS = 25
_LEAST_FILL = 0.3
_LEAST_RATIO, _LEAST_Z = 1.1, 3


def refuse_identifiers(
    study: Study, samples: Sequence[Batch], names: Iterable[str], targets: Sequence[str]
) -> None:
    """Ask about any of the `names` that is called an id, or whose neighbouring values have no
    more in common than distant ones do, in all the `targets`, while its equal values have.
    """
    for name in names:
        if name in study.categories or name in study.continuous:
            continue
        values = np.concatenate([sample[name] for sample in samples])
        if (values != np.round(values)).any() or len(
            distinct := np.unique(values)
        ) <= _LEAST_VALUES:
            continue
        # With clusters, an amount that is the same throughout a cluster is to be expected.
        is_dense = len(distinct) >= _LEAST_FILL * np.ptp(distinct)
        suspect = is_dense or (len(distinct) > _MANY_VALUES and study.clusters is None)
        suspect |= name == study.sampling.cluster
        if _ID_NAME.search(name) or (suspect and _are_rough(samples, values, targets)):
            raise InputError(
                f"Column {name!r} holds integers that look like ids, and a curve through ids "
                f"adjusts for nothing. If they name groups of rows, pass categorical={[name]}. If "
                f"they only number the rows, leave it out. If they are amounts, pass "
                f"continuous={[name]}."
            )


def _are_rough(samples: Sequence[Batch], values: Array, targets: Sequence[str]) -> bool:
    """Whether each target differs more between neighbouring values than within those values.

    Each pair is its own yardstick: an amount's thin tail has many values, and often more noise.
    """
    rows = Batch.join([Batch(s.index, {name: s[name] for name in targets}) for s in samples])
    order = np.lexsort((rows.uniforms(0), values))
    same = np.diff(values[order]) == 0
    if np.count_nonzero(same) < _LEAST_VALUES:
        return False
    codes = np.cumsum(~same)

    def by_pair(amounts: Array) -> Array:
        return np.convolve(np.bincount(codes, amounts * same), [1, 1], "valid")

    counts = by_pair(np.ones(len(same)))
    if np.count_nonzero(paired := counts > 0) < _LEAST_PAIRS:
        return False
    for name in targets:
        target = rows[name] if isinstance(rows[name], np.ndarray) else rows.keys(name)
        steps = np.abs(np.diff(target[order]))
        within, between = by_pair(steps)[paired] / counts[paired], steps[~same][paired]
        noise = np.std(between - within) / len(within) ** 0.5
        if between.mean() <= max(_LEAST_RATIO * within.mean(), within.mean() + _LEAST_Z * noise):
            return False
    return True
