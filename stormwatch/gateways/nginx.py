"""Applies the switch at nginx, by rewriting a folder of files that its config includes.

Each change is checked with `nginx -t`, reloaded and read back. It is rolled back if the check or the reload fails.
"""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import httpx

from stormwatch.core.addresses import target_of
from stormwatch.core.counts import Row
from stormwatch.core.keys import Edge
from stormwatch.core.retry_layers import CallSite
from stormwatch.core.wire import Shortfall
from stormwatch.gateways import nginx_config
from stormwatch.gateways.gateway import GatewayError, GatewayIdentity, SwitchStep
from stormwatch.gateways.programs import run
from stormwatch.gateways.refusals import RefusalCounter, RefusalKind
from stormwatch.gateways.retry_settings import nginx_call_site

READ_BACK = "http://127.0.0.1:9311"

_PLAIN_NAME = re.compile(r"[\w.:@\[\]-]+", re.ASCII)
_LOG_LINE = re.compile(rf"^(\d+)\.\d+ ({'|'.join(RefusalKind)}) (\S+)(?: (\S*) (.*))?$", re.MULTILINE)
_TIMEOUT = 3
_RELOAD_SECONDS = 10
_REFUSED_SECONDS = 10  # A config that nginx refused is not tried again for this long.
_RELIST_SECONDS = 30
_LOG_BYTES = 1 << 20


