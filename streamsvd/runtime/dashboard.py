"""A bar for a whole solve among the Dask dashboard's bars, which count only tasks."""

import time
import uuid
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client, Future

_STEPS = 20
# A solve that ends sooner is over before anyone looks, and would notice the cost of the steps.
_SECONDS_UNSEEN = 2.0


class DashboardBar:
    """Each step is an empty task. Those still to come wait, and so take no worker's thread.

    The tasks go when this object does.
    """

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._shown_from = time.monotonic() + _SECONDS_UNSEEN
        self._waiting: list[Future[int]] = []
        self._done: list[Future[int]] = []

    def show(self, share: float) -> None:
        if time.monotonic() < self._shown_from:
            return
        if not self._waiting:
            # No worker has this resource. Only one task asks, as adaptive clusters grow for each.
            gate = self._client.submit(int, key=_key(), resources={"streamsvd-progress": 1})
            keys = [_key() for _ in range(_STEPS - 1)]
            self._waiting = [gate, *self._client.map(int, [gate] * len(keys), key=keys)]
        while len(self._done) < min(int(share * _STEPS), _STEPS - 1):
            self._waiting.pop().release()
            self._done.append(self._client.submit(int, key=_key()))


def _key() -> str:
    return f"whole-solve-{uuid.uuid4().hex}"
