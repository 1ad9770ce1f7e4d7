"""Spectral and causal methods for data larger than memory."""

import pkgutil
from typing import TYPE_CHECKING

from streamsvd.exports import lazy_exports

# In a checkout's root this folder shadows the installed one, which has `inference` and `causal`.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.2.0"

if TYPE_CHECKING:
    from streamsvd import datasets as datasets
    from streamsvd.errors import ConvergenceWarning as ConvergenceWarning
    from streamsvd.errors import InputError as InputError
    from streamsvd.errors import ResourceError as ResourceError
    from streamsvd.errors import StoreError as StoreError
    from streamsvd.errors import TieWarning as TieWarning
    from streamsvd.metrics import d2 as d2
    from streamsvd.metrics import d2inf as d2inf
    from streamsvd.opening import open as open
    from streamsvd.operators.base import Operator as Operator
    from streamsvd.operators.table.table import Table as Table
    from streamsvd.readers.edges.edgelist import read_edgelist as read_edgelist
    from streamsvd.readers.edges.mtx import read_mtx as read_mtx
    from streamsvd.readers.opening import as_operator as as_operator
    from streamsvd.readers.stacking import hstack as hstack
    from streamsvd.readers.stacking import vstack as vstack
    from streamsvd.readers.tables.reading import read_table as read_table
    from streamsvd.runtime.settings import config as config
    from streamsvd.solvers.api import eigh as eigh
    from streamsvd.solvers.api import svd as svd
    from streamsvd.solvers.costs import SolvePlan as SolvePlan
    from streamsvd.solvers.costs import plan as plan
    from streamsvd.solvers.krylov import BlockKrylov as BlockKrylov
    from streamsvd.solvers.results import EighResult as EighResult
    from streamsvd.solvers.results import SVDResult as SVDResult
    from streamsvd.solvers.results import read_result as read_result
    from streamsvd.solvers.rsrsvd import RsRSVD as RsRSVD

__getattr__, __dir__ = lazy_exports(__name__, "causal", "inference")
