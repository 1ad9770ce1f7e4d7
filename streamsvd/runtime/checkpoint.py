"""A job's progress, kept in the checkpoint folder so that a killed run can continue."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from streamsvd.errors import InputError, StoreError
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.documents import read_document, write_document
from streamsvd.runtime.location import Location
from streamsvd.runtime.locks import exclusive
from streamsvd.runtime.scheduler import job
from streamsvd.runtime.settings import setting

_VERSION = 1


class Checkpoint:
    """A folder for a job's files, and the `state` that the job last saved (at first, ``{}``)."""

    def __init__(self, location: Location, identity: dict[str, Any]) -> None:
        self.location = location
        self._file = location / "checkpoint.json"
        self._identity = json.loads(json.dumps(identity | {"checkpoint version": _VERSION}))
        self.state: dict[str, Any] = {}
        if self._file.exists():
            saved = read_document(self._file)
            for name, value in self._identity.items():
                if saved["identity"].get(name) != value:
                    self.refuse(name)
            self.state = saved["state"]
        elif location.exists() and any(not name.endswith(".partial") for name in location.names()):
            raise StoreError(f"{location} is not a checkpoint. Choose another checkpoint folder.")
        else:
            location.make_folder()
            self.save({})
        require_visible(self._file, "the checkpoint folder")

    def save(self, state: dict[str, Any]) -> None:
        """Record `state`, once every file that it refers to is written."""
        write_document(self._file, {"identity": self._identity, "state": state})
        self.state = state

    def refuse(self, difference: str) -> None:
        raise StoreError(
            f"The checkpoint in {self.location} belongs to another job: it differs in "
            f"{difference}. Delete it, or choose another checkpoint folder."
        )

    def remove(self) -> None:
        # The record goes last, so that a crash here leaves a folder that is known to be ours.
        self.save({})
        for name in self.location.names():
            if name != "checkpoint.json":
                (self.location / name).remove()
        self.location.remove()


@contextmanager
def checkpoint(kind: str, identity: dict[str, Any]) -> Iterator[Checkpoint | None]:
    """The checkpoint for this step of the running job, or None if no folder is configured.

    `identity` describes the data and the options as JSON; a checkpoint with another is refused.
    The checkpoint is deleted when the block succeeds or finds its input bad, and kept otherwise.
    """
    folder = setting("checkpoint")
    with job(kind) as running:
        if folder is None or running.in_step:
            yield None
            return
        running.checkpoints[kind] += 1
        location = Location.of(folder).for_writing() / f"{kind}-{running.checkpoints[kind]}"
        with exclusive(location):
            opened = Checkpoint(location, identity)
            try:
                yield opened
            except InputError:
                opened.remove()
                raise
            opened.remove()
