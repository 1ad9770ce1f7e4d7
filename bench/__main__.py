"""``python -m bench [JOB ...]``: time jobs beside their peers; by default, all of them."""

import argparse
import pkgutil

from bench import jobs, report
from bench.harness import run_job
from bench.tables import markdown

names = [module.name for module in pkgutil.iter_modules(jobs.__path__)]
parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(names))
parser.add_argument("--only", action="append", default=[], help="one contender; saves nothing")
arguments = parser.parse_args()
for job in arguments.jobs or names:
    result = run_job(job, arguments.only)
    print(f"\n{result['title']}\n\n{markdown(result, targets=True)}", flush=True)
if not (arguments.jobs or arguments.only):
    report.main()
