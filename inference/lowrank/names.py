"""The names that columns of users and of items go by."""

import re
from collections.abc import Sequence

PEOPLE = r"(user|customer|visitor|member|reviewer)[\W_]?(id|name)?"
_THINGS = r"(item|product|movie|film|book|artist|song|track|game)[\W_]?(id|name|title)?"


def only_name(pattern: str, names: Sequence[str]) -> str | None:
    found = [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]
    return found[0] if len(found) == 1 else None


def people_and_things(names: Sequence[str]) -> tuple[str, str] | None:
    people, things = only_name(PEOPLE, names), only_name(_THINGS, names)
    return (people, things) if people and things else None
