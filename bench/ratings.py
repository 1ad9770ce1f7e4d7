"""Generated ratings with the shape and skew of the public film-rating sets."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_USERS_A_BLOCK = 4096
_FACTORS = 20


@dataclass(frozen=True)
class Ratings:
    """Half stars from offsets, 20 factors of falling strength and noise of sd 0.75.

    Users and items are sampled with lognormal weights. There are a few more ratings than `count`.
    """

    users: int
    items: int
    count: int

    @property
    def n_blocks(self):
        return -(-self.users // _USERS_A_BLOCK)

    @cached_property
    def _items(self):
        rng = np.random.default_rng(0)
        popularity = rng.lognormal(0, 1.5, self.items)
        strengths = 0.3 / np.arange(1, _FACTORS + 1) ** 0.5
        factors = (rng.normal(size=(self.items, _FACTORS)) * strengths).astype(np.float32)
        return popularity / popularity.sum(), rng.normal(0, 0.4, self.items), factors

    def block(self, index):
        """The users, items and ratings of one run of users, sorted by user and item."""
        rng = np.random.default_rng([1, index])
        popularity, item_offsets, item_factors = self._items
        first = index * _USERS_A_BLOCK
        size = min(_USERS_A_BLOCK, self.users - first)
        activity = rng.lognormal(0, 1, size)
        activity /= activity.sum()
        wanted, keys = -(-self.count * size // self.users), np.empty(0, np.int64)
        while len(keys) < wanted:
            more = wanted - len(keys) + wanted // 500
            users = np.repeat(np.arange(size), rng.multinomial(more, activity))
            items = np.repeat(np.arange(self.items), rng.multinomial(more, popularity))
            keys = np.sort(np.append(keys, users * self.items + rng.permutation(items)))
            keys = keys[np.diff(keys, prepend=-1) > 0]
        users, items = np.divmod(keys, self.items)
        tastes = rng.standard_normal((size, _FACTORS), np.float32)
        means = 3.5 + rng.normal(0, 0.4, size)[users] + item_offsets[items]
        means += np.einsum("ij,ij->i", tastes[users], item_factors[items])
        stars = np.clip(np.round(2 * rng.normal(means, 0.75)) / 2, 0.5, 5)
        return (first + users).astype(np.int32), items.astype(np.int32), stars.astype(np.float32)

    def whole(self):
        blocks = [self.block(index) for index in range(self.n_blocks)]
        return tuple(map(np.concatenate, zip(*blocks, strict=True)))


TEN_MILLION = Ratings(70_000, 10_700, 10_000_000)
HUNDRED_MILLION = Ratings(480_000, 17_800, 100_000_000)
