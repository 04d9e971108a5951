"""Tracks the switches that are suggested for an incident, one for each layer: which are on, and which comes next."""

from collections.abc import Callable, Collection
from enum import StrEnum
from typing import NamedTuple

from stormwatch.core.keys import Edge
from stormwatch.core.policy import ANY, Level, Scope
from stormwatch.core.storms import Incident, ProposedSwitch
from stormwatch.detect.report import enforceable
from stormwatch.hub.switches.load import ScopeLoad
from stormwatch.hub.switches.switch import Switch, SwitchState

_CALM_LOAD = 1.1


class StepState(StrEnum):
    """How far one step has got."""

    DONE = "done"
    RELEASING = "releasing"  # Its switch is letting retries back.
    NEXT = "next"
    LATER = "later"
    NOT_NEEDED = "not_needed"  # Its layer is hardly retrying now.


class Step(NamedTuple):
    """One suggested switch. `switch` is the real switch that stands for it, if there is one."""

    proposal: ProposedSwitch
    state: StepState
    switch: Switch | None = None


def steps_of(incident: Incident, live: Collection[Switch], load_of: Callable[[Scope], ScopeLoad]) -> list[Step]:
    """Return the steps in the order in which to take them. At most one is next."""
    steps: list[Step] = []
    for proposal in dict.fromkeys(filter(None, map(enforceable, incident.switches))):
        switches = sorted((each for each in live if _fulfils(each, proposal)), key=lambda each: -each.ramp_at)
        if switches:
            is_on = switches[0].state is SwitchState.ON
            steps.append(Step(proposal, StepState.DONE if is_on else StepState.RELEASING, switches[0]))
        elif proposal.level is not Level.SHED and _is_calm(load_of(proposal.scope)):
            steps.append(Step(proposal, StepState.NOT_NEEDED))
        else:
            is_later = any(step.state is StepState.NEXT for step in steps)
            steps.append(Step(proposal, StepState.LATER if is_later else StepState.NEXT))
    return steps


def _fulfils(switch: Switch, proposal: ProposedSwitch) -> bool:
    """Whether a switch covers all of a proposal's scope. Any level cuts retries, but only shed refuses new calls."""
    has, wanted = switch.scope, proposal.scope
    return (
        has.covers(Edge(wanted.environment, wanted.site, wanted.service, wanted.target, wanted.model))
        and switch.share_of_calls == 1
        and has.gateway_only == wanted.gateway_only
        and has.route in (ANY, wanted.route)
        and has.client in (ANY, wanted.client)
        and (switch.level is Level.SHED or proposal.level is not Level.SHED)
    )


def _is_calm(load: ScopeLoad) -> bool:
    """Whether calls are seen, and few are retried. Failures count too, since a source may not see every retry."""
    if load.retries is None or not load.calls:
        return False
    return load.amplification <= _CALM_LOAD and load.failure_share <= _CALM_LOAD - 1
