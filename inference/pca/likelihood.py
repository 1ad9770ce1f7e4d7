"""The log-likelihood of rows under probabilistic PCA."""

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, MemoryArray, NotFiniteError, Operator, Output, Panel

from ..lowrank.moments import unpack
from ..lowrank.regressions import TermLayout
from .scores import Latent


def log_likelihood(model: Latent, A: Operator, absent_is_missing: bool) -> Panel:
    """The log density of each row's observed entries. The model's vectors must be orthonormal."""
    A = A.edit(lambda values: values, dtype=np.float64) if A.dtype != np.float64 else A
    if A.traits.dense or not absent_is_missing:
        try:
            return _of_complete_rows(model, A)
        except NotFiniteError:
            pass  # NaN is a gap; infinity is refused again below
    return _of_gappy_rows(model, A)


def _of_complete_rows(model: Latent, A: Operator) -> Panel:
    (variances, noise), (means, scales, _) = model.floored(), model.scaling
    Y, left = model.scaling.complete(A), A.shape[1] - len(variances)
    scores = Y.apply(engine.cast(model.vectors, np.float64))
    if A.traits.dense:
        lengths, common = Y.row_sums(2), 0.0
    else:  # what each stored entry adds to the squared length of a row of zeros
        data = {"means": MemoryArray(means), "scales": MemoryArray(scales)}
        excess = A.edit(lambda x, means, scales: x * (x - 2 * means) / scales**2, columns=data)
        lengths, common = excess.row_sums(), float(np.sum((means / scales) ** 2))
    volume = np.log(variances + noise).sum() + left * np.log(noise) + 2 * np.log(scales).sum()
    volume += A.shape[1] * np.log(2 * np.pi)

    def density(along: Array, length: Array) -> Array:
        across = np.maximum(length + common - (along**2).sum(axis=1), 0) / noise if left else 0
        return np.asarray(-(volume + along**2 @ (1 / (variances + noise)) + across) / 2)

    return engine.map_rows("score", density, scores, lengths)


def _of_gappy_rows(model: Latent, A: Operator) -> Panel:
    (variances, noise), layout = model.floored(), TermLayout(len(model.variances), np.float64)
    logs = {"logs": MemoryArray(np.log(model.scaling.scales))}
    stretches = A.edit(lambda values, logs: 0 * values + logs, columns=logs).row_sums()

    def finish(sums: Array, data: dict[str, Array], out: Array) -> None:
        for part in layout.slices(len(sums)):
            _, h, squares, counts = layout.equations(sums[part])
            means, covariances, _ = model.solve(layout, sums[part])
            volumes = np.log(variances).sum() - np.linalg.slogdet(unpack(covariances))[1]
            distances = (squares - np.einsum("ij,ij->i", means, h)) / noise
            out[part] = -(counts * np.log(2 * np.pi * noise) + volumes + distances) / 2
        out -= data["stretches"]

    fold = model.fold(layout)._replace(rows={"stretches": stretches})
    fold = fold._replace(finish=finish, outputs=[Output(None, np.float64)])
    return model.scaling.observed(A).fold(fold).panels[0]
