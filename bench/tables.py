"""Benchmark results as Markdown tables."""

import json

from bench.harness import RESULTS

COMMON = ("case", "contender", "seconds", "peak_mb")
HEADINGS = {
    "of_which": "by stage",
    "rmse": "RMSE",
    "se": "standard error",
    "coverage_90": "90% cover",
}


def saved(job):
    return json.loads((RESULTS / f"{job}.json").read_text())


def number(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def by_case(result):
    """Group a result's rows by case. In each group, ours is the first."""
    cases = {}
    for row in result["rows"]:
        cases.setdefault(row.get("case", ""), []).append(row)
    return cases


def markdown(result, targets=False):
    """A row for each run, with its time relative to the first of its case, and its measures."""
    measures = list({name: 0 for row in result["rows"] for name in row if name not in COMMON})
    headings = [HEADINGS.get(name, name.replace("_", " ")) for name in measures]
    cases = by_case(result)
    lines = [["case", "run", "seconds", "relative time", "peak MB", *headings]]
    lines.append(["---", "---", *["--:"] * (3 + len(measures))])
    for case, rows in cases.items():
        for row in rows:
            ratio = number(row["seconds"] / rows[0]["seconds"])
            if targets and row["contender"] in result["targets"]:
                ratio += f" (target {result['targets'][row['contender']]})"
            names = case if row is rows[0] else "", row["contender"]
            figures = number(row["seconds"]), ratio, f"{row['peak_mb']:,.0f}"
            lines.append([*names, *figures, *(number(row.get(name, "")) for name in measures)])
    first = 0 if any(cases) else 1
    return "\n".join(f"| {' | '.join(line[first:])} |" for line in lines)
