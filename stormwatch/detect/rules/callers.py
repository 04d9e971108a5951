"""Estimates how many of a client's repeats after a failure are true retries, and how many are coincidence.

A poller, or a crowd of users behind one address, repeats a request whether or not the last one failed. So the successes
serve as a control group. If 30% of successes are repeated, then about 30% of failures would have been repeated anyway,
and only the repeats beyond those are retries.

With few successes, that share is uncertain. The estimate then uses the highest share that is still plausible, so that
doubt never causes a page. In an outage there are no successes at all, so it also uses what the client did before.
"""

from collections.abc import Mapping, Sequence
from math import log, sqrt
from operator import mul
from typing import NamedTuple

from stormwatch.core import sums
from stormwatch.core.semantics.calm import CALM_SHARE
from stormwatch.detect.traffic.series import TimeSeries

COLUMNS = (
    sums.INBOUND,
    sums.CLIENT_FAILURES,
    sums.CLIENT_RETRIES,
    sums.INFERRED_CLIENT_RETRIES,
    sums.CLIENT_REPEATS,
    sums.CLIENT_LOG_PAUSE_AFTER_FAILURE,
    sums.CLIENT_LOG_PAUSE_AFTER_SUCCESS,
)
_CHUNK_SECONDS = 10
_DEVIATIONS = 4  # A difference of this many standard deviations is not put down to luck.
_MIN_SAMPLE = 20
_MUCH_SOONER = log(3)  # Pauses are averaged as logarithms, so this difference means three times as soon.
_SURGE = 2  # Traffic has surged when it is this many times the usual.
_LEARN_EVERY = 15
_BASELINE_SECONDS = 300


class _RepeatBaseline(NamedTuple):
    """A client's requests, repeats and requests a second, from the last time that few of its requests failed."""

    requests: float
    repeats: float
    rate: float


