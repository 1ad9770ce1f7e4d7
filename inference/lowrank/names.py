"""The names that columns of users and of items go by."""

import re
from collections.abc import Sequence

PEOPLE = r"(user|customer|visitor|member|reviewer)[\W_]?(id|name)?|uid"
_THINGS = (
    r"(item|product|movie|film|book|artist|song|track|game)[\W_]?(id|name|title)?"
    r"|iid|asin|isbn|sku|stock[\W_]?code"
)


def only_name(pattern: str, names: Sequence[str]) -> str | None:
    found = _matches(pattern, names)
    return found[0].string if len(found) == 1 else None


def people_and_things(names: Sequence[str]) -> tuple[str, str] | None:
    people, things = _first_kind(PEOPLE, names), _first_kind(_THINGS, names)
    return (people, things) if people and things else None


def _first_kind(pattern: str, names: Sequence[str]) -> str | None:
    """The first name that fits, or its ids: of ``movie_title`` and ``movieId``, the second."""
    if not (found := _matches(pattern, names)):
        return None
    ids = _matches(rf"{found[0][1]}[\W_]?id", names) if found[0][1] else []
    return (ids or found)[0].string


def _matches(pattern: str, names: Sequence[str]) -> list[re.Match[str]]:
    return [match for name in names if (match := re.fullmatch(pattern, name, re.IGNORECASE))]