class NginxGateway:
    """The driver for nginx. It needs a copy of the folder exporters/nginx/switch."""

    kind = "nginx"

    def __init__(
        self, identity: GatewayIdentity, folder: Path, command: Sequence[str] = ("nginx",), read_back: str = READ_BACK
    ) -> None:
        self._identity = identity
        self._folder = folder.resolve()
        self._command = command
        self._read_back = read_back
        self._client = httpx.Client(trust_env=False, timeout=_TIMEOUT, headers={"Connection": "close"})
        self._http = self._folder / "http.conf"
        self._log = self._folder / "stopped.log"
        self._log_position = self._log.stat().st_size if self._log.exists() else 0
        self._refusals = RefusalCounter(identity)
        self._refused: tuple[Mapping[Path, str], float, GatewayError] | None = None
        self._included: tuple[Sequence[SwitchStep], float, set[Path]] | None = None
        if re.search(r'["$\\\n]', str(self._folder)):
            raise GatewayError(f"nginx's config cannot name the folder {self._folder}. Choose a plainer name.")

    def enforce(self, steps: Sequence[SwitchStep]) -> list[Shortfall]:
        try:
            return self._enforce(steps)
        except OSError as error:
            raise GatewayError(f"Cannot use {error.filename}: {error.strerror}.") from error

    def count(self, now: float) -> list[Row]:
        """Return the refusals that nginx has logged since the last call. The log is emptied when it grows large."""
        with suppress(FileNotFoundError), self._log.open("r+b") as log:
            log.seek(self._log_position if log.seek(0, 2) >= self._log_position else 0)
            lines = b"".join(log.readlines(16 * _LOG_BYTES))
            self._log_position = log.tell()
            if self._log_position >= max(_LOG_BYTES, log.seek(0, 2)):
                self._log_position = log.truncate(0)  # nginx appends, so its next line goes at the start.
            for second, stopped, upstream, path, agent in _LOG_LINE.findall(lines.decode(errors="replace")):
                self._refusals.add(int(second), RefusalKind(stopped), upstream, path, agent)
        return self._refusals.drain()

    def call_sites(self) -> dict[Edge, list[CallSite]]:
        _, *parts = re.split(r"(?m)^# configuration file (.*):$", run([*self._command, "-T"]))
        files = {
            Path(name).resolve(): nginx_config.original(text)
            for name, text in zip(parts[::2], parts[1::2], strict=True)
        }
        config = "\n".join(files.values())
        return {
            self._identity.edge(path.stem): [nginx_call_site(path.stem, text, config)]
            for path, text in files.items()
            if path.parent == self._folder / "upstreams"
        }

    def _enforce(self, steps: Sequence[SwitchStep]) -> list[Shortfall]:
        paths = [path for path in sorted(self._folder.glob("upstreams/*.conf")) if _PLAIN_NAME.fullmatch(path.stem)]
        present = {path: path.read_bytes().decode("latin-1") for path in (self._http, *paths)}
        originals = {path: nginx_config.original(text) for path, text in present.items()}
        if not nginx_config.has_read_back(originals[self._http]):
            raise GatewayError(
                f"{self._http} has lost its line `geo $stormwatch_applied`. Copy it from exporters/ again."
            )
        names = [path.stem for path in paths if steps and path in self._included_files(steps)]
        covering = {name: [each for each in steps if self._identity.covers(each, name)] for name in names}
        upstreams = {path.stem: (originals[path], covering.get(path.stem, [])) for path in paths}
        http, files, digest = nginx_config.switched(originals[self._http], upstreams, self._log)
        wanted = {self._http: http} | {path: files[path.stem] for path in paths}
        if wanted != present or self._applied() != digest:
            self._install(wanted, present, digest)
        return self._identity.unknown_targets(steps, names) + [
            step.shortfall("keeps its own retries off until the ramp reaches 50%, and then allows one")
            for step in steps
            if step.released and not step.rule.scope.gateway_only
        ]

    def _included_files(self, steps: Sequence[SwitchStep]) -> set[Path]:
        """Return the files that nginx's config includes. A switch in any other file would do nothing."""
        if not self._included or self._included[0] != steps or time.monotonic() > self._included[1]:
            listed = re.findall(r"^# configuration file (.*):$", run([*self._command, "-T"]), re.MULTILINE)
            self._included = steps, time.monotonic() + _RELIST_SECONDS, {Path(name).resolve() for name in listed}
        return self._included[2]

    def _install(self, wanted: Mapping[Path, str], present: Mapping[Path, str], digest: str) -> None:
        """Write the wanted files and reload nginx. If that fails, put the present files back."""
        if self._refused and self._refused[0] == wanted and time.monotonic() < self._refused[1]:
            raise GatewayError(*self._refused[2].args)
        self._log.touch(0o640)  # If nginx created the log, this process might not be allowed to empty it.
        try:
            self._write(wanted, present)
            run([*self._command, "-t"])
            if self._is_up():  # If nginx is down, the files stay, so that it starts with them.
                self._reload(digest)
        except (GatewayError, OSError) as error:
            self._write(present, wanted)
            self._refused = wanted, time.monotonic() + _REFUSED_SECONDS, GatewayError(f"Rolled back. {error}")
            raise self._refused[2] from error
        if self._applied() != digest:
            raise GatewayError("nginx is still starting.")

    def _reload(self, digest: str) -> None:
        """Reload nginx, and wait until its old workers have stopped accepting requests."""
        with httpx.Client(trust_env=False, timeout=_TIMEOUT) as client:
            # Hold an idle connection to an old worker, which closes it just after it stops accepting new ones.
            idle = self._ask(client).extensions["network_stream"]
            run([*self._command, "-s", "reload"])
            if not _wait_until(lambda: self._applied() == digest):
                raise GatewayError("nginx did not take up the new config. See its error log.")
            # The old workers go on accepting requests for 0.1 s after the new ones start, or longer on a busy machine.
            time.sleep(0.15)
            _wait_until(lambda: bool(idle.get_extra_info("is_readable")))

    def _write(self, texts: Mapping[Path, str], known: Mapping[Path, str]) -> None:
        for path, text in texts.items():
            if text != known[path]:
                draft = path.with_suffix(".new")
                draft.write_bytes(text.encode("latin-1"))
                draft.chmod(path.stat().st_mode)
                draft.replace(path)

    def _is_up(self) -> bool:
        try:
            return bool(self._applied())
        except GatewayError:
            return False

    def _applied(self) -> str:
        """Ask the running nginx for the digest of the switches that it holds."""
        return self._ask(self._client).text

    def _ask(self, client: httpx.Client) -> httpx.Response:
        try:
            return client.get(self._read_back).raise_for_status()
        except httpx.HTTPError as error:
            # The URL may hold a password, and the message for a status repeats the URL.
            cause = f"HTTP {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else error
            where = target_of(self._read_back) or "its address"
            raise GatewayError(f"Cannot reach nginx at {where}, which http.conf listens on: {cause}.") from error


def _wait_until(condition: Callable[[], bool]) -> bool:
    """Wait for a condition for as long as a reload may take, and return whether it came true."""
    deadline = time.monotonic() + _RELOAD_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
