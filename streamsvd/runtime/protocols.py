"""Which of the user's storage options belong to which protocol. They often hold secrets."""

import re
from collections.abc import Mapping
from typing import Any

from streamsvd.runtime.settings import setting

SFTP = ("sftp", "ssh")
_ALIASES = {"s3a": "s3", "gcs": "gs", "ssh": "sftp", "az": "abfs", "abfss": "abfs"}
_LOGINS = ("sftp", "ftp", "smb", "webdav")
# Names of options that only these protocols take.
_OWN_OPTIONS = {
    ("s3",): "key secret profile endpoint_url region_name config_kwargs aws_access_key_id",
    ("gs",): "project",
    ("abfs",): "account_name account_key connection_string sas_token tenant_id",
    ("http", "https"): "headers auth cookies params proxy ssl trust_env",
    ("sftp",): "key_filename pkey look_for_keys allow_agent",
    _LOGINS: "username password",
}
# Layers over another filesystem, which need no credentials.
_WRAPPERS = ("zip", "tar", "simplecache", "filecache", "blockcache", "file")


def protocols_of(url: str) -> list[str]:
    """The protocol of each link in a chain such as ``zip://a.csv::s3://bucket/a.zip``."""
    return re.findall(r"(?:^|::)([a-z][\w+]*)(?=://|::)", url.partition("?")[0]) or [""]


def link_options(url: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """fsspec's arguments for `url`: from those `given` with it, or else from the settings."""
    found = {
        protocol: _meant_for(protocol, given or {}, with_url=True)
        or _meant_for(protocol, setting("storage_options", {}), with_url=False)
        for protocol in protocols_of(url)
    }
    return found if len(found) > 1 else found.popitem()[1]


def _meant_for(protocol: str, options: Mapping[str, Any], with_url: bool) -> dict[str, Any]:
    from fsspec import available_protocols

    if not options:
        return {}
    family = family_of(protocol)
    if set(options) <= set(available_protocols()):
        alike = [options[name] for name in options if family_of(name) == family]
        return dict(options.get(protocol, alike[0] if alike else {}))
    names = {*options, *(options.get("client_kwargs") or ())}
    owners = next((own for own, known in _OWN_OPTIONS.items() if names & set(known.split())), ())
    places = [str(setting(name, "")) for name in ("scratch", "checkpoint") if not with_url]
    in_use = {family_of(protocols_of(place)[-1]) for place in places if "://" in place} - {"file"}
    if owners:
        meant = family in (in_use.intersection(owners) or owners)
    elif in_use:
        meant = family in in_use
    else:
        meant = family not in _WRAPPERS and (with_url or family not in ("http", "https", *_LOGINS))
    return dict(options) if meant else {}


def family_of(protocol: str) -> str:
    return _ALIASES.get(protocol, protocol)
