"""What each stage of a clustering needs, so that a refusal comes before any work."""

from streamsvd import engine
from streamsvd.engine import ResourceError, RsRSVD

from ..graph import Graph
from ..multilevel.continuing import MORE_BYTES_A_NODE
from ..multilevel.network import BYTES_A_NODE
from . import kmeans
from .options import ClusteringOptions

#: Values in a first look at the spectrum, which fill one block of the solver, and in a second.
FEW_VALUES, MANY_VALUES = 15, 100


def plan_clustering(graph: Graph, options: ClusteringOptions, started: bool) -> dict[str, str]:
    """Facts about the stages. Refuses if one that may be needed cannot fit."""
    k = options.n_clusters
    many = not isinstance(k, str) and k > MANY_VALUES
    if options.resolution is not None or (many and options.may_move_nodes_alone):
        return engine.current_plan().facts() | require_moves(graph, started)
    if isinstance(k, str):
        unaided = k == "auto" and options.may_move_nodes
        k = min(FEW_VALUES if unaided else engine.CANDIDATES, *graph.A.shape)
    facts = require_spectral(graph, options, k, options.n_components or k)
    if not options.may_move_nodes:
        return facts
    try:
        return facts | require_moves(graph, started)
    except ResourceError as error:
        raise ResourceError(
            f"{error}\nOr pass multilevel=False for the spectral stage alone, "
            "which suits a graph in one piece with a few clear communities."
        ) from None


def require_spectral(
    graph: Graph, options: ClusteringOptions, k: int, n_vectors: int
) -> dict[str, str]:
    solver = options.solver or (RsRSVD() if options.as_published else None)
    solve = engine.plan_solve(graph.A, n_vectors, solver=solver, symmetric=not graph.bipartite)
    plan = engine.current_plan()
    vectors = graph.n_nodes * (n_vectors + 1) * graph.A.dtype.itemsize
    sample = kmeans.sample_bytes(min(kmeans.least_sample(k), graph.n_nodes), n_vectors, k)
    plan.require_locally(sample + vectors * plan.holds_panel(vectors), f"K-means with {k} clusters")
    return solve.facts() | {"K-means": f"{engine.format_size(sample)} of memory or more"}


def require_moves(graph: Graph, started: bool) -> dict[str, str]:
    plan = engine.current_plan()
    held = (BYTES_A_NODE + started * MORE_BYTES_A_NODE) * graph.n_nodes
    plan.require_locally(held, "Moving the nodes")
    # The edges, and a first contraction that shrinks them little.
    copies = graph.A.nnz * (1 + (graph.kind != "undirected")) * (12 + 4 * graph.A.weighted)
    if not plan.holds_panel(held + copies):
        engine.require_space(copies, "Moving the nodes")
    nodes, edges = map(engine.format_size, (held, copies))
    return {"multilevel stage": f"{nodes} of memory, and about {edges} of memory or scratch"}


def can_solve(graph: Graph, options: ClusteringOptions, k: int, n_vectors: int) -> bool:
    try:
        require_spectral(graph, options, k, min(n_vectors, *graph.A.shape))
    except ResourceError:
        return False
    return True
