"""The rows of the table: what runs, on which input, and at which usual sizes."""

from dataclasses import dataclass, field

SUFFIXES = {"edges": ".txt", "matrix": ".npy"} | dict.fromkeys(
    ["doses", "trial", "tangled"], ".parquet"
)


@dataclass(frozen=True)
class Row:
    """`work` is a command line, or a function of `calls`. `data` is a function of `inputs`.

    That function takes `sizes`; the work may use those and `options`. Each of them, unless it is
    `fixed`, is an axis along which the row is run again at ten times the size. A function
    of `calls` may run `before`, unmeasured.
    """

    title: str
    work: str
    data: str
    sizes: dict[str, int]
    options: dict[str, int] = field(default_factory=dict)
    fixed: tuple[str, ...] = ()
    before: str | None = None

    @property
    def axes(self):
        return [name for name in self.sizes | self.options if name not in self.fixed]


GRAPH = {"edges": 1_000_000, "nodes": 50_000}
RATINGS = {"ratings": 300_000, "users": 10_000, "items": 2_000}
MATRIX = {"rows": 20_000, "columns": 500}
TABLE = {"rows": 10_000, "columns": 100}
STUDY = {"rows": 100_000, "covariates": 4}

ROWS = {
    "ingest": Row("`ingest`", "ingest {input} graph.zarr", "edges", GRAPH),
    "append": Row(
        "`ingest --append`",
        "ingest {input} graph.zarr --append",
        "edges",
        GRAPH,
        before="more_edges",
    ),
    "svd": Row("`svd`", "svd {input} -k {k} --tol 0.1 -o out.parquet", "edges", GRAPH, {"k": 5}),
    "svd-dense": Row("`svd`, dense", "svd {input} -k 4 -o out.zarr", "matrix", MATRIX),
    "cluster": Row("`cluster -k`", "cluster {input} -k {k} -o out.csv", "edges", GRAPH, {"k": 3}),
    "communities": Row("`cluster`", "cluster {input} -o out.csv", "edges", GRAPH),
    "embed": Row(
        "`embed --covariance --plugin general`",
        "embed {input} -k {k} --tol 0.1 --covariance --plugin general -o out.parquet",
        "edges",
        GRAPH,
        {"k": 2},
    ),
    "embed-default": Row(
        "`embed --covariance`",
        "embed {input} -k {k} --tol 0.1 --covariance -o out.parquet",
        "edges",
        GRAPH,
        {"k": 2},
    ),
    "diffusion": Row(
        "`embed --method diffusion`",
        "embed {input} --method diffusion -k {k} -o out.parquet",
        "edges",
        GRAPH,
        {"k": 16},
    ),
    "pca": Row("`pca`", "pca {input} -o out.csv --loadings loadings.csv", "table", TABLE),
    "pca-wide": Row(
        "`pca`, wide", "pca {input} -o out.csv", "table", {"columns": 2_000, "rows": 200}
    ),
    "complete": Row(
        "`complete --recommendations`",
        "complete {input} -o model.zarr --recommendations out.csv",
        "ratings",
        RATINGS,
    ),
    "complete-large": Row(
        "`complete --recommendations`, large",
        "complete {input} --recommendations out.csv",
        "ratings",
        {"ratings": 6_000_000, "users": 300_000, "items": 10_000},
        fixed=("ratings", "users", "items"),
    ),
    "complete-table": Row(
        "`complete --predictions`",
        "complete {input} --predictions out.parquet",
        "gappy_table",
        {"rows": 20_000, "columns": 50},
    ),
    "recommend": Row(
        "`recommend`", "recommend {input} -n {n} -o out.csv", "ratings", RATINGS, {"n": 10}
    ),
    "dose": Row(
        "`dose`",
        "dose {input} --outcome y --treatment t --reference 0.5 --modifiers x0 "
        "--confounders {covariates} -o out.csv --save fit.zarr",
        "doses",
        STUDY,
    ),
    "pce": Row(
        "`pce`",
        "pce {input} --outcome y --treatment z --intermediate m --covariates x0,{covariates} "
        "--copula gaussian:0.5 -o out.csv --save fit.zarr",
        "trial",
        STUDY,
    ),
    "eigh": Row("`eigh`", "eigh", "edges", GRAPH, {"k": 5}),
    "four-calls": Row("four `svd` calls at once", "four_calls", "edges", GRAPH),
    "clustering": Row("`SpectralClustering`", "clustering", "edges", GRAPH, {"k": 3}),
    "embedding": Row(
        "`SpectralEmbedding`, `neighbours`", "embedding", "edges", GRAPH, {"asked": 1000, "n": 10}
    ),
    "PCA": Row("`PCA`", "pca", "matrix", MATRIX, {"k": 4}),
    "impute": Row("`PCA.impute`", "impute", "gappy_table", {"rows": 20_000, "columns": 50}),
    "TruncatedSVD": Row("`TruncatedSVD`", "truncated_svd", "matrix", MATRIX, {"k": 4}),
    "intervals": Row(
        "`MatrixCompletion.predict_interval`",
        "intervals",
        "ratings",
        RATINGS | {"users": 25_000, "items": 4_000},
        {"columns": 300, "rows": 2_000},
        fixed=("ratings", "users", "items"),
    ),
    "Recommender": Row(
        "`Recommender`", "recommender", "ratings", RATINGS, {"asked": 1000, "n": 10}
    ),
    "to_frame": Row("`Table.to_frame`", "frame", "notes", {"rows": 10_000, "letters": 1_000}),
    "RLearner": Row("`RLearner`", "r_learner", "doses", STUDY),
    "RLearner-hard": Row("`RLearner`, hard confounding", "dose_curve", "tangled", STUDY),
    "LocalPCE": Row("`LocalPCE`", "local_pce", "trial", STUDY, {"strata": 10}),
    "LocalPCE-hard": Row(
        "`LocalPCE`, hard confounding", "local_pce", "tangled", STUDY, {"strata": 10}, ("strata",)
    ),
}
