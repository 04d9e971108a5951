"""Judges whether a switch helped, by comparing the traffic in its scope with the traffic just before it was set.

Every test here is harder to pass than to keep passing, so that figures near a limit do not flip the verdict.
"""

import math
from dataclasses import asdict, dataclass

from stormwatch.core.phrases import percent, times
from stormwatch.core.policy import Level
from stormwatch.core.storms import ProposedSwitch
from stormwatch.core.switch_phrases import scope_name
from stormwatch.hub.switches.load import ScopeLoad, most_by_chance
from stormwatch.hub.switches.switch import Switch, SwitchVerdict

DRAIN_SECONDS = 9  # A verdict leaves out this time after a flip, when attempts queued before it are still ending.
FEWEST_SECONDS = 8
MOST_SECONDS = 20

_FEWEST_ATTEMPTS = 5
_HELPED_BELOW = 0.7  # A figure has improved if it falls below this fraction of what it was before the switch.
_LARGE_CHANGE = 0.15  # So has a share that falls by this much.
_TOO_COSTLY = 0.1  # A switch that eases the target still hurts if this many more of the calls get no answer.
_NOTICEABLE = 0.02  # A smaller change in a share is treated as noise.
_STILL_STORMING = 1.2  # A load above this many attempts per call means that retries are still going out.
_TIMING_OUT = 0.5
_SLACK = 0.25  # A verdict stands until its figure has gone back past the limit by this fraction.


@dataclass(frozen=True, slots=True)
class _Comparison:
    """The traffic before a switch and now. `standing` is the code of the verdict so far."""

    before: ScopeLoad
    after: ScopeLoad
    standing: str | None
    next_step: ProposedSwitch | None  # The switch for another layer of the incident, which still retries.

    def limit(self, code: str, usual: float) -> float:
        """The figure that must be exceeded for this verdict, which is lower if the verdict already stands."""
        return usual * (1 - _SLACK) if self.standing == code else usual

    @property
    def fails_less(self) -> bool:
        """Whether first attempts fail less often."""
        return first_attempts_fail_less(self.before, self.after, said_already=self.standing == "helped")

    @property
    def extra_lost(self) -> float:
        """How far the share of calls with no answer has risen, or 0 if chance explains the rise."""
        was, now = self.before.lost_share, self.after.lost_share
        chance = gap_by_chance(was, self.before.wanted_calls, now, self.after.wanted_calls)
        needed = _NOTICEABLE / 2 if self.standing == "hurting" else max(_NOTICEABLE, chance)
        return now - was if now - was > needed else 0


def first_attempts_fail_less(before: ScopeLoad, after: ScopeLoad, *, said_already: bool = False) -> bool:
    """Whether a switch eased its target. Retries are left out, since a switch changes how many there are."""
    was, now = before.first_failure_share, after.first_failure_share
    if after.calls < _FEWEST_ATTEMPTS:
        return False
    needed = min((1 - _HELPED_BELOW) * was, _LARGE_CHANGE)
    if said_already:
        return was - now > needed / 2
    return was - now > max(needed, gap_by_chance(was, before.calls, now, after.calls))


def lost_calls(before: ScopeLoad, after: ScopeLoad) -> str:
    """A sentence that gives the share of calls with no answer, now and before."""
    now, was = (percent(load.lost_share if load.shows_answers else None) for load in (after, before))
    if not after.shows_answers:
        return f"The share of calls that get no answer is unknown ({was} before)."
    return f"{now} of calls get no answer ({was} before)."


def verdict(
    switch: Switch, after: ScopeLoad, *, reaches: bool, next_step: ProposedSwitch | None = None
) -> SwitchVerdict:
    """Judge a switch. `reaches` says whether any enforcer can apply it to the traffic in `after`."""
    compared = _Comparison(switch.before, after, switch.verdict.code if switch.verdict else None, next_step)
    judge = _judge_requests if switch.scope.gateway_only else _judge_calls
    code, opening, *rest = judge(switch, compared, reaches)
    return SwitchVerdict(code, " ".join(filter(None, (opening, lost_calls(switch.before, after), *rest))))


