"""Tells from a scope's traffic whether it has collapsed, and what a trial of a cut has shown.

The whole scope is compared, before and after. Comparing the calls that were cut with the others would mislead, since
the others get the benefit and the cut ones pay.
"""

from collections.abc import Callable
from enum import StrEnum

from stormwatch.core.phrases import percent, times
from stormwatch.hub.switches.load import ScopeLoad
from stormwatch.hub.switches.verdicts import first_attempts_fail_less, gap_by_chance

TRIAL_SHARE = 0.25
FEWEST_CALLS = 10

_WINDOWS = (5, 10, 20, 30)
_ENOUGH_CALLS = 30
_COLLAPSED = 0.5  # An edge has collapsed if this share of its calls get no answer, and retries rescue few.
_FEW_RESCUED = 0.15
_MOSTLY_RESCUED = 0.5
_RETRYING = 1.1
_NOTICEABLE = 0.02
_BEARABLE = 0.05  # A full cut that eases the target may leave this many more of the calls with no answer.
_AS_MANY = 0.75  # A rate that is at least this share of another is about the same.
_MOST_OF = 0.75  # The load has fallen if this much of the retries that were to be cut are gone.
_EARLY = 1.3  # A trial is looked at every second, so evidence that ends it early must be this much stronger.


class TrialOutcome(StrEnum):
    """What a trial has shown."""

    HELPS = "helps"  # The target fails less, or more calls get an answer.
    RELIEVES = "relieves"  # Attempts fail less often, and no more calls are lost.
    COSTS_NOTHING = "costs_nothing"  # The retries that it refuses would have rescued nobody.
    KEEPS_ANSWERS = "keeps_answers"  # In a chain, it takes load off and the target gives about as many answers.
    HURTS = "hurts"
    UNCLEAR = "unclear"


def steady_load(load_over: Callable[[int], ScopeLoad]) -> ScopeLoad:
    """The traffic in the longest window that agrees with the latest seconds. A growing storm would else seem mild."""
    chosen = latest = load_over(_WINDOWS[0])
    for seconds in _WINDOWS[1:]:
        longer = load_over(seconds)
        if latest.calls < _ENOUGH_CALLS:
            latest = longer
        elif _lost_differs(latest, longer) or _first_failures_differ(latest, longer) or _is_quieter(longer, latest):
            break
        chosen = longer
    return chosen


def can_be_judged(load: ScopeLoad) -> bool:
    return load.calls >= FEWEST_CALLS and load.retries is not None and load.shows_answers


def is_retrying(load: ScopeLoad) -> bool:
    return load.amplification > _RETRYING


def has_collapsed(load: ScopeLoad) -> bool:
    """Whether most calls are lost in spite of their retries, so that a cut has little to spoil."""
    retries_answered = rescued_share(load) / max(load.amplification - 1, _NOTICEABLE)
    failures_rescued = rescued_share(load) / max(load.first_failure_share, _NOTICEABLE)
    return load.lost_share >= _COLLAPSED and max(failures_rescued, retries_answered) <= _FEW_RESCUED


def has_worsened(before: ScopeLoad, after: ScopeLoad) -> bool:
    """Whether first attempts fail more often than they did."""
    return after.first_failure_share > before.first_failure_share and _first_failures_differ(before, after)


def rescued_share(load: ScopeLoad) -> float:
    """The share of calls that get an answer only because they are retried."""
    return max(load.first_failure_share - load.lost_share, 0)


