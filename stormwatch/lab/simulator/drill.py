"""Plays a run into a hub in real time. Its services obey the hub's switches, so a team can rehearse an incident."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict

from stormwatch.core.policy import Mode, Policy
from stormwatch.core.wire import ENFORCER_HEADER, POLICY_PATH, Sender
from stormwatch.lab.simulator.counting import counted
from stormwatch.lab.simulator.run import SimulationRun
from stormwatch.link.connection import HubConnection, HubError
from stormwatch.link.outbox import BatchOutbox


def play(
    run: SimulationRun, connection: HubConnection, wait_until: Callable[[float], None]
) -> Iterator[tuple[int, HubError | None]]:
    """Yield each second, with the error if the hub did not get it. Raises HubError if the hub is down at the start."""
    outbox, senders = BatchOutbox(), enforcers_of(run)
    for now, rows in counted(run, run.steps()):
        wait_until(run.telemetry.epoch + now)
        outbox.add(rows)
        try:
            outbox.send(connection, senders[0])
            for sender in senders:
                _follow_policy(run, connection, sender, now)
        except HubError as error:
            if now == 1:
                raise
            yield now, error
        else:
            yield now, None


def enforcers_of(run: SimulationRun) -> list[Sender]:
    """The agents and gateways that a run stands in for."""
    gateways = {users.server.service for users in run.system.retrying_users()}
    roles = [("agent", name) for name in run.system.services()] + [("gateway", name) for name in sorted(gateways)]
    return [Sender.new(kind, "drill", run.telemetry.service(name), mode=Mode.ENFORCE.value) for kind, name in roles]


def _follow_policy(run: SimulationRun, connection: HubConnection, sender: Sender, now: int) -> None:
    headers = {ENFORCER_HEADER: json.dumps(asdict(sender)), "If-None-Match": f'"{run.switches.from_hub.version}"'}
    if (document := connection.request("GET", POLICY_PATH, headers=headers)) is not None:
        try:
            run.switches.from_hub = Policy.from_document(document, now)
        except ValueError as error:
            raise HubError(f"The hub's policy cannot be read: {error}.") from error