def _judge_calls(switch: Switch, compared: _Comparison, reaches: bool) -> tuple[str, ...]:
    """Return the verdict's code, and then its sentences."""
    before, after = compared.before, compared.after
    if after.attempts + after.refused_calls < _FEWEST_ATTEMPTS:
        return "unknown", "Too few calls were seen in this scope to judge it."
    storming = max(_STILL_STORMING, (1 + before.amplification) / 2)
    if after.amplification - 1 > compared.limit("no_effect", storming - 1):
        return (
            "no_effect",
            f"Retries are still going out: {times(after.amplification)} load.",
            "If every process enforces the switch, then it cannot recognise these retries, as when a hand-written loop "
            "changes each request."
            if reaches
            else "The switch cannot reach them.",
        )
    if not reaches:
        return "no_effect", "Nothing applies this switch to the calls in its scope, so it has changed nothing."
    if after.outcomes_unknown:
        return "unknown", "The spans in this scope do not say which attempts fail, so it cannot be judged."
    fails_less, timing_out = compared.fails_less, after.timeouts / max(after.attempts, 1)
    if switch.level is not Level.SHED and timing_out >= compared.limit("try_shed", _TIMING_OUT) and not fails_less:
        if compared.next_step:
            opening = f"It is not enough by itself: {percent(timing_out)} of attempts still time out."
            return "try_next", opening, _what_remains(switch, compared)
        return (
            "try_shed",
            f"Try shed: {percent(timing_out)} of attempts still time out, so first attempts alone may be too much.",
            "Purge any backlog too. If the target is hung, shedding will not help.",
        )
    if before.attempts < _FEWEST_ATTEMPTS:
        return "unknown", "There were too few calls before it to compare.", _what_remains(switch, compared)
    first = "no first attempts go out"
    if after.calls >= 1:
        first = f"{percent(after.first_failure_share)} of first attempts fail"
    first += f" ({percent(before.first_failure_share)} failed before)."
    # Shedding always eases the target, so it counts as help only if no more calls go unanswered.
    bearable = compared.limit("hurting", _TOO_COSTLY) if fails_less and switch.level is not Level.SHED else 0
    if compared.extra_lost > bearable:
        return "hurting", f"It is hurting, so consider undoing it: {first}", _what_remains(switch, compared)
    if fails_less:
        return "helped", f"It helped: {first}", _what_remains(switch, compared)
    load = f"The target gets {after.rate:,.1f} attempts a second ({before.rate:,.1f} before)."
    return "unchanged", f"It has made no clear difference: {first}", load, _what_remains(switch, compared)


def _what_remains(switch: Switch, compared: _Comparison) -> str:
    """A sentence on the trouble that the switch has not removed, or "" if there is none."""
    after = compared.after
    if compared.next_step:
        return f"Another layer still retries, so stop its retries next: {scope_name(asdict(compared.next_step.scope))}."
    if after.amplification > _STILL_STORMING:
        return f"Some retries are still going out: {times(after.amplification)} load."
    failing = after.first_failure_share * after.calls - after.passed_on
    if failing <= most_by_chance(switch.usual.failure_share * after.calls) + _NOTICEABLE * after.calls:
        return ""
    return "A real fault remains: the target fails even without the retries, so it needs a fix or more capacity."


def _judge_requests(switch: Switch, compared: _Comparison, reaches: bool) -> tuple[str, ...]:
    """Judge a switch on a route or a client.

    Such a switch refuses looping callers on purpose, so it has helped if the service gets fewer of their requests.
    """
    before, after = compared.before, compared.after
    if not after.inbound or after.attempts + after.refused < _FEWEST_ATTEMPTS:
        return "unknown", "Too few requests were seen in this scope to judge it."
    looping = after.amplification - 1 > compared.limit("try_shed", _STILL_STORMING - 1)
    if looping and switch.level is not Level.SHED and after.unmarked_retries * 2 > (after.retries or 0):
        repeating = f"callers still send {times(after.amplification)} load"
        return "try_shed", f"Try shed: {repeating}, and their repeats carry no retry header."
    if not after.refused and (looping or switch.level is Level.SHED or not reaches):
        return "no_effect", "It has stopped no request in this scope. Check that a gateway enforces it."
    if not before.inbound or before.attempts < _FEWEST_ATTEMPTS:
        return "unknown", "There were too few requests before it to compare."
    arriving = (after.attempts + after.refused) / after.seconds
    load = f"{arriving:,.1f} requests a second arrive and {after.rate:,.1f} go through ({before.rate:,.1f} before)."
    remains = _what_remains(switch, compared)
    fallen = 1 - after.rate / before.rate > compared.limit("helped", 1 - _HELPED_BELOW)
    if (before.amplification > _STILL_STORMING and fallen) or (compared.fails_less and not compared.extra_lost):
        return "helped", f"It helped to take load off: {load}", remains
    if compared.extra_lost:
        return "hurting", f"It is hurting, so consider undoing it: {load}", remains
    return "unchanged", f"It has made no clear difference: {load}", remains


def gap_by_chance(one: float, of_one: float, other: float, of_other: float) -> float:
    """The largest gap between two shares that chance alone explains, given how many each is a share of."""
    of_one, of_other = max(of_one, 1), max(of_other, 1)
    pooled = (one * of_one + other * of_other) / (of_one + of_other)
    return 2 * math.sqrt(max(pooled * (1 - pooled), 0) * (1 / of_one + 1 / of_other))
