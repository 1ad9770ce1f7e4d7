"""Memory for the work on a sample, which is asked for step by step: the data decide its size."""

from streamsvd import engine

from ..data.rehearsal import note_need


def require_room(size: float, n_rows: int) -> None:
    """Refuse a step on `n_rows` that takes `size` bytes more than the process holds now."""
    engine.current_plan().require_more(
        size,
        f"Learning the covariates' terms from {n_rows:,} rows, which takes more as it finds more "
        "(lower `sample_size`, or use fewer covariates, to need less)",
    )
    note_need(int(size))
