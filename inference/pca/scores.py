"""Samples with gaps: the posterior mean of their coordinates, given the entries that they have."""

from dataclasses import dataclass, replace

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Fold, Operator, Output, Panel

from ..lowrank.regressions import TermLayout, solve
from .features import Features, Scaling

_SAMPLED_ENTRIES, _SAMPLED_ROWS = 200_000, 256
# With nearly as many components as features, EM run to the end would leave no noise and overfit.
_NOISE_ROUNDS = 6


@dataclass(frozen=True)
class Latent:
    """A standardised sample is ``vectors @ z`` plus `noise`, where `z` has `variances`."""

    vectors: Panel
    variances: Array
    noise: float
    scaling: Scaling

    def coordinates(self, A: Operator) -> Panel:
        """The posterior mean of `z` for each row of `A`, in one pass."""
        variances, noise = self._floored()
        # float32 serves while its rounding, times the largest variance, stays below the noise.
        single = A.dtype == np.float32 and noise > 1e-5 * variances.max()
        layout = TermLayout(len(variances), np.float32 if single else np.float64)

        def finish(sums: Array, _: object, out: Array) -> None:
            for part in layout.slices(len(sums)):
                out[part] = self._solve(layout, sums[part])[0]

        fold = self._fold(layout)._replace(finish=finish, outputs=[Output(layout.size, float)])
        return self.scaling.observed(A).fold(fold).panels[0]

    def scores(self, A: Operator) -> Panel:
        """The projection of each row once its gaps are imputed: ordinary PCA if it has none."""
        variances, noise = self._floored()
        # The normal equations turn U'(observed + imputed) into this multiple of z.
        return engine.lazy(lambda z: z * (1 + noise / variances), self.coordinates(A))

    def with_learned_noise(self, A: Operator, features: Features) -> "Latent":
        """With the noise variance fitted by EM to evenly spaced rows, in one pass at most."""
        a_row = features.moments.counts.sum() / A.shape[0]
        step = int(A.shape[0] / max(_SAMPLED_ENTRIES / a_row, _SAMPLED_ROWS))
        sample = A.select(rows=slice(0, None, step)) if step > 1 else A
        layout = TermLayout(len(self.variances), np.float64)
        (sums,), _ = self.scaling.observed(sample).fold(self._fold(layout))
        fitted = self
        for _ in range(_NOISE_ROUNDS):

            def misfit(block: Array, model: Latent = fitted) -> Array:
                parts = (model._solve(layout, block[part])[1] for part in layout.slices(len(block)))
                return np.array([sum(parts), layout.counts(block).sum()])

            squares, entries = engine.reduce_rows("noise", misfit, sums)
            fitted = replace(fitted, noise=squares / entries if entries else fitted.noise)
        return fitted

    def _fold(self, layout: TermLayout) -> Fold:
        def terms(vectors: Array) -> Array:
            return layout.terms(vectors.astype(float), None, np.ones(len(vectors)), offsets=False)

        layout.require_room(f"Scoring samples with gaps on {layout.size} components")
        return layout.fold("scores", engine.lazy(terms, self.vectors, out=layout.output))

    def _solve(self, layout: TermLayout, sums: Array) -> tuple[Array, float]:
        variances, noise = self._floored()
        equations = layout.equations(sums)
        means, _, misfits = solve(equations, np.full(len(sums), noise), np.diag(1 / variances))
        return means, float(misfits.sum())

    def _floored(self) -> tuple[Array, float]:
        """A component without variance gets so little that it is left out."""
        least = 1e-12 * (self.variances.max() or 1)
        return np.maximum(self.variances, 1e-6 * least), max(self.noise, least)
