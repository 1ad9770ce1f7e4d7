"""Benchmark results as Markdown tables."""

COMMON = ("case", "contender", "seconds", "peak_mb")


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


def markdown(result):
    lines = [
        "| run | seconds | times the first | peak MB | measured too |",
        "|---|--:|--:|--:|---|",
    ]
    for case, rows in by_case(result).items():
        for row in rows:
            ratio = "" if row is rows[0] else number(row["seconds"] / rows[0]["seconds"])
            if row["contender"] in result["targets"]:
                ratio += f" (target {result['targets'][row['contender']]})"
            others = ", ".join(
                f"{name.replace('_', ' ')} {number(value)}"
                for name, value in row.items()
                if name not in COMMON
            )
            name = f"{case}: {row['contender']}" if case else row["contender"]
            cells = name, number(row["seconds"]), ratio, f"{row['peak_mb']:,.0f}", others
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
