"""``python -m bench.report``: put the saved results into the manual and the README."""

import re
from pathlib import Path

from bench import headlines
from bench.causal_suite import tables as causal_suite
from bench.limits import measuring
from bench.tables import markdown, saved

ROOT = Path(__file__).parents[1]
# A table stands between two comments, of which the first names it or its job.
SLOT = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
TABLES = {
    "limits": measuring.markdown,
    "causal_suite": causal_suite.markdown,
    "headlines": headlines.table,
    "readme": lambda: headlines.table(for_readme=True),
}


def filled(slot):
    opening, name, closing = slot.groups()
    if name in TABLES:
        return f"{opening}\n{TABLES[name]()}\n\n{closing}"
    result = saved(name)
    return f"{opening}**{result['title']}** (`{name}`)\n\n{markdown(result)}\n\n{closing}"


def main():
    for page in ROOT / "README.md", *ROOT.glob("docs/**/*.md"):
        page.write_text(SLOT.sub(filled, page.read_text()))
    headlines.chart(ROOT / "docs" / "img" / "performance.png")


if __name__ == "__main__":
    main()