def outcome(before: ScopeLoad, after: ScopeLoad, share: float, *, is_final: bool, in_chain: bool) -> TrialOutcome:
    """Judge a cut of the retries of this share of the calls. `in_chain` says that other layers retry too."""
    if after.calls < (FEWEST_CALLS if is_final else _ENOUGH_CALLS) or not after.shows_answers:
        return TrialOutcome.UNCLEAR
    strictness = 1 if is_final else _EARLY
    extra_lost = after.lost_share - before.lost_share
    chance = strictness * gap_by_chance(before.lost_share, before.calls, after.lost_share, after.calls)
    eased = first_attempts_fail_less(before, after)
    # The retries of a layer above arrive here as new calls, so in a chain the share that is lost can mislead.
    holds_up = in_chain and has_collapsed(before) and _answers_a_second(after) >= _AS_MANY * _answers_a_second(before)
    can_hurt = _retries_matter(before, after) and not holds_up
    if can_hurt and extra_lost > max(chance, _NOTICEABLE, _BEARABLE * share if eased else 0):
        # A cut cannot make first attempts fail more, and a burst of calls loses a larger share with no fewer answers.
        may_be_a_burst = not is_final and _answers_a_second(after) >= _answers_a_second(before)
        return TrialOutcome.UNCLEAR if has_worsened(before, after) or may_be_a_burst else TrialOutcome.HURTS
    has_less_load = after.amplification - 1 < (1 - _MOST_OF * share) * (before.amplification - 1)
    if not (after.refused_retries or has_less_load):
        return TrialOutcome.UNCLEAR  # Nothing has applied the switch, so it explains no change.
    if (eased and (is_final or extra_lost <= _NOTICEABLE)) or -extra_lost > max(_EARLY * chance, _NOTICEABLE):
        return TrialOutcome.HELPS
    # If load were not the cause, attempts would fail as often as before, and each cut call would lose its rescue.
    attempts_chance = gap_by_chance(before.failure_share, before.attempts, after.failure_share, after.attempts)
    # A target that is at its limit also shows itself by giving as many answers from fewer attempts.
    is_at_its_limit = has_less_load and _answers_a_second(after) >= _answers_a_second(before)
    is_relieved = before.failure_share - after.failure_share > (0 if is_at_its_limit else attempts_chance)
    if not can_hurt:
        return TrialOutcome.KEEPS_ANSWERS if _retries_matter(before, after) else TrialOutcome.COSTS_NOTHING
    # Where most calls owe their answer to a retry, a wrong guess costs too much, so only plain help will do.
    is_relieved &= rescued_share(before) < _MOSTLY_RESCUED
    if is_final and is_relieved and extra_lost < max(share * rescued_share(before) / 2, chance / 2):
        return TrialOutcome.RELIEVES
    return TrialOutcome.UNCLEAR


def _retries_matter(before: ScopeLoad, after: ScopeLoad) -> bool:
    """Whether the retries that are refused might have been answered. If not, the cut is not what loses calls."""
    if (1 - after.failure_share) * (before.amplification - 1) <= _NOTICEABLE:
        return False
    # If most calls are answered at once and no retry is, then the same few calls fail every time.
    return max(rescued_share(before), rescued_share(after)) > _NOTICEABLE or after.first_failure_share > _COLLAPSED


def _answers_a_second(load: ScopeLoad) -> float:
    return (1 - load.lost_share) * load.calls / load.seconds


def figures(load: ScopeLoad) -> str:
    """A sentence with the figures that a decision rests on."""
    return (
        f"In the last {load.seconds} s there were {load.calls:,.0f} calls at {times(load.amplification)} load: "
        f"{percent(load.first_failure_share)} of first attempts failed, and {percent(load.lost_share)} of calls got "
        "no answer."
    )


def compared(before: ScopeLoad, after: ScopeLoad) -> str:
    """A sentence with the figures under a switch, and those from before it."""
    if after.calls < 1:
        return "No calls were seen under it."
    return (
        f"Over {after.calls:,.0f} calls in {after.seconds} s, {percent(after.first_failure_share)} of first attempts "
        f"failed ({percent(before.first_failure_share)} before), {percent(after.lost_share)} of calls got no answer "
        f"({percent(before.lost_share)} before), and the load was {times(after.amplification)} "
        f"({times(before.amplification)} before). There were {_answers_a_second(after):,.1f} answers a second "
        f"({_answers_a_second(before):,.1f} before)."
    )


def _is_quieter(longer: ScopeLoad, latest: ScopeLoad) -> bool:
    """Whether a window reaches back to before the traffic began, as when a batch starts."""
    return longer.calls / longer.seconds < _AS_MANY * latest.calls / latest.seconds


def _lost_differs(one: ScopeLoad, other: ScopeLoad) -> bool:
    return abs(one.lost_share - other.lost_share) > gap_by_chance(
        one.lost_share, one.calls, other.lost_share, other.calls
    )


def _first_failures_differ(one: ScopeLoad, other: ScopeLoad) -> bool:
    first, second = one.first_failure_share, other.first_failure_share
    return abs(first - second) > gap_by_chance(first, one.calls, second, other.calls)