class ClientTraffic:
    """The recent requests of one kind of client on one route, and how often it usually repeats them."""

    __slots__ = ("_baseline", "_first_heard_at", "_learnt_at", "counts")

    def __init__(self, second: int) -> None:
        self.counts: TimeSeries[str] = TimeSeries()
        self._baseline: _RepeatBaseline | None = None
        self._first_heard_at = self._learnt_at = second

    def add(self, second: int, counted: Mapping[str, float], spread: Sequence[int]) -> None:
        if second - self._learnt_at >= _LEARN_EVERY:
            self._learn(second)
        for name in COLUMNS:
            if amount := counted.get(name):
                self.counts.add(name, second, amount, spread)

    @property
    def usual_rate(self) -> float:
        return self._baseline.rate if self._baseline else 0

    def true_retry_shares(self, window: range) -> tuple[float, float]:
        """Return the share of the inferred retries that are certainly retries, and the share that possibly are."""
        total, baseline = self.counts.total, self._baseline
        inferred, failures = total(sums.INFERRED_CLIENT_RETRIES, window), total(sums.CLIENT_FAILURES, window)
        if not inferred or not failures:
            return 0, 0
        counted, rate = self._while_failing(window)
        growth = max(rate / baseline.rate, 1) if baseline else None
        may_have_surged = growth is None or growth >= _SURGE
        if may_have_surged and _comes_back_sooner_after_failure(counted):
            return 1, 1

        # The successes show how likely any request is to be repeated by coincidence.
        successes = max(counted[sums.INBOUND] - counted[sums.CLIENT_FAILURES], 0)
        repeats = min(counted[sums.CLIENT_REPEATS], successes)
        share_repeated = repeats / max(successes, 1)
        coincidence, most_retries = _highest_likely_share(repeats, successes), inferred

        if baseline and growth:
            # The baseline gives another limit. With `growth` times as many users behind one address, a request has
            # that many times as many chances to be followed by another user's.
            in_a_surge = 1 - (1 - _highest_likely_share(baseline.repeats, baseline.requests)) ** growth
            coincidence = min(coincidence, max(in_a_surge, share_repeated))
            # If only the polled URLs fail, the usual polls are counted as retries. Only repeats beyond them are new.
            usual_repeats = baseline.repeats / baseline.requests * total(sums.INBOUND, window)
            most_retries = min(most_retries, inferred + total(sums.CLIENT_REPEATS, window) - usual_repeats)

        certain = max(min(inferred - coincidence * failures, most_retries), 0) / inferred
        too_few_to_tell = may_have_surged and successes < _MIN_SAMPLE
        return certain, max(certain, 1 - share_repeated) if too_few_to_tell else certain

    def _learn(self, second: int) -> None:
        self._learnt_at = second
        span = range(max(second - _BASELINE_SECONDS, self._first_heard_at), second)
        requests = self.counts.total(sums.INBOUND, span)
        if requests >= _MIN_SAMPLE and all(self._was_calm(part) for part in (span, span[-_LEARN_EVERY:])):
            repeats = self.counts.total(sums.CLIENT_REPEATS, span) + self.counts.total(sums.CLIENT_RETRIES, span)
            self._baseline = _RepeatBaseline(requests, min(repeats, requests), requests / len(span))

    def _was_calm(self, span: range) -> bool:
        return self.counts.total(sums.CLIENT_FAILURES, span) <= CALM_SHARE * self.counts.total(sums.INBOUND, span)

    def _while_failing(self, window: range) -> tuple[dict[str, float], float]:
        """Return the window's sums and its requests a second, with each part weighted by how much of it failed.

        The weights are needed because successes from a quiet minute say nothing about the surge that follows it.
        """
        parts = [window[max(stop - _CHUNK_SECONDS, 0) : stop] for stop in range(len(window), 0, -_CHUNK_SECONDS)]
        chunks = {name: [self.counts.total(name, part) for part in parts] for name in COLUMNS}
        failures, requests = chunks[sums.CLIENT_FAILURES], chunks[sums.INBOUND]
        shares = [failed / max(received, failed, 1) for failed, received in zip(failures, requests, strict=True)]
        rates = [received / len(part) for received, part in zip(requests, parts, strict=True)]
        weighted = {name: _weighted_sum(shares, amounts) / max(shares) for name, amounts in chunks.items()}
        return weighted, _weighted_sum(failures, rates) / sum(failures)


def _weighted_sum(weights: Sequence[float], amounts: Sequence[float]) -> float:
    return float(sum(map(mul, weights, amounts)))


def _comes_back_sooner_after_failure(counted: Mapping[str, float]) -> bool:
    """Whether repeats follow failures much sooner than they follow successes, as from a poller that also retries."""
    retries, repeats = counted[sums.INFERRED_CLIENT_RETRIES], counted[sums.CLIENT_REPEATS]
    if min(retries, repeats) < _MIN_SAMPLE:
        return False
    after_success = counted[sums.CLIENT_LOG_PAUSE_AFTER_SUCCESS] / repeats
    # Where times are logged in whole seconds, the logarithm of one pause has a standard deviation of about 2.3.
    # That of an average shrinks with the square root of the number of pauses in it.
    luck = _DEVIATIONS * 2.3 * sqrt(1 / retries + 1 / repeats)
    return after_success - counted[sums.CLIENT_LOG_PAUSE_AFTER_FAILURE] / retries > max(_MUCH_SOONER, luck)


def _highest_likely_share(hits: float, trials: float) -> float:
    """Return the highest true share that could plausibly give so few hits: the top of the Wilson score interval.

    With no hits, it is 1 for no trials, 0.14 for 100 trials, and 0.016 for 1,000.
    """
    square = _DEVIATIONS**2
    spread = _DEVIATIONS * sqrt(max(hits * (trials - hits), 0) / max(trials, 1) + square / 4)
    return min((hits + square / 2 + spread) / (trials + square), 1)
