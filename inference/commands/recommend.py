"""The command ``recommend``."""

from functools import partial
from typing import Any, Literal

import click

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.help import explained_command
from streamsvd.cli.outputs import check_outputs
from streamsvd.cli.reading import reading_options
from streamsvd.cli.summary import summarise, what_was_read
from streamsvd.engine import Array

from .entries import AMOUNTS, id_panels, open_entries, read_ids, refuse_refitting, saved_kind
from .needs import Wanted


@explained_command(
    topic="Matrices, tables and ratings",
    short_help="List what each user is most likely to pick next.",
    common="--output -n --model --source --target --weight --memory-limit --overwrite",
    groups={"Lists": "--rows --among --allow-unseen", "Method": "--rank --max-rank"},
    examples={
        "List five films for each user, and save the model": "ratings.csv -n 5 -o best.csv "
        "--model picks.zarr",
        "List for some users, from the saved model": "picks.zarr -o some.csv --rows wanted.csv",
    },
)
@common.inputs_argument
@click.option(
    "-n",
    type=click.IntRange(1),
    default=10,
    show_default=True,
    help="How many items for each user.",
)
@click.option("-o", "--output", metavar="FILE", help="Write the lists of items.")
@click.option("--model", "model_path", metavar="MODEL.zarr", help="Save the model.")
@click.option(
    "--rows",
    metavar="FILE",
    help="A table whose first column has the users to list for. [default: all]",
)
@click.option(
    "--among",
    metavar="FILE",
    help="A table whose first column has the items to list. [default: all]",
)
@click.option(
    "--allow-unseen", is_flag=True, help="Accept --rows and --among that are mostly new ids."
)
@click.option(
    "-k",
    "--rank",
    type=common.Rank("auto"),
    default="auto",
    show_default=True,
    help="How many factors.",
)
@common.seed_option
@click.option(
    "--max-rank",
    type=common.Rank(),
    default="auto",
    show_default=True,
    help="The most factors for -k auto: 256, or fewer for a huge matrix.",
)
@common.overwrite_option
@reading_options
@common.runtime_options
def recommend(
    inputs: tuple[str, ...],
    n: int,
    output: str | None,
    model_path: str | None,
    rows: str | None,
    among: str | None,
    allow_unseen: bool,
    rank: int | Literal["auto"],
    max_rank: int | Literal["auto"],
    seed: int,
    overwrite: bool,
    **reading: Any,
) -> None:
    """List what each user is most likely to pick next.

    INPUT is an edge list of users and items, with or without counts or ratings; a matrix file; or
    a model that --model or the command complete saved. FILEs end in .csv, .tsv, .parquet or .zarr.
    """
    from ..completion import MatrixCompletion
    from ..lowrank.questions import require_known
    from ..ranking import Recommender

    if model_path and not model_path.lower().endswith(".zarr"):
        raise click.UsageError("--model saves the model, and ends in .zarr.")
    if (rows or among) and not output:
        raise click.UsageError("--rows and --among shape the lists, so they need -o.")
    outputs = {"lists": output, "model": model_path}
    check_outputs(outputs, None, overwrite, *inputs, *filter(None, [rows, among]))
    wanted = Wanted(model_path, output, n, rows)
    with engine.job("recommend") as running:
        model: Recommender | MatrixCompletion
        if (kind := saved_kind(inputs)) in ("recommender", "completion"):
            refuse_refitting("rank", "max_rank")
            model = (Recommender if kind == "recommender" else MatrixCompletion).load(inputs[0])
            common.require_plan({"model": inputs[0]}, wanted.of_answers(model.shape_))
            A, read = None, what_was_read(inputs)
        else:
            model = Recommender(rank, max_rank=max_rank, random_state=seed)
            needs = partial(wanted.of_ranking, settings=model._settings())
            A, read = open_entries(inputs, reading, needs, AMOUNTS)

        def ids(path: str, side: int, what: str) -> Array:
            known = id_panels(model if A is None else A)[side]
            found = read_ids(path, known)
            if not allow_unseen:
                require_known(known, found, what)
            return found

        asked = ids(rows, 0, "row") if rows else None
        candidates = ids(among, 1, "candidate") if among else None
        if A is not None:
            model.fit(A)
        if model_path:
            model.save(model_path, overwrite=overwrite)
        if output:
            chosen: dict[str, Any] = {
                "row_ids": asked,
                "among": candidates,
                "allow_unseen": allow_unseen,
            }
            model.write_recommendations(output, n, overwrite=overwrite, **chosen)
    summarise(read, model._summary(), outputs, running.passes)
