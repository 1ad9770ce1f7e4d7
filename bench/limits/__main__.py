"""``python -m bench.limits [ROW ...]``: measure the cases that have no saved figure yet."""

import argparse

from bench.harness import DATA
from bench.limits import measuring
from bench.limits.rows import ROWS

parser = argparse.ArgumentParser(prog="python -m bench.limits", description=__doc__)
parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
parser.add_argument("--case", action="append", help="usual, cold or the name of an axis")
parser.add_argument("--again", action="store_true", help="replace saved figures")
arguments = parser.parse_args()
DATA.mkdir(parents=True, exist_ok=True)
for name in arguments.rows or ROWS:
    for case in measuring.cases(ROWS[name]):
        is_due = arguments.again or case not in measuring.saved().get(name, {})
        if is_due and case in (arguments.case or [case]):
            measuring.save(name, case, found := measuring.measure(ROWS[name], case))
            over = "OVER THE LIMIT" * (found["peak_mb"] > measuring.LIMIT_MB)
            print(name, case, found, over, flush=True)
