"""Small JSON files that carry their own checksum."""

import json
from typing import Any

import google_crc32c

from streamsvd.errors import StoreError
from streamsvd.runtime.location import Location


def checksum(content: Any) -> int:
    """CRC32C of `content` as compact JSON with sorted keys."""
    return int(
        google_crc32c.value(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
    )


def sealed(content: dict[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(json.dumps(content))
    return plain | {"checksum": checksum(plain)}


def unsealed(document: Any, file: Location) -> dict[str, Any]:
    content = dict(document) if isinstance(document, dict) else {}
    if content.pop("checksum", None) != checksum(content):
        raise StoreError(f"{file} is damaged: its checksum does not match.")
    return content


def read_json(file: Location) -> Any:
    try:
        return json.loads(file.read())
    except FileNotFoundError:
        raise StoreError(f"{file} is missing.") from None
    except ValueError:
        raise StoreError(f"{file} is damaged: it is not JSON.") from None


def write_json(file: Location, content: Any) -> None:
    file.write(json.dumps(content, indent=1).encode())


def read_document(file: Location) -> dict[str, Any]:
    return unsealed(read_json(file), file)


def write_document(file: Location, content: dict[str, Any]) -> None:
    write_json(file, sealed(content))
