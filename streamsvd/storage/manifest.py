"""The file that marks a folder as a store, and says what it holds."""

import errno
import json
from typing import Any

from streamsvd.errors import StoreError
from streamsvd.runtime.documents import read_json, unsealed
from streamsvd.runtime.location import Location

FORMAT_VERSION = 2
MARKER = "zarr.json"
# Added to a store's name while it is being built, and while its successor takes its place.
UNFINISHED, REPLACED = ".streamsvd-unfinished", ".streamsvd-replaced"
MATRIX_KINDS = ("sparse", "dense")


def is_store(location: Location) -> bool:
    """Whether `location` is one of our stores, sound or not."""
    marker = location / MARKER
    text = marker.read() if marker.exists() else b""
    try:
        return isinstance(json.loads(text)["attributes"]["streamsvd"], dict)
    except (KeyError, TypeError):
        return False
    except ValueError:
        return b'"attributes": {\n  "streamsvd": {' in text[:100]


def read_manifest(location: Location) -> dict[str, Any]:
    marker = location / MARKER
    if not marker.exists():
        if is_store(replaced := location.with_suffix(REPLACED)):
            raise StoreError(f"A writer died while replacing {location}; it is now {replaced}.")
        if location.exists() or location.with_suffix(UNFINISHED).exists():
            raise StoreError(f"{location} is unfinished or not a store: {marker} is missing.")
        raise FileNotFoundError(errno.ENOENT, "No such store", str(location))
    group = read_json(marker)
    try:
        manifest = group["attributes"]["streamsvd"]
        newer = manifest["version"] > FORMAT_VERSION
    except (KeyError, TypeError):
        raise StoreError(f"{marker} is damaged, or not of a streamsvd store.") from None
    if newer:
        raise StoreError(
            f"{marker} declares format version {manifest['version']}, but this streamsvd reads "
            f"up to {FORMAT_VERSION}. Upgrade streamsvd."
        )
    if (group.get("zarr_format"), group.get("node_type")) != (3, "group"):
        raise StoreError(f"{marker} is damaged.")
    return unsealed(manifest, marker)
