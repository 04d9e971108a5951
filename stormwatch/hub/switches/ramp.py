"""Moves a switch through its ramp, which lets a growing share of calls retry again, step by step.

A *release* is asked for by an operator. It waits while the edge is still failing, and turns the switch on again if the
storm returns. An *expiry* follows the same steps, but goes by the clock alone.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from stormwatch.core.phrases import percent, times
from stormwatch.core.policy import RAMP
from stormwatch.hub.switches.load import ScopeLoad, most_by_chance
from stormwatch.hub.switches.switch import Switch, SwitchState

LoadOver = Callable[[int], ScopeLoad]
"""Gives the traffic in the switch's scope during the last so many seconds."""

_STEP_STARTS = (0.0, *accumulate(seconds for _, seconds in RAMP))
_HEALTH_SECONDS = 10
_RELAPSE_SECONDS = 5
# A step is postponed this many seconds before it is due, because enforcers take it by their own clocks.
_DECIDE_AHEAD = 4
_POSTPONE_BY = 10  # This plus _DECIDE_AHEAD is shorter than a step, so postponing never returns to the step before.
_FAILING = 0.01  # A release waits if this share of attempts fails, over and above the usual failures.
_RETRYING = 0.1  # The storm is back if there are this many retries per call, over and above the usual ones.
_FEWEST_RETRIES = 3


def released(switch: Switch, now: float, load_over: LoadOver) -> Switch:
    """The switch as it is once an operator has asked to release it."""
    waiting = why_wait(switch, load_over(_HEALTH_SECONDS))
    ramp_at = min(now + (_POSTPONE_BY if waiting else 0), switch.expires_at)
    return replace(switch, state=SwitchState.RELEASING, ramp_at=ramp_at, note=waiting)


def advanced(switch: Switch, now: float, load_over: LoadOver) -> Switch:
    """The switch as it should be now: ended, expiring, on again, postponed or unchanged."""
    if switch.share_of_calls < 1 and now >= switch.expires_at:
        return replace(switch, state=SwitchState.ENDED, ended_at=switch.expires_at, note="")
    if now >= switch.ramp_at + _STEP_STARTS[-1]:
        return replace(switch, state=SwitchState.ENDED, ended_at=switch.ramp_at + _STEP_STARTS[-1], note="")
    if now >= switch.ramp_at >= switch.expires_at:
        return replace(switch, state=SwitchState.EXPIRING, note="")
    if switch.state is not SwitchState.RELEASING:
        return switch
    if switch.ramp_at <= now < switch.expires_at and (relapse := _relapse(switch, load_over(_RELAPSE_SECONDS))):
        return replace(switch, state=SwitchState.ON, ramp_at=switch.expires_at, note=relapse)
    next_step = next(switch.ramp_at + start for start in _STEP_STARTS if switch.ramp_at + start > now)
    if next_step - now > _DECIDE_AHEAD:
        return switch
    waiting = why_wait(switch, load_over(_HEALTH_SECONDS))
    return replace(
        switch, ramp_at=min(switch.ramp_at + (_POSTPONE_BY if waiting else 0), switch.expires_at), note=waiting
    )


def why_wait(switch: Switch, load: ScopeLoad) -> str:
    """Why the next step of a release should wait, or "" if it need not."""
    failures = load.failures - load.passed_on
    if failures <= most_by_chance(switch.usual.failure_share * load.attempts) + _FAILING * load.attempts:
        return ""
    return f"The release is waiting: {percent(min(failures / max(load.attempts, 1), 1))} of attempts still fail."


def _relapse(switch: Switch, load: ScopeLoad) -> str:
    """A note that the storm has returned, or "" if it has not."""
    usual_retries = max(switch.usual.amplification - 1, 0) * load.calls
    if (load.retries or 0) - load.passed_on <= max(
        most_by_chance(usual_retries) + _RETRYING * load.calls, _FEWEST_RETRIES
    ):
        return ""
    return f"The storm returned during the release ({times(load.amplification)} load), so the switch is on again."
