"""The command ``recommend``."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from streamsvd import engine
from streamsvd.cli import common
from streamsvd.cli.help import explained_command
from streamsvd.cli.outputs import check_outputs
from streamsvd.cli.reading import reading_options
from streamsvd.cli.summary import summarise, what_was_read
from streamsvd.engine import Array, Operator

from .entries import (
    AMOUNTS,
    id_panels,
    length_option,
    open_entries,
    rank_options,
    read_ids,
    refuse_refitting,
    saved_kind,
)
from .needs import Wanted

if TYPE_CHECKING:
    from ..completion import MatrixCompletion
    from ..ranking import Recommender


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
@length_option("How many items for each user.")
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
@rank_options(256)
@common.seed_option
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
    seed: int,
    overwrite: bool,
    **reading: Any,
) -> None:
    """List what each user is most likely to pick next.

    INPUT is an edge list of users and items, with or without counts or ratings; a matrix file; or
    a model that --model or the command complete saved. FILEs end in .csv, .tsv, .parquet or .zarr.
    """
    if model_path and not model_path.lower().endswith(".zarr"):
        raise click.UsageError("--model saves the model, and ends in .zarr.")
    if (rows or among) and not output:
        raise click.UsageError("--rows and --among shape the lists, so they need -o.")
    outputs = {"lists": output, "model": model_path}
    check_outputs(outputs, None, overwrite, *inputs, rows, among)
    with engine.job("recommend") as running:
        model, A, read = _open(inputs, reading, Wanted(model_path, output, n, rows), seed)
        about = model if A is None else A
        chosen: dict[str, Any] = {
            "row_ids": _ids(rows, about, 0, allow_unseen) if rows else None,
            "among": _ids(among, about, 1, allow_unseen) if among else None,
            "allow_unseen": allow_unseen,
        }
        if A is not None:
            model.fit(A)
        if output:
            model.write_recommendations(output, n, overwrite=overwrite, **chosen)
        if model_path:  # after the lists, so that a completion keeps the ranking that they needed
            model.save(model_path, overwrite=overwrite)
    summarise(read, model._summary_of_lists(), outputs, running.passes)


def _open(
    inputs: tuple[str, ...], reading: dict[str, Any], wanted: Wanted, seed: int
) -> tuple["Recommender | MatrixCompletion", Operator | None, dict[str, str]]:
    """The model, the matrix to fit unless the model was saved, and what to say was read."""
    from ..completion import MatrixCompletion
    from ..ranking import Recommender

    options = {name: reading.pop(name) for name in ("rank", "max_rank")}
    if (kind := saved_kind(inputs)) in ("recommender", "completion"):
        refuse_refitting(*options)
        saved = (Recommender if kind == "recommender" else MatrixCompletion).load(inputs[0])
        common.require_plan({"model": inputs[0]}, wanted.of_answers(saved.shape_))
        return saved, None, what_was_read(inputs)
    model = Recommender(random_state=seed, **options)
    needs = partial(wanted.of_ranking, settings=model._settings())
    return model, *open_entries(inputs, reading, needs, AMOUNTS)


def _ids(
    path: str, about: "Operator | Recommender | MatrixCompletion", side: int, allow_unseen: bool
) -> Array:
    """Those of rows (side 0) or of candidates (1), which are checked before any fit."""
    from ..lowrank.questions import require_known

    known = id_panels(about)[side]
    found = read_ids(path, known)
    if not allow_unseen:
        require_known(known, found, ("row", "candidate")[side])
    return found
