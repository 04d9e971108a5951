"""Runs the demo's four processes: a hub, a provider, a chat service and its users."""

import json
import os
import shlex
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stormwatch.core.keys import Edge
from stormwatch.core.policy import Level, Scope
from stormwatch.detect.report import Document
from stormwatch.hub.auth.local import TOKEN_FILE, local_token
from stormwatch.lab.demo.child import ChildProcess, DemoError
from stormwatch.lab.demo.history import SecondCounts
from stormwatch.lab.demo.names import MODEL, SERVICE
from stormwatch.link.connection import DEFAULT_HUB, HubAddress, HubConnection

_REASON = "demo"
_SWITCH_SECONDS = 3600
_LOOPBACK = {"//0.0.0.0:": "//127.0.0.1:", "//[::]:": "//[::1]:"}


class DemoProcesses:
    """The running processes, and the controls that the narrator uses on them."""

    def __init__(self, listen: str | None, folder: Path, cleanup: ExitStack, *, fixed: bool, autopilot: bool) -> None:
        self._hub_settings = {"STORMWATCH_AUTOPILOT__MODE": "act"} if autopilot else {}
        self._folder = folder
        self._cleanup = cleanup
        self._provider = self._start("provider", "stormwatch.lab.demo.provider")
        self._hub, self.hub_url = self._start_hub(listen)
        self._token = (folder / "hub" / TOKEN_FILE).read_text().strip()
        provider_url = self._provider.url()
        link = {"STORMWATCH_HUB": self.hub_url, "STORMWATCH_TOKEN": self._token}
        service = "fixed_service" if fixed else "service"
        self._service = self._start("service", f"stormwatch.lab.demo.{service}", provider_url, **link)
        self._users = self._start("users", "stormwatch.lab.demo.users", self._service.url())
        self._edge = Edge("", "", SERVICE, urlsplit(provider_url).netloc, MODEL)
        self._to_hub = cleanup.enter_context(closing(HubConnection(HubAddress(self.hub_url, self._token))))
        self._to_provider = cleanup.enter_context(closing(HubConnection(HubAddress(provider_url))))
        self._reports: defaultdict[int, dict[ChildProcess, Document]] = defaultdict(dict)

    @property
    def sign_in_url(self) -> str:
        return f"{self.hub_url}/sign-in#token={self._token}"

    @property
    def flip_command(self) -> str:
        """A command that turns the switch on from another terminal, where no virtual environment may be active."""
        script = Path(sys.executable).with_name("stormwatch")
        program = [str(script)] if script.exists() else [sys.executable, "-m", "stormwatch"]
        flip = f"switch set {Level.NO_RETRIES} --service {SERVICE} --reason {_REASON} --hub {self.hub_url}"
        finds_token = local_token(self.hub_url) and "STORMWATCH_TOKEN" not in os.environ
        return ("" if finds_token else f"STORMWATCH_TOKEN={self._token} ") + shlex.join([*program, *flip.split()])

    def new_seconds(self) -> list[SecondCounts]:
        """Return the seconds that both the users and the provider have reported.

        Raises DemoError if a child stopped.
        """
        for child in (self._hub, self._service):
            list(child.lines())
        for child in (self._users, self._provider):
            for report in map(json.loads, child.lines()):
                self._reports[report.pop("second")][child] = report
        whole = [self._reports.pop(second) for second in sorted(self._reports) if len(self._reports[second]) == 2]
        return [SecondCounts(**reports[self._users], **reports[self._provider]) for reports in whole]

    def storm(self) -> Document | None:
        """Return the newest storm on the service's edge."""
        storms = self._ask("GET", "status")["storms"]
        return next((storm for storm in reversed(storms) if storm["target"] == self._edge.target), None)

    def switches(self) -> list[Document]:
        """Return the switches that cover the service's edge and have not ended, whoever set them."""
        return [switch for switch in self._ask("GET", "switches") if Scope(**switch["scope"]).covers(self._edge)]

    def flip(self) -> None:
        switch = {"level": Level.NO_RETRIES, "reason": _REASON, "scope": {"service": SERVICE}}
        self._ask("POST", "switches", {**switch, "seconds": _SWITCH_SECONDS})

    def release(self, switch_id: str) -> None:
        self._ask("POST", f"switches/{switch_id}/release", {"now": False})

    def set_work_seconds(self, seconds: float) -> None:
        self._to_provider.close()  # Requests are so rare that the provider will have closed the old connection.
        self._to_provider.request("PUT", f"/speed?work_seconds={seconds}")

    def _ask(self, method: str, path: str, body: Document | None = None) -> Any:
        return self._to_hub.request(method, f"/api/v1/{path}", None if body is None else json.dumps(body).encode())

    def _start(self, name: str, *command: str, **settings: str) -> ChildProcess:
        child = ChildProcess(name, self._folder, *command, settings=settings)
        self._cleanup.callback(child.stop)
        return child

    def _start_hub(self, listen: str | None) -> tuple[ChildProcess, str]:
        address = listen or urlsplit(DEFAULT_HUB).netloc
        command = ("stormwatch", "serve", f"--listen={address}", f"--data={self._folder / 'hub'}")
        hub = self._start("hub", *command, **self._hub_settings)
        try:
            url = hub.url()
        except DemoError:
            if listen:
                raise
            return self._start_hub("127.0.0.1:0")  # The usual port is probably taken. Any other cause will fail again.
        for everywhere, loopback in _LOOPBACK.items():
            url = url.replace(everywhere, loopback)
        return hub, url


@contextmanager
def running_processes(listen: str | None, *, fixed: bool = False, autopilot: bool = False) -> Iterator[DemoProcesses]:
    with tempfile.TemporaryDirectory(prefix="stormwatch-demo-") as folder, ExitStack() as cleanup:
        yield DemoProcesses(listen, Path(folder), cleanup, fixed=fixed, autopilot=autopilot)
