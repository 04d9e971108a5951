"""Applies the switch at any other gateway, by running the user's own program."""

import json
import time
from collections.abc import Sequence

import msgspec

from stormwatch.core.counts import Row
from stormwatch.core.keys import Edge
from stormwatch.core.policy import FORMAT
from stormwatch.core.retry_layers import CallSite
from stormwatch.core.wire import Shortfall
from stormwatch.gateways.gateway import GatewayError, GatewayIdentity, SwitchStep
from stormwatch.gateways.programs import run

_RERUN_SECONDS = 30  # The program runs this often even with no change, since its gateway may have restarted.
_AFTER_FAILURE_SECONDS = 5


class _CommandNote(msgspec.Struct, forbid_unknown_fields=True):
    """One shortfall that the program printed: how it falls short of a switch, and whether it enforces it at all."""

    switch: str
    text: str
    enforces: bool = True


class CommandGateway:
    """A gateway that is driven by a program, which is given the switches as JSON on its standard input."""

    kind = "command"

    def __init__(self, identity: GatewayIdentity, command: Sequence[str]) -> None:
        self._identity = identity
        self._command = command
        self._last: tuple[Sequence[SwitchStep], float, list[Shortfall] | str] | None = None

    def enforce(self, steps: Sequence[SwitchStep]) -> list[Shortfall]:
        """Run the program if the switches have changed or another run is due. Otherwise repeat its last result."""
        if not self._last or self._last[0] != steps or time.monotonic() >= self._last[1]:
            try:
                self._last = steps, time.monotonic() + _RERUN_SECONDS, self._run(steps)
            except GatewayError as error:
                self._last = steps, time.monotonic() + _AFTER_FAILURE_SECONDS, str(error)
        outcome = self._last[2]
        if isinstance(outcome, str):
            raise GatewayError(outcome)
        return outcome

    def count(self, now: float) -> list[Row]:
        return []

    def call_sites(self) -> dict[Edge, list[CallSite]]:
        return {}

    def _run(self, steps: Sequence[SwitchStep]) -> list[Shortfall]:
        switches = [{**step.rule.terms_document(), "released": step.released} for step in steps]
        document = {"format": FORMAT, **self._identity.owner._asdict(), "switches": switches}
        output = run(self._command, json.dumps(document))
        try:
            notes = msgspec.json.decode(output.strip() or "[]", type=list[_CommandNote])
        except msgspec.DecodeError as error:
            raise GatewayError(f"{self._command[0]} must print nothing, or a JSON list of notes: {error}.") from error
        return [Shortfall(note.text, note.enforces, (note.switch,)) for note in notes]
