"""The errors that ask about an edge list's columns, with complete options for each answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from streamsvd.errors import InputError
from streamsvd.readers.edges.names import are_two_kinds
from streamsvd.readers.edges.options import EdgeOptions
from streamsvd.readers.edges.samples import FirstRows

# Rows with this many numbers are taken for a table's. A question offers only a few as weights.
_MOST_ATTRIBUTES, _MOST_WEIGHTS = 6, 3
_AS_TABLE = "If each row is a row of the matrix, and not an edge, use read_table."

Ends = tuple[int, int]


@dataclass(frozen=True)
class Questions:
    """`spare` has the columns that may hold weights, unless they are the ends."""

    sample: FirstRows
    options: EdgeOptions
    spare: Sequence[int]

    def about_ends(self, problem: str, ends: Ends) -> InputError:
        sample = self.sample
        values = self.spare[1:]  # the first column of a table may name its rows
        is_wide = len(values) >= _MOST_ATTRIBUTES and all(map(sample.holds_numbers, values))
        # Only in text can an id be a fraction.
        if is_wide or (sample.labelled and any(map(sample.holds_fractions, ends))):
            return sample.question(problem, _AS_TABLE, "For edges, pass source= and target=.")
        ways = self._ways(ends, source=sample.column(ends[0]), target=sample.column(ends[1]))
        return sample.question(problem, *ways, _AS_TABLE)

    def require_no_weights(self, ends: Ends) -> None:
        sample = self.sample
        if sample.has_dictionaries and any(row[2] != "{}" for row in sample.rows):
            raise sample.question(
                "The edges' attributes are in Python dictionaries.",
                "To do without weights, pass weight=None. To keep them, in Python:",
                f"    A = streamsvd.as_operator(networkx.read_edgelist({str(sample.place)!r}))",
            )
        if self._weights(ends):
            raise sample.question("A column of numbers may be the weights.", *self._ways(ends))

    def require_one_kind(self, ends: Ends) -> None:
        if self._may_be_bipartite(ends):
            raise self.sample.question(
                "The ends may be two kinds of thing, whose ids must be kept apart.",
                "If they are, pass bipartite=True.",
                "If an id means the same node in both, pass directed=False or directed=True.",
            )

    def _ways(self, ends: Ends, **stated: object) -> list[str]:
        answer, two_kinds = self.sample.settings | stated, self._may_be_bipartite(ends)
        answer |= {"bipartite": True} if two_kinds else {}
        edges = f"For edges from column {ends[0]} to column {ends[1]}"
        weights = [] if self.options.states_weight else self._weights(ends)[:_MOST_WEIGHTS]
        answers = {
            f" with weights in column {at}": answer | {"weight": self.sample.column(at)}
            for at in weights
        }
        answers |= {" without weights": answer | {"weight": None}} if weights else {"": answer}
        ways = [f"{edges}{case}, pass {_spelled(options)}." for case, options in answers.items()]
        if two_kinds:
            ways.append(
                "If an id means the same node in both, put directed=False for bipartite=True."
            )
        elif not (self.options.bipartite or self.options.directed):
            ways.append(
                "Add bipartite=True if the ends are two kinds of thing, as users and films are."
            )
        return ways

    def _weights(self, ends: Ends) -> list[int]:
        """The columns that hold numbers, or may do so below a long run of gaps."""
        sample, others = self.sample, [at for at in self.spare if at not in ends]
        numbers = [at for at in others if sample.holds_numbers(at) and not sample.counts_rows(at)]
        return numbers + [at for at in others if len(sample.rows) > 100 and not sample.values(at)]

    def _may_be_bipartite(self, ends: Ends) -> bool:
        names, is_open = self.sample.names, self.options.bipartite is self.options.directed is None
        return bool(names and is_open and are_two_kinds(names[ends[0]], names[ends[1]]))


def likely_ends(sample: FirstRows, free: Sequence[int]) -> Ends:
    """What to suggest: two columns of words that share ids, or the first two that could be ids."""
    able = [at for at in free if not (sample.holds_fractions(at) or sample.counts_rows(at))]
    able = [at for at in able if any(map(str.isalnum, "".join(sample.values(at))))]
    words = {at: set(sample.values(at)) for at in able[:12] if not sample.holds_numbers(at)}
    shared = {(a, b): len(words[a] & words[b]) for a, b in combinations(words, 2)}
    if any(count > 1 for count in shared.values()):
        return next(pair for pair, count in shared.items() if 2 * count > max(shared.values()))
    first, second, *_ = able if len(able) > 1 else free
    return first, second


def _spelled(options: dict[str, object]) -> str:
    """As they are written in a call. The command line turns them into its own syntax."""
    return ", ".join(f"{name}={value!r}" for name, value in options.items())
