"""Applies the switch at HAProxy through its runtime API.

A map holds the switches, and a stick table counts refusals.
"""

import base64
import re
import socket
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from stormwatch.core.counts import Row
from stormwatch.core.keys import Edge
from stormwatch.core.retry_layers import CallSite
from stormwatch.core.wire import Shortfall
from stormwatch.gateways.gateway import GatewayError, GatewayIdentity, SwitchStep
from stormwatch.gateways.names import literal, request_pattern
from stormwatch.gateways.refusals import RefusalCounter, RefusalKind
from stormwatch.gateways.retry_settings import haproxy_call_sites, unreadable

STATUSES = (403, 429, 503)
"""HAProxy cannot take a status from a variable, so the shipped config has a line for each of these."""

_TIMEOUT = 3
_MAP = re.compile(r"^-?\d+ \(((?:\S*/)?stormwatch\.map)\)", re.MULTILINE)
_MAP_ENTRY = re.compile(r"^0x\w+ (.*)$", re.MULTILINE)
_TABLE_ENTRY = re.compile(r" key=(\S+) .* http_req_cnt=(\d+) http_fail_cnt=(\d+)")


class HAProxyGateway:
    """The driver for HAProxy. It needs the lines of exporters/haproxy/switch.cfg in each backend."""

    kind = "haproxy"

    def __init__(
        self, identity: GatewayIdentity, address: str | tuple[str, int], statuses: Collection[int] = STATUSES
    ) -> None:
        self._identity = identity
        self._address = address
        self._statuses = statuses
        self._refusals = RefusalCounter(identity)
        self._totals: dict[str, int] | None = None

    def enforce(self, steps: Sequence[SwitchStep]) -> list[Shortfall]:
        # If the config spells the file's path in two ways, HAProxy has two maps, and both must be written.
        names = _MAP.findall(self._ask("show map"))
        if not names:
            raise GatewayError("HAProxy uses no stormwatch.map. Paste exporters/haproxy/switch.cfg into its backends.")
        backends = self._backends() if steps else []
        entries = list(self._entries(steps, backends))
        for name in names:
            if self._read(name) != entries:
                self._replace(name, entries)
        return self._identity.unknown_targets(steps, backends) + [
            step.shortfall(f"has no line for the status {step.rule.status}, so it answers {status}")
            for step in steps
            if (status := self._status(step)) != step.rule.status
        ]

    def count(self, now: float) -> list[Row]:
        totals = {}
        for key, requests, failures in _TABLE_ENTRY.findall(self._ask("show table stormwatch")):
            text = base64.b64decode(key.replace("\\", "")).decode(errors="replace")
            totals[text] = int(failures if text.startswith(RefusalKind.OWN_RETRY) else requests)
        before, self._totals = totals if self._totals is None else self._totals, totals
        for text, total in totals.items():
            earlier = before.get(text, 0)
            # A total that has fallen means that a reload emptied the table.
            if amount := total - earlier if total >= earlier else total:
                stopped, backend, path, agent = [*text.split(" ", 3), "", ""][:4]
                self._refusals.add(int(now), RefusalKind(stopped), backend, path, agent, amount)
        return self._refusals.drain()

    def call_sites(self) -> dict[Edge, list[CallSite]]:
        """The runtime API does not show `retries`, so they are known only if this process can read the config files."""
        named = re.findall(r"(?m)^HAPROXY_CFGFILES=(.+)", self._ask("show env HAPROXY_CFGFILES"))
        try:
            sites = haproxy_call_sites(
                "\n".join(Path(name).read_text("latin-1") for each in named for name in each.split(";"))
            )
        except OSError:
            sites = {}
        return {self._identity.edge(name): [sites.get(name) or unreadable("HAProxy")] for name in self._backends()}

    def _backends(self) -> list[str]:
        names = self._ask("show backend").splitlines()[1:]
        return [name for name in names if name and name not in ("stormwatch", "MASTER")]

    def _entries(self, steps: Sequence[SwitchStep], backends: Sequence[str]) -> Iterator[str]:
        """Yield the lines of the map. The first line that matches a request wins, so the strictest come first."""
        cuts, sheds = [(each.cut, each) for each in steps], [(each.shed, each) for each in steps]
        for action, shares in (("cut", cuts), ("shed", sheds)):
            for share, step in sorted(shares, key=lambda pair: (-pair[0], -pair[1].shed)):
                covered = [literal(name) for name in backends if self._identity.covers(step, name)]
                value = f"{share}:{self._status(step)}:{step.rule.retry_after}"
                if covered and len(covered) == len(backends):
                    covered = [r"[^\x20]+"]  # One line matches every backend.
                for backend in covered if share else ():
                    yield rf"^{action}\x20{backend}\x20{request_pattern(step.rule.scope)} {value}"

    def _status(self, step: SwitchStep) -> int:
        """Return the switch's status, or the nearest one that HAProxy's config has a line for."""
        status = step.rule.status
        return status if status in self._statuses else 503 if status >= 500 else 403

    def _read(self, name: str) -> list[str]:
        return _MAP_ENTRY.findall(self._ask(f"show map {name}"))

    def _replace(self, name: str, entries: Sequence[str]) -> None:
        """Replace the whole map in one transaction, so that no request sees half of a policy."""
        prepared = self._ask(f"prepare map {name}")
        if not (version := re.match(r"New version created: (\d+)", prepared)):
            raise GatewayError(f"HAProxy refused a new map (version 2.4 or later is needed): {prepared.strip()}")
        # Each entry is sent as a payload, because HAProxy does not unescape those.
        additions = [f"add map @{version[1]} {name} <<\n{entry}\n" for entry in entries]
        # A commit empties HAProxy's cache of lookups only if it deletes an entry. Without this placeholder to delete, a
        # request that was looked up just before the commit would go on matching nothing.
        placeholder = f"add map {name} ^$ 0"
        for command in (*additions, placeholder, f"commit map @{version[1]} {name}"):
            if refusal := self._ask(command).strip():
                raise GatewayError(f"HAProxy refused the switch: {refusal}")
        if self._read(name) != entries:
            raise GatewayError("HAProxy's map does not read back as it was written.")

    def _ask(self, command: str) -> str:
        try:
            with self._connect() as connection, connection.makefile("rb") as reply:
                connection.sendall(f"{command}\n".encode())
                return reply.read().decode(errors="replace")
        except OSError as error:
            where = self._address if isinstance(self._address, str) else "{}:{}".format(*self._address)
            raise GatewayError(f"Cannot reach HAProxy at {where}: {error.strerror or error}.") from error

    def _connect(self) -> socket.socket:
        if not isinstance(self._address, str):
            return socket.create_connection(self._address, _TIMEOUT)
        with ExitStack() as on_error:
            connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(_TIMEOUT)
            connection.connect(self._address)
            on_error.pop_all()
        return connection
