"""Samples with gaps: the posterior mean of their coordinates, given the entries that they have."""

from dataclasses import dataclass, replace

import numpy as np

from streamsvd import engine
from streamsvd.engine import Array, Fold, MemoryArray, Operator, Output, Panel

from ..lowrank.regressions import TermLayout, solve
from .completed import Completed
from .features import Features, Scaling

# The noise is one number, which this many entries fix to well within 1%.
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
        variances, noise = self.floored()
        # float32 serves while its rounding, times the largest variance, stays below the noise.
        single = A.dtype == np.float32 and noise > 1e-5 * variances.max()
        layout = TermLayout(len(variances), np.float32 if single else np.float64)

        def finish(sums: Array, _: object, out: Array) -> None:
            for part in layout.slices(len(sums)):
                out[part] = self.solve(layout, sums[part])[0]

        fold = self.fold(layout)._replace(finish=finish, outputs=[Output(layout.size, float)])
        return self.scaling.observed(A).fold(fold).panels[0]

    def posteriors(self, A: Operator) -> list[Panel]:
        """The mean and the packed covariance of `z` for each row of `A`, in one pass."""
        layout = TermLayout(len(self.variances), np.float64)

        def finish(sums: Array, _: object, means: Array, covariances: Array) -> None:
            for part in layout.slices(len(sums)):
                means[part], covariances[part], _ = self.solve(layout, sums[part])

        outputs = [Output(layout.size, float), Output(layout.packed, float)]
        fold = self.fold(layout)._replace(finish=finish, outputs=outputs)
        return self.scaling.observed(A).fold(fold).panels

    def completed(self, A: Operator, z: Panel) -> Operator:
        """`A` standardised, with what the coordinates `z` expect in its gaps."""
        vectors = engine.cast(self.vectors, np.float64)
        return Operator(Completed(self.scaling.observed(A), z, vectors))

    def impute(self, A: Operator) -> Panel:
        """Dense `A` with its gaps filled, in two passes."""
        means, scales = map(MemoryArray, self.scaling[:2])
        columns = {"vectors": self.vectors, "means": means, "scales": scales}
        inputs, outputs = [self.coordinates(A)], [Output(A.shape[1], A.dtype)]
        return A.sweep_rows("impute", _fill, inputs, outputs, columns=columns).panels[0]

    def project(self, A: Operator, scaling: Scaling, vectors: Panel) -> Panel:
        """`A` imputed, after `scaling`, times `vectors`. The means must be this model's."""
        z = self.coordinates(A)
        if vectors is self.vectors:
            # The normal equations turn U'(observed + imputed) into this multiple of z.
            variances, noise = self.floored()
            return engine.lazy(lambda rows: rows * (1 + noise / variances), z)
        factors = MemoryArray(self.scaling.scales / scaling.scales)
        return self.completed(A, z).apply(engine.scale_rows(vectors, factors))

    def with_learned_noise(self, A: Operator, features: Features) -> "Latent":
        """With the noise variance fitted by EM to evenly spaced rows, in one pass at most."""
        a_row = features.moments.counts.sum() / A.shape[0]
        step = int(A.shape[0] / max(_SAMPLED_ENTRIES / a_row, _SAMPLED_ROWS))
        sample = A.select(rows=slice(0, None, step)) if step > 1 else A
        layout = TermLayout(len(self.variances), np.float64)
        (sums,), _ = self.scaling.observed(sample).fold(self.fold(layout))
        fitted = self
        for _ in range(_NOISE_ROUNDS):

            def misfit(block: Array, model: Latent = fitted) -> Array:
                parts = (model.solve(layout, block[part])[2] for part in layout.slices(len(block)))
                return np.array([sum(map(np.sum, parts)), layout.counts(block).sum()])

            squares, entries = engine.reduce_rows("noise", misfit, sums)
            fitted = replace(fitted, noise=squares / entries if entries else fitted.noise)
        return fitted

    def fold(self, layout: TermLayout) -> Fold:
        """The fold that adds up each row's normal equations."""

        def terms(vectors: Array) -> Array:
            return layout.terms(vectors.astype(float), None, np.ones(len(vectors)), offsets=False)

        layout.require_room(f"Scoring samples with gaps on {layout.size} components")
        return layout.fold("scores", engine.lazy(terms, self.vectors, out=layout.output))

    def solve(self, layout: TermLayout, sums: Array) -> tuple[Array, Array, Array]:
        """The means, packed covariances and misfits that the `sums` of `fold` give."""
        variances, noise = self.floored()
        equations = layout.equations(sums)
        return solve(equations, np.full(len(sums), noise), np.diag(1 / variances))

    def floored(self) -> tuple[Array, float]:
        """A component without variance gets so little that it is left out."""
        least = 1e-12 * (self.variances.max() or 1)
        return np.maximum(self.variances, 1e-6 * least), max(self.noise, least)


def _fill(block: Array, z: Array, out: Array, vectors: Array, means: Array, scales: Array) -> None:
    out[...] = np.where(np.isnan(block), z @ vectors.T * scales + means, block)
