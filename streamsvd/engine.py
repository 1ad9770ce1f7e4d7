"""All that an estimator needs of the engine. docs/design.md shows how to write one.

Estimators import nothing else from it, so what is not named here may change in any release.
"""

# ruff: noqa: F401, I001

# Matrices, and their three reads
from streamsvd.operators.base import Operator
from streamsvd.operators.copying import sparse_copy
from streamsvd.operators.digests import columns_digest, entries_digest
from streamsvd.operators.forms import as_entries
from streamsvd.operators.labels import are_one_set
from streamsvd.operators.lazy.sums import standardise
from streamsvd.operators.pattern import Pattern, tiled
from streamsvd.operators.reads import Block, Fold
from streamsvd.operators.recurrence import polynomial_product
from streamsvd.operators.source import Entries, EntryReader, Reader, Source, Traits, Walk
from streamsvd.operators.table.rows import require_columns
from streamsvd.operators.table.table import Table
from streamsvd.readers.edges.names import known_ends
from streamsvd.readers.edges.edgelist import read_edgelist
from streamsvd.readers.edges.samples import FirstRows
from streamsvd.readers.frames import is_counted, is_pandas
from streamsvd.readers.opening import as_operator
from streamsvd.readers.tables.reading import as_table, read_table

# Panels
from streamsvd.kernels.spans import Array
from streamsvd.panels.algebra import (
    column_norms,
    combine_columns,
    cross,
    draw_seed,
    gaussian,
    scale_rows,
    take_columns,
    widen,
)
from streamsvd.panels.arrays import as_panel, first_difference, load, to_array
from streamsvd.panels.matching import match_rows
from streamsvd.panels.journal import Journal
from streamsvd.panels.moments import Moments
from streamsvd.panels.orthogonal import extend, orthonormalise
from streamsvd.panels.pickling import SelfContained
from streamsvd.panels.saving import Saveable, plain_parameters
from streamsvd.panels.rearranging import stack, take, take_rows
from streamsvd.panels.sweeps import (
    Output,
    Swept,
    add_up,
    block_height,
    cast,
    combined,
    lazy,
    map_rows,
    materialise,
    reduce_rows,
    sweep,
)
from streamsvd.storage.arrays import (
    MemoryArray,
    Panel,
    WritableArray,
    in_scratch,
    new_array,
    row_bytes,
)
from streamsvd.storage.ids import Ids, Positions, find_ids

# Solvers
from streamsvd.solvers.api import MAX_PASSES, default_tolerance, eigh, svd
from streamsvd.solvers.chebyshev import Filter
from streamsvd.solvers.costs import solve_need, vectors_need
from streamsvd.solvers.problem import Solver
from streamsvd.solvers.costs import plan as plan_solve
from streamsvd.solvers.rank import CANDIDATES, choose_rank, is_cut_short, survey_spectrum
from streamsvd.solvers.results import EighResult, SVDResult
from streamsvd.solvers.resume import Recorder
from streamsvd.solvers.rsrsvd import RsRSVD
from streamsvd.solvers.signs import leading_signs

# Kernels
from streamsvd.kernels import vectors as simd
from streamsvd.kernels.dense import add_product, column_extremes
from streamsvd.kernels.jit import kernel
from streamsvd.kernels.products import vector_width
from streamsvd.kernels.random import random_uniform, uniforms
from streamsvd.kernels.tiling import add_row_powers

# Jobs, and their memory
from streamsvd.runtime.checkpoint import checkpoint
from streamsvd.runtime.location import Location
from streamsvd.runtime.memory import pool
from streamsvd.runtime.progress import stage
from streamsvd.runtime.scheduler import current_plan, job, run, stop_if_cancelled
from streamsvd.runtime.needs import Need, require_needs
from streamsvd.runtime.scratch import Scratch, require_space
from streamsvd.runtime.shipping import Lent
from streamsvd.runtime.settings import format_size

# Saving and writing
from streamsvd.storage.export import require_output, to_frame, unescaped, write_columns
from streamsvd.storage.group import Store
from streamsvd.storage.manifest import is_store
from streamsvd.storage.records import Form, Record, RecordFormat

# Checks, warnings and plots
from streamsvd.checks import (
    require_between,
    require_choice,
    require_count,
    require_finite,
    require_level,
)
from streamsvd.errors import (
    ConvergenceWarning,
    InputError,
    NotFiniteError,
    ResourceError,
    TieWarning,
    warn,
)
from streamsvd.plotting import axes_or_new, literal
