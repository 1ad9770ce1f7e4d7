"""A completion's lists by interest, which come from the pattern of its observed entries."""

from dataclasses import replace

from streamsvd import engine
from streamsvd.engine import Need, Operator, Pattern

from ..lowrank.questions import fit_journal
from ..ranking.fitting import RankingSettings, fit
from ..ranking.model import Interest
from .model import Model

# Standard errors. A pattern that is a random sample hardly ever gains so much by luck.
_ERRORS_ABOVE_CHANCE = 3


def interest_in(model: Model, seen: Pattern, earlier: Interest | None) -> Interest:
    """A ranking for all the rows of `model`. Those that were folded in do not move it.

    Its seed is fixed, so that a model lists the same columns whenever it is first asked.
    """
    interest, rows = earlier, slice(0, 0)
    for part in seen.parts:
        rows = slice(rows.stop, rows.stop + part.shape[0])
        if interest is None or len(interest.rows) < rows.stop:
            matrix = Pattern.as_matrix(part, len(model.columns))
            ids = engine.take(model.rows.ids, rows)
            if interest is None:
                A = Operator(matrix.source, ids, model.columns.ids)
                engine.require_needs([interest_need(A.shape)])
                journal = fit_journal("interest", A, {"random_state": 0})
                with engine.stage("Learning what rows pick"):
                    fitted = fit(A, RankingSettings(), journal)
                interest = replace(fitted, skips_own=model.symmetric)
            else:
                interest = interest.with_rows(ids, matrix)
    assert interest is not None
    return interest


def interest_need(shape: tuple[int, int]) -> Need:
    return replace(RankingSettings().need(shape), advice="Or list with by='rating'.")


def is_informative(interest: Interest) -> bool:
    """Whether the pattern says anything of what else a row will pick. A random sample does not."""
    found = interest.validation
    return bool(
        found and found.recall > found.chance_recall + _ERRORS_ABOVE_CHANCE * found.standard_error
    )
