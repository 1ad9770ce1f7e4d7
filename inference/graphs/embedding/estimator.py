"""`SpectralEmbedding`."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from streamsvd import engine
from streamsvd.engine import Array, InputError, Panel, Record, ResourceError, Saveable, Solver

from ...lowrank.moments import unpack
from ..estimator import GraphEstimator
from ..graph import Graph
from . import drawing, saving
from .covariances import chosen_plugin, covariances, ellipse_shapes, key
from .neighbours import nearest
from .options import EmbeddingOptions, require_ellipses
from .positions import Embedding, embed_graph

_SIDES = ("rows", "columns", "senders", "receivers")
# More ellipses, or more names, would hide the points.
_MOST_ELLIPSES = 12
# Covariances cost k^4 a node, which beyond this is too much to spend unasked.
_MOST_PICKLED = 20


class SpectralEmbedding(Saveable, GraphEstimator):
    """A point for each node of a graph: features to learn from, or a position with its ellipse.

    To classify nodes, predict links or find similar nodes, use ``method="diffusion"``. To say how
    well each position is known, use the default, which has the thesis's theory.

    `fit` takes an adjacency matrix, as an operator or anything that `as_operator` takes. A directed
    or bipartite graph has two embeddings: of ``"rows"`` (also called ``"senders"``) and of
    ``"columns"`` (``"receivers"``). Methods take either as `side`.

    Covariances assume independent entries. They describe a node's point around its true one, up to
    one rotation that all nodes share. `save` keeps those that have been asked for.

    Parameters
    ----------
    n_components
        A number, ``"auto"`` for the values above the noise edge, or ``"elbow"``. By default 2, or
        for diffusion the power of two nearest to the root of the number of nodes, up to 128.
    method
        ``"adjacency"`` gives the eigenvectors of largest magnitude, or the singular vectors.
        ``"regularized"`` gives those of the regularised Laplacian, which hubs do not dominate.
        ``"diffusion"`` gives features of unit length, which ignore direction and have no
        covariances.
    scaled
        Whether to multiply each unit vector by the square root of its value's magnitude.
    plugin
        How covariances are estimated. ``"refits"`` embeds ``14 + 3 k`` redrawn graphs. The thesis's
        formulas ``"general"`` (any weights) and ``"graph"`` (entries of 0 and 1) assume that only
        noise follows the last value. So does ``"pooled"``, which is ``"general"`` steadied for
        nodes with few edges. ``"auto"`` is ``"pooled"`` where the next value is at most a third of
        the last and no single hub holds a vector, and otherwise ``"refits"``. Each keeps
        ``k (k + 1) / 2`` numbers a node, in a panel, from its first use.
    regularization
        This times the mean degree is added to every degree of the Laplacian. Diffusion adds a
        quarter of that.
    bipartite
        By default, true if a sparse matrix is not square, or the columns have ids of their own. A
        dense rectangle needs True.
    solver, tol, max_passes
        As for `streamsvd.eigh`. Diffusion uses none of them.
    random_state
        A seed or a NumPy generator.

    Attributes
    ----------
    embedding_, sender_embedding_
        ``(rows, n_components_)``. A Dask array beyond the memory limit.
    receiver_embedding_
        The same for columns; `embedding_` itself where a node has only one point.
    eigenvalues_, residuals_, converged_, n_passes_
        Of the solve. Unless the graph is undirected they are singular values. Diffusion has rough
        eigenvalues of its Laplacian, and no residuals.
    rotation_
        The orthogonal matrix by which the points were multiplied to face as `start` did, or None.
    kind_
        ``"undirected"``, ``"directed"`` or ``"bipartite"``.
    """

    _FORMAT = saving.FORMAT

    def __init__(
        self,
        n_components: int | str | None = None,
        *,
        method: str = "adjacency",
        scaled: bool = False,
        plugin: str = "auto",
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

    def fit(self, X: Any, y: Any = None, *, start: "SpectralEmbedding | None" = None) -> Self:
        """Embed the graph whose adjacency matrix is `X`.

        `start` is an earlier fit, whose nodes are matched by id. The new points are turned to lie
        as near to its points as they can, so that the two can be compared.
        """
        options = EmbeddingOptions(**self.get_params(deep=False))
        if start is not None and not hasattr(start, "_found"):
            raise InputError(
                f"start must be a fitted SpectralEmbedding, not this {type(start).__name__}. Open "
                "a saved one with SpectralEmbedding.load."
            )
        with engine.job("embed") as running:
            A, first_pass = self._operator(X), running.passes
            options.dimensions(A.shape)  # refuses too many before any pass
            graph = Graph(A, self.bipartite)
            found = embed_graph(graph, options, None if start is None else start._found.placed)
            self._adopt(found, {}, running.passes - first_pass)
        self._graph = graph
        return self

    def fit_transform(
        self, X: Any, y: Any = None, *, start: "SpectralEmbedding | None" = None
    ) -> Any:
        """Fit, and return `embedding_`."""
        return self.fit(X, start=start).embedding_

    def neighbours(
        self, ids: Any, n: int = 10, side: str = "rows", among: str | None = None
    ) -> Any:
        """The `n` nodes whose points lie nearest to each of these nodes' points.

        The search is exact, and reads the points a block at a time. `among` is the side to search,
        by default the same. A node at the origin, such as one without edges, is left out.

        Returns
        -------
        DataFrame
            ``id``, ``rank`` from 1, ``neighbour`` and the Euclidean ``distance``.
        """
        engine.require_count("n", n, 1)
        index = self._side(side)
        other = index if among is None else self._side(among, "among")
        return nearest(self._found, self._positions(ids, index), n, index, other)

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
        return pd.DataFrame({"id": engine.take_rows(self._found.ids[index], positions)} | shapes)

    def plot(
        self,
        ids: Any = None,
        *,
        labels: Any = None,
        level: float = 0.95,
        side: str = "rows",
        dimensions: tuple[int, int] | None = None,
        ax: Any = None,
    ) -> Any:
        """Up to 20,000 nodes drawn at random, coloured by `labels`. Returns the axes.

        `labels` has one for each node, in order, or is a pandas Series whose index holds ids.
        `dimensions` are by default the first two, but diffusion features are shown whole, as a
        t-SNE map of up to 5,000 nodes. An axis turns logarithmic where a few nodes would squeeze
        the rest into a speck.

        The nodes `ids` are named, and have their ellipses. By default a dozen nodes have unnamed
        ones, unless that would take refits.
        """
        index = self._side(side)
        names, points = self._found.ids[index], self._found.points[index]
        features = self._found.options.method == "diffusion"
        marked = np.empty(0, int) if ids is None else self._positions(ids, index)
        mapped = features and dimensions is None and self.n_components_ > 2
        plane = None if mapped else self._plane(dimensions or (0, 1))
        shown = drawing.sample(points.shape[0], marked, mapped)
        groups = None if labels is None else drawing.labels_of(labels, names, shown)
        circled = marked
        if ids is None and not features and self._has_ellipses_at_hand(index):
            circled = shown[:_MOST_ELLIPSES]
        shapes = {}
        if plane and len(circled) and not features:
            shapes = self._ellipses(circled, level, index, plane)
        rows = engine.take_rows(points, shown)
        named = {}
        if len(marked) <= _MOST_ELLIPSES:
            places = np.flatnonzero(np.isin(shown, marked))
            named = dict(zip(places, engine.take_rows(names, shown[places]), strict=True))
        return drawing.plot_points(rows, plane, groups, shapes, level, named, ax)

    @cached_property
    def _graph(self) -> Graph | None:
        """`fit` sets it. Like any cached property, it is left out of a pickle."""
        return None

    def _adopt(self, found: Embedding, known: dict[str, Panel], n_passes: int) -> Self:
        arrays = [engine.to_array(points) for points in found.points]
        self.embedding_ = self.sender_embedding_ = arrays[0]
        self.receiver_embedding_ = arrays[-1]
        self._bare, self._found = replace(found, points=()), found
        if all(isinstance(array, np.ndarray) for array in arrays):
            del self._found
        self._panels = known
        self.n_components_, self.rotation_ = found.solve.k, found.rotation
        self._record(found.solve, found.kind, n_passes)
        return self

    @cached_property
    def _found(self) -> Embedding:
        """A pickle holds the points once, as the public arrays."""
        arrays = (self.embedding_, self.receiver_embedding_)[: len(self._bare.ids)]
        return replace(self._bare, points=tuple(map(engine.as_panel, arrays)))

    def _summary(self) -> dict[str, str]:
        return {"model": "{:,} nodes in {:,} dimensions".format(*self.embedding_.shape)}

    def _as_record(self) -> Record:
        check_is_fitted(self)
        parameters = engine.plain_parameters(self.get_params(deep=False))
        return saving.as_record(self._found, self._panels, parameters, self.n_passes_)

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        model = cls(**record.facts["parameters"])
        model._adopt(*saving.from_record(record), record.facts["n_passes"])
        model.n_features_in_ = model.receiver_embedding_.shape[0]
        return model

    def _side(self, side: str, name: str = "side") -> int:
        check_is_fitted(self)
        engine.require_choice(name, side, _SIDES)
        return 0 if side in ("rows", "senders") or len(self._bare.ids) == 1 else -1

    def _table(self, side: str) -> dict[str, Panel]:
        index = self._side(side)
        return {"id": self._found.ids[index], "x": self._found.points[index]}

    def _positions(self, ids: Any, side: int) -> Array:
        positions = engine.find_ids(self._found.ids[side], ids)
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

    def _has_ellipses_at_hand(self, side: int) -> bool:
        """Whether the covariances are known, or a formula can give them."""
        plugin = chosen_plugin(self._found, self.plugin)
        return key(plugin, side) in self._panels or (plugin != "refits" and bool(self._graph))

    def _covariances(self, side: int) -> Panel:
        plugin = chosen_plugin(self._found, self.plugin)
        stranded = self._graph is None and key(plugin, side) not in self._panels
        if stranded and self.plugin == "auto" and key("pooled", side) in self._panels:
            engine.warn(
                "This embedding was stored before its refits were made, so these covariances are "
                "those of plugin='pooled', which may be too small for this graph. Call "
                "covariance before saving or pickling."
            )
            plugin = "pooled"
        return self._estimated(plugin, side)

    def _estimated(self, plugin: str, side: int) -> Panel:
        require_ellipses(self._bare.options.method, plugin)
        if key(plugin, side) not in self._panels:
            if self._graph is None:
                raise InputError(
                    "This embedding was stored with neither these covariances nor its graph. Fit "
                    "again, and call covariance before saving or pickling."
                )
            self._panels |= covariances(self._found, self._graph, plugin, side)
        return self._panels[key(plugin, side)]

    def _ellipses(
        self, positions: Array, level: float, side: int, plane: list[int]
    ) -> dict[str, Array]:
        engine.require_level(level)
        centres = engine.take_rows(self._found.points[side], positions)[:, plane]
        matrices = unpack(engine.take_rows(self._covariances(side), positions))
        return ellipse_shapes(centres, matrices[:, plane][:, :, plane], level)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds covariances in place of the graph, but makes no refits for them."""
        if hasattr(self, "_bare") and self._graph and self.n_components_ <= _MOST_PICKLED:
            with suppress(InputError, ResourceError):
                for side in map(self._side, ("rows", "columns")):
                    if self._has_ellipses_at_hand(side):
                        self._covariances(side)
                    elif self.plugin == "auto":
                        self._estimated("pooled", side)
        return super().__getstate__()
