"""Zarr stores for URLs."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any, cast

from zarr.abc.store import Store
from zarr.storage import FsspecStore

from streamsvd.runtime.location import Location


class RemoteStore(FsspecStore):
    """Zarr's own store, which pickles as its `Location`, and so without credentials."""

    root: Location

    @classmethod
    def at(cls, root: Location) -> "RemoteStore":
        store = cast(RemoteStore, cls.from_url(root.url, root.options or None, read_only=True))
        store.root = root
        return store

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore.at, (self.root,)


class LocationStore(Store):
    """For SFTP, and URLs with a query string, which Zarr cannot read. Files are fetched whole."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, root: Location) -> None:
        super().__init__(read_only=True)
        self.root = root

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LocationStore) and other.root == self.root

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            content = await asyncio.to_thread((self.root / key).read)
        except FileNotFoundError:
            return None
        if hasattr(byte_range, "suffix"):
            content = content[-byte_range.suffix :]
        elif hasattr(byte_range, "offset"):
            content = content[byte_range.offset :]
        elif byte_range is not None:
            content = content[byte_range.start : byte_range.end]
        return prototype.buffer.from_bytes(content)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread((self.root / key).exists)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        folder = self.root / prefix.strip("/") if prefix else self.root
        for name in folder.names() if folder.is_folder() else ():
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        folder = self.root / prefix.strip("/") if prefix else self.root
        for path in folder.filesystem.find(folder.path) if folder.is_folder() else ():
            yield path.removeprefix(f"{self.root.path}/")

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def set(self, key: str, value: Any) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()
