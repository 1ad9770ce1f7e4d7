"""`SpectralEmbedding`."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from streamsvd import engine
from streamsvd.engine import Array, InputError, Panel, ResourceError, Solver

from ...lowrank.moments import unpack
from .. import plots as graph_plots
from ..estimator import GraphEstimator
from .positions import PLUGINS, Embedding, embed_graph, require_ellipses

_SIDES = ("rows", "columns", "senders", "receivers")
_MOST_POINTS, _MOST_ELLIPSES = 20_000, 12
# Covariances cost k^4 a node, which beyond this is too much to spend unasked.
_MOST_PICKLED = 20


class SpectralEmbedding(GraphEstimator):
    """A point for each node of a graph, with its covariance and confidence ellipse.

    `fit` takes an adjacency matrix, as an operator or anything that `as_operator` takes. An
    undirected graph is embedded by the eigenvectors of largest magnitude. A directed or bipartite
    one has two embeddings, from the singular vectors: of ``"rows"`` (also called ``"senders"``)
    and of ``"columns"`` (``"receivers"``). Methods take either as `side`.

    Covariances assume independent entries whose mean has rank `n_components`. They describe a
    node's point around its true one, up to one rotation that all nodes share.

    Parameters
    ----------
    n_components
        A number, ``"auto"`` for the values above the noise edge, or ``"elbow"``.
    method
        ``"adjacency"``, or ``"regularized"`` for the regularised Laplacian, which hubs do not
        dominate but which has no covariances.
    scaled
        Whether to multiply each unit vector by the square root of its value's magnitude.
    plugin
        How an entry's variance is estimated: ``"general"`` by its squared residual, for any
        weights, in one pass; ``"graph"`` by ``p (1 - p)``, for entries of 0 and 1, in none. Either
        keeps ``k (k + 1) / 2`` numbers a node, in a panel, from its first use.
    regularization
        This times the mean degree is added to every degree of the Laplacian.
    bipartite
        By default, true if a sparse matrix is not square, or the columns have ids of their own. A
        dense rectangle needs True.
    solver, tol, max_passes
        As for `streamsvd.eigh`.
    random_state
        A seed or a NumPy generator.

    Attributes
    ----------
    embedding_, sender_embedding_
        ``(rows, n_components_)``. A Dask array beyond the memory limit.
    receiver_embedding_
        The same for columns; `embedding_` itself for an undirected graph.
    eigenvalues_, residuals_, converged_, n_passes_
        Of the solve. Unless the graph is undirected they are singular values.
    kind_
        ``"undirected"``, ``"directed"`` or ``"bipartite"``.
    """

    def __init__(
        self,
        n_components: int | str = 2,
        *,
        method: str = "adjacency",
        scaled: bool = False,
        plugin: str = "general",
        regularization: float = 1.0,
        bipartite: bool | None = None,
        solver: Solver | None = None,
        tol: float = 1e-4,
        max_passes: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.method = method
        self.scaled = scaled
        self.plugin = plugin
        self.regularization = regularization
        self.bipartite = bipartite
        self.solver = solver
        self.tol = tol
        self.max_passes = max_passes
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Embed the graph whose adjacency matrix is `X`."""
        options = self.get_params(deep=False)
        engine.require_choice("plugin", options.pop("plugin"), PLUGINS)
        with engine.job("embed") as running:
            A, first_pass = self._operator(X), running.passes
            found = embed_graph(A, rng=options.pop("random_state"), **options)
            self.embedding_ = self.sender_embedding_ = engine.to_array(found.points(0))
            one_sided = found.graph.kind == "undirected"
            self.receiver_embedding_ = (
                self.embedding_ if one_sided else engine.to_array(found.points(-1))
            )
            passes = running.passes - first_pass
        self._found, A = found, found.graph.A
        self._panels = {"ids 0": A.row_labels} | ({} if one_sided else {"ids -1": A.col_labels})
        self.n_components_ = found.solve.k
        self._record(replace(found.solve, panels=(), labels=()), found.graph.kind, passes)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit, and return `embedding_`."""
        return self.fit(X).embedding_

    def covariance(self, ids: Any = None, side: str = "rows") -> Any:
        """The covariances of these nodes' points, ``(len(ids), k, k)``; by default of all nodes.

        For all nodes it is a Dask array beyond the memory limit.
        """
        index = self._side(side)
        with engine.job("covariance"):
            packed = self._covariances(index)
            if ids is not None:
                return unpack(engine.take_rows(packed, self._positions(ids, index)))
            k = self.n_components_
            flat = engine.to_array(
                engine.lazy(lambda rows: unpack(rows).reshape(-1, k * k), packed)
            )
        return flat.reshape(-1, k, k)

    def ellipses(
        self,
        ids: Any,
        level: float = 0.95,
        side: str = "rows",
        dimensions: tuple[int, int] = (0, 1),
    ) -> Any:
        """Confidence ellipses for these nodes' true points, in two of the dimensions.

        Returns
        -------
        DataFrame
            ``id``, the centre ``x`` and ``y``, the full axes ``width`` and ``height``, and the
            ``angle`` of the first in degrees: the arguments of matplotlib's `Ellipse`.
        """
        import pandas as pd

        index = self._side(side)
        positions = self._positions(ids, index)
        shapes = self._ellipses(positions, level, index, self._plane(dimensions))
        return pd.DataFrame({"id": engine.take_rows(self._ids(index), positions)} | shapes)

    def plot(
        self,
        ids: Any = None,
        *,
        labels: Any = None,
        level: float = 0.95,
        side: str = "rows",
        dimensions: tuple[int, int] = (0, 1),
        ax: Any = None,
    ) -> Any:
        """Up to 20,000 nodes drawn at random, coloured by `labels`.

        `labels` has one for each node, in order, or is a pandas Series whose index holds ids.
        Named ellipses are drawn for `ids`; by default, unnamed ones for a dozen of those nodes
        unless the embedding is a Laplacian's.
        """
        index, plane = self._side(side), self._plane(dimensions)
        points, rng = self._points(index), np.random.default_rng(0)
        n_nodes = points.shape[0]
        shown = rng.choice(n_nodes, min(n_nodes, _MOST_POINTS), replace=False)
        if hasattr(labels, "reindex") and not engine.is_counted(labels.index):
            labels = labels.reindex(engine.take_rows(self._ids(index), shown))
            if labels.isna().all():
                raise InputError("The index of labels holds none of the graph's ids.")
            labels = labels.to_numpy()
        elif labels is not None:
            if len(labels) != n_nodes:
                raise InputError(f"labels has {len(labels)} entries for {n_nodes} nodes.")
            labels = engine.take_rows(engine.as_panel(labels), shown)
        circled = shown[: _MOST_ELLIPSES if self.method == "adjacency" else 0]
        if ids is not None:
            circled = self._positions(ids, index)
        shapes = self._ellipses(circled, level, index, plane) if len(circled) else {}
        ax = graph_plots.plot_points(
            engine.take_rows(points, shown), plane, labels, shapes, level, ax
        )
        if ids is not None and 0 < len(circled) <= _MOST_ELLIPSES:
            names = engine.take_rows(self._ids(index), circled)
            for name, x, y in zip(names, shapes["x"], shapes["y"], strict=True):
                ax.annotate(
                    engine.literal(name), (x, y), (3, 3), textcoords="offset points", size=8
                )
        return ax

    @cached_property
    def _found(self) -> Embedding | None:
        """`fit` sets it. Like any cached property, it is left out of a pickle."""
        return None

    def _side(self, side: str) -> int:
        check_is_fitted(self)
        engine.require_choice("side", side, _SIDES)
        return 0 if side in ("rows", "senders") or self.kind_ == "undirected" else -1

    def _ids(self, side: int) -> Panel:
        return self._panels[f"ids {side}"]

    def _points(self, side: int) -> Panel:
        return engine.as_panel(self.receiver_embedding_ if side else self.embedding_)

    def _table(self, side: str) -> dict[str, Panel]:
        index = self._side(side)
        return {"id": self._ids(index), "x": self._points(index)}

    def _positions(self, ids: Any, side: int) -> Array:
        positions = engine.find_ids(self._ids(side), ids)
        if (positions < 0).any():
            unknown = np.atleast_1d(np.asarray(ids, object))[positions < 0]
            raise InputError(f"{len(unknown)} id(s) are not in the graph, such as {unknown[0]!r}.")
        return positions

    def _plane(self, dimensions: tuple[int, int]) -> list[int]:
        plane = list(dimensions)
        if len(plane) != 2 or len(set(plane) & set(range(self.n_components_))) != 2:
            raise InputError(
                f"dimensions must be two of the {self.n_components_} that were fitted, counted "
                f"from 0, not {dimensions!r}."
            )
        return plane

    def _covariances(self, side: int) -> Panel:
        name = f"{self.plugin} {side}"
        if name not in self._panels:
            if self._found is None:
                require_ellipses(self.method, self.plugin)
                raise InputError(
                    "This unpickled embedding has neither these covariances nor its graph. Fit "
                    "again, and call covariance before pickling."
                )
            self._panels[name] = self._found.covariances(side, self.plugin)
        return self._panels[name]

    def _ellipses(
        self, positions: Array, level: float, side: int, plane: list[int]
    ) -> dict[str, Array]:
        if not 0 < level < 1:
            raise InputError(f"level must be between 0 and 1, not {level!r}.")
        x, y = engine.take_rows(self._points(side), positions)[:, plane].T
        covariances = unpack(engine.take_rows(self._covariances(side), positions))[:, plane][
            :, :, plane
        ]
        variances, axes = np.linalg.eigh(covariances.astype(float))
        quantile = -2 * np.log1p(-level)  # of chi-square with two degrees of freedom
        height, width = 2 * np.sqrt(quantile * np.maximum(variances, 0)).T
        angle = np.degrees(np.arctan2(axes[:, 1, 1], axes[:, 0, 1])) % 180
        return {"x": x, "y": y, "width": width, "height": height, "angle": angle}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the covariances in place of the graph."""
        if self._found is not None and self.n_components_ <= _MOST_PICKLED:
            with suppress(InputError, ResourceError):
                for side in ("rows", "columns"):
                    self._covariances(self._side(side))
        return super().__getstate__()
