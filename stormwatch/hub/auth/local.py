"""Lets a command find the operator token of a hub that the same user runs on the same machine.

Commands import this module as they start, so it must not import the rest of the hub.
"""

import ipaddress
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs

TOKEN_FILE = "operator.token"


def default_data_folder() -> Path:
    return platformdirs.user_data_path("stormwatch")


@lru_cache(maxsize=16)  # It is asked twice for each request from a local sender.
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextmanager
def advertising_token(port: int, data: Path) -> Iterator[None]:
    """While a hub runs, keep a file that tells this user's commands where the token for its port is."""
    pointer = _pointer_file(port)
    with suppress(OSError):  # The account of a system service may have no home folder.
        pointer.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        pointer.write_bytes(os.fsencode(data.resolve() / TOKEN_FILE))
    try:
        yield
    finally:
        with suppress(OSError):
            pointer.unlink()


def local_token(url: str) -> str:
    """The operator token of the hub at this URL, or "" if this user does not run that hub on this machine."""
    with suppress(OSError, ValueError):
        address = urlsplit(url)
        if address.port and is_loopback(address.hostname or ""):
            return Path(os.fsdecode(_pointer_file(address.port).read_bytes())).read_text().strip()
    return ""


def _pointer_file(port: int) -> Path:
    return default_data_folder() / "hubs" / str(port)
