"""A fitted completion, whichever method made it, addressed by row and column positions."""

from dataclasses import dataclass, replace

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Panel

from ..lowrank.moments import trace_weights
from ..lowrank.sides import Side
from .units import COUNT, DEVIATION, HIGH, LOW, MEAN, variance_factors


@dataclass(frozen=True)
class Model:
    """An entry is ``shift + scale * (inner product of factors)``, kept within `bounds`.

    Beside factors and counts, each side has ``means`` and packed ``covariances``, which give an
    estimate's variance, and ``noise``, the ratio of its noise variance to the overall one. If the
    columns have ``units`` of their own, their factors are in those, and the rest is standardised.

    `noise` is the noise variance over ``scale ** 2``, or None if it is unknown. A method without
    offsets has a `fallback`: the mean and variance to use where a row or column has no entries.
    """

    method: str
    rank: int
    rows: Side
    columns: Side
    shift: float
    scale: float
    noise: float | None
    symmetric: bool
    bounds: tuple[float, float] = (-np.inf, np.inf)
    fallback: tuple[float, float] | None = None

    @property
    def standardised(self) -> bool:
        return "units" in self.columns.panels

    def in_units(self, units: Panel) -> "Model":
        """This model of standardised columns, as one of the columns themselves."""

        def restored(factors: Array, own: Array) -> Array:
            scaled = factors * own[:, DEVIATION, None]
            scaled[:, -1] += own[:, MEAN]  # which meets the rows' constant
            return np.asarray(scaled)

        side = self.columns
        factors = engine.map_rows("factors", restored, side.panels["factors"], units)
        panels = {**side.panels, "factors": factors, "units": units}
        columns = Side(side.ids, panels, {**side.unseen, "units": np.zeros((1, units.shape[1]))})
        return replace(self, columns=columns, bounds=(-np.inf, np.inf))

    def limits(self, columns: Array) -> tuple[Array | float, Array | float]:
        """The ends of each column's scale. They are NaN if nothing is known of its units."""
        if not self.standardised:
            return self.bounds
        units = self.columns.take("units", columns)
        units[units[:, COUNT] == 0] = np.nan
        return units[:, LOW], units[:, HIGH]

    def means(self, rows: Array, columns: Array) -> Array:
        """The estimates of the entries ``(rows[t], columns[t])``, before clipping."""
        return self._in_blocks(rows, columns, with_variances=False).ravel()

    def estimates(self, rows: Array, columns: Array) -> Array:
        """`means`, within the `limits`."""
        return np.asarray(np.clip(self.means(rows, columns), *self.limits(columns)))

    def moments(self, rows: Array, columns: Array) -> tuple[Array, Array, Array]:
        """`means`, their variances, and the variances of the noise in new readings."""
        means, variances, noise = self._in_blocks(rows, columns, with_variances=True)
        return means, variances, noise

    def _in_blocks(self, rows: Array, columns: Array, with_variances: bool) -> Array:
        names = self.rows.panels if with_variances else ["factors"]
        step = engine.block_height(
            8 * sum(engine.row_bytes(self.rows.panels[name]) for name in names)
        )
        out = np.empty((3 if with_variances else 1, len(rows)))
        # Neighbouring rows are read together from a model that is on disk.
        order = np.argsort(rows, kind="stable")

        def fill(start: int) -> None:
            part = order[start : start + step]
            out[:, part] = self._block(rows[part], columns[part], with_variances)

        engine.run("predict", fill, range(0, len(rows), step), local=True)
        return out

    def _block(self, rows: Array, columns: Array, with_variances: bool) -> Array:
        left, right = self.rows.take("factors", rows), self.columns.take("factors", columns)
        results = [self.shift + self.scale * np.einsum("ij,ij->i", left, right, dtype=np.float64)]
        if with_variances:
            spread = self._spread(rows, columns)
            if self.symmetric:
                # On the diagonal the row's error and the column's are one and the same.
                twice = np.where((rows == columns) & (rows >= 0), 2, 1)
                spread = (spread + self._spread(columns, rows)) / 2
                spread[0] *= twice
            if self.standardised:
                spread = np.maximum(spread, 1e-300)  # as a factor may be infinite
                spread *= variance_factors(self.columns.take("units", columns))
            results += list(self.scale**2 * spread)
        if self.fallback is not None:
            unseen = self.rows.take("counts", rows) * self.columns.take("counts", columns) == 0
            for result, value in zip(results, self.fallback, strict=False):
                result[unseen] = value
        return np.array(results)

    def _spread(self, rows: Array, columns: Array) -> Array:
        """The standardised variances of the estimates, and of the noise."""
        (rows, i), (columns, j) = (np.unique(at, return_inverse=True) for at in (rows, columns))
        sides = (self.rows, rows), (self.columns, columns)
        left, right = (side.take("means", at).astype(np.float64) for side, at in sides)
        C, D = (side.take("covariances", at).astype(np.float64) for side, at in sides)
        crossed = 0
        if self.fallback is None:  # the last coefficient is an offset, which multiplies 1
            left[:, -1] = right[:, -1] = 1
            crossed = self.rank
        variances = _variances(i, j, left, right, C, D, trace_weights(left.shape[1]), crossed)
        ratios = self.rows.take("noise", rows)[i] * self.columns.take("noise", columns)[j]
        return np.array([np.maximum(variances, 0), ratios * (self.noise or 0)])

    def with_noise(self, variance: float | None) -> "Model":
        return replace(self, noise=None if variance is None else variance / self.scale**2)


@engine.kernel(fastmath={"contract", "reassoc"})
def _variances(
    rows: Array,
    columns: Array,
    left: Array,
    right: Array,
    C: Array,
    D: Array,
    weights: Array,
    crossed: int,
) -> Array:
    """``f' C f + t' D t``, plus ``trace(C D)`` over the first `crossed` coefficients."""
    out = np.empty(len(rows))
    for pair in range(len(rows)):
        i, j = rows[pair], columns[pair]
        t, f, of_row, of_column = left[i], right[j], C[i], D[j]
        total, place = 0.0, np.uint64(0)
        for a in range(len(t)):
            for b in range(np.uint64(a + 1)):
                term = of_row[place] * f[a] * f[b] + of_column[place] * t[a] * t[b]
                if a < crossed:
                    term += of_row[place] * of_column[place]
                total += weights[place] * term
                place += np.uint64(1)
        out[pair] = total
    return out
