"""Generated clicks with the shape and skew of the public film-rating sets."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_USERS_A_BLOCK = 4096
_TOPICS = 100


@dataclass(frozen=True)
class Clicks:
    """Each user mixes a few of 100 topics of falling size, and each topic has its own favourites.

    Activity and popularity are lognormal. There are a few more clicks than `count`.
    """

    users: int
    items: int
    count: int

    @property
    def n_blocks(self):
        return -(-self.users // _USERS_A_BLOCK)

    @cached_property
    def _ladder(self):
        """The cumulative chances of the items in topic ``t``, from ``t`` to ``t + 1``."""
        rng = np.random.default_rng(0)
        chances = rng.lognormal(0, 1.2, self.items) * rng.lognormal(0, 2, (_TOPICS, self.items))
        return np.cumsum(chances / chances.sum(axis=1, keepdims=True))

    def block(self, index):
        """The users and items of one run of users, sorted by user and item."""
        rng = np.random.default_rng([2, index])
        first = index * _USERS_A_BLOCK
        size = min(_USERS_A_BLOCK, self.users - first)
        sizes = 1 / np.arange(1, _TOPICS + 1) ** 0.7
        tastes = rng.dirichlet(3 * sizes / sizes.sum(), size) * rng.lognormal(0, 1, (size, 1))
        wanted, keys = -(-self.count * size // self.users), np.empty(0, np.int64)
        while len(keys) < wanted:
            more = wanted - len(keys) + wanted // 500
            drawn = rng.multinomial(more, tastes.T.ravel() / tastes.sum())
            topics, users = np.divmod(np.repeat(np.arange(tastes.size), drawn), size)
            items = np.searchsorted(self._ladder, topics + rng.random(more)) % self.items
            keys = np.sort(np.append(keys, users * self.items + items))
            keys = keys[np.diff(keys, prepend=-1) > 0]
        users, items = np.divmod(keys, self.items)
        return (first + users).astype(np.int32), items.astype(np.int32)

    def whole(self):
        blocks = [self.block(index) for index in range(self.n_blocks)]
        return tuple(map(np.concatenate, zip(*blocks, strict=True)))


TEN_MILLION = Clicks(70_000, 10_700, 10_000_000)
HUNDRED_MILLION = Clicks(480_000, 17_800, 100_000_000)
