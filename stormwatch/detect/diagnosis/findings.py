"""Works out a storm's *findings*. Each one names a cause, gives the figures that show it, and says how to fix it."""

from collections.abc import Iterator
from math import exp

from stormwatch.core import sums
from stormwatch.core.keys import Edge, describe
from stormwatch.core.notes import NoteCode
from stormwatch.core.phrases import billing_sentence, number, percent, times
from stormwatch.core.storms import Evidence, Finding, Storm
from stormwatch.detect.diagnosis import chains
from stormwatch.detect.diagnosis.dependencies import DependencyGraph
from stormwatch.detect.quotas.tracker import billing_code
from stormwatch.detect.traffic.details import DetailSample
from stormwatch.detect.tuning import Tuning

CODES = (
    "billing",
    "stacked_layers",
    "retrying_the_unretryable",
    "timeout_too_short",
    "ignores_retry_after",
    "no_backoff",
    "synchronized_waves",
    "abandoned_work",
    "failover_flood",
    "self_sustaining",
)
"""Findings are shown in this order, which puts causes before their effects."""

_MIN_SAMPLE = 10
_MANY_SHARE = 0.2
_MOST_SHARE = 0.6
_INSTANT = sums.RETRY_GAP.names[:2]  # These buckets hold the waits of up to 10 ms.
_NEAR_TIMEOUT = 0.4  # If answers take less than this share of the timeout, the target hangs and is not just slow.
_STUCK_RETRIES = 8
_FLOOD = 2
_HIGH_LOAD = 1.8
_HARDLY_ANY = 0.1
_BEFORE_SECONDS = 60
_DOUBTS = (
    NoteCode.MAY_BE_A_LOOP,
    NoteCode.MAY_BE_A_CROWD,
    NoteCode.RETRIES_WITHOUT_FAILURES,
    NoteCode.RISE_WITHOUT_FAILURES,
)
_BACK_OFF = "Back off exponentially, with full jitter (a random wait between zero and the backoff)."


def updated_findings(storm: Storm, graph: DependencyGraph, tuning: Tuning) -> tuple[Finding, ...]:
    """Return the storm's findings. One that was shown stays, since a switch removes the evidence but not the fault."""
    if not storm.paged_at and _may_not_be_retries(storm.latest):
        return storm.findings
    found = _edge_findings(storm, graph, tuning) if storm.route is None else _client_loop_findings(storm, graph)
    latest = {each.code: each for each in (*storm.findings, _stacked_layers(storm), *found) if each}
    return tuple(latest[code] for code in CODES if code in latest)


def _may_not_be_retries(evidence: Evidence) -> bool:
    """Whether the storm's note doubts that the extra attempts are retries. A stored note with no code might."""
    return evidence.note_code in _DOUBTS if evidence.note_code else bool(evidence.note)


def _edge_findings(storm: Storm, graph: DependencyGraph, tuning: Tuning) -> Iterator[Finding | None]:
    edge, sample = storm.edge, graph.sample(storm.edge)
    if code := billing_code(sample):
        yield _finding("billing", billing_sentence(code), replies=sample[sums.BILLING_ERRORS])
    yield _failover_flood(edge, graph, tuning)
    if sample[sums.RETRIES] >= _MIN_SAMPLE:
        yield from (
            find(sample) for find in (_unretryable, _short_timeout, _ignored_retry_after, _instant, _synchronized_waves)
        )
        yield _abandoned_work(edge, sample, graph)
        yield _self_sustaining(storm, sample, graph)


def _stacked_layers(storm: Storm) -> Finding | None:
    """Find a chain in which more than one layer retries."""
    if not (layer := chains.layer_to_keep(storm.chain)):
        return None
    return Finding(
        "stacked_layers",
        f"Retries multiply across layers. {chains.in_words(storm.chain)} "
        f"Keep the retries of {chains.name(layer)}, nearest the target, and make the others try once.",
        {"worst_case": chains.worst_case(storm.chain)},
    )


def _unretryable(sample: DetailSample) -> Finding | None:
    """Find retries that cannot succeed: those of a rejected request, or those of a few calls that never give up."""
    retries, rejected, retried = sample[sums.RETRIES], sample[sums.UNRETRYABLE], sample[sums.RETRIED_CALLS]
    if rejected >= max(_MIN_SAMPLE, _MANY_SHARE * retries):
        share = min(rejected / retries, 1)
        return _finding(
            "retrying_the_unretryable",
            f"{percent(share)} of retries repeat a request that got an answer such as 400, which will not change. "
            "Retry only timeouts, lost connections, 408, 409, 429 and 5xx.",
            share=share,
        )
    few = sample.calls >= 2 * _MIN_SAMPLE and 0 < retried <= _MANY_SHARE * sample.calls
    if few and retries >= max(sample.calls, _STUCK_RETRIES * retried):
        stuck, taken = retried / sample.calls, (retries + retried) / sample[sums.ATTEMPTS]
        return _finding(
            "retrying_the_unretryable",
            f"A few stuck calls, {percent(stuck)} of all, take {percent(taken)} of attempts. "
            "Give up after three attempts, and move such work to a dead-letter queue.",
            stuck_share=stuck,
            share=taken,
        )
    return None


def _short_timeout(sample: DetailSample) -> Finding | None:
    """Find a timeout that is so close to the usual latency that it cuts off ordinary replies."""
    timeout, timeouts = sample.timeout, sample[sums.TIMEOUTS]
    answers = sum(sample[name] for name in sums.LATENCY.names) - timeouts
    errors = sample[sums.FAILURES] - timeouts  # Waiting longer for one of these would gain nothing.
    if timeout is None or min(timeouts, answers) < _MIN_SAMPLE or errors > _MANY_SHARE * answers:
        return None
    usual = (sample[sums.LATENCY_SECONDS] - sample[sums.TIMEOUT_SECONDS]) / answers
    share = timeouts / (answers + timeouts)
    if not _NEAR_TIMEOUT * timeout <= usual <= timeout:
        return None
    return _finding(
        "timeout_too_short",
        f"{percent(share)} of attempts time out at {_time(timeout)}, while answers take {_time(usual)} on average: "
        "the timeout turns slow replies into failures. Raise it above the target's 99th percentile.",
        share=share,
        timeout_seconds=timeout,
        answer_seconds=usual,
    )


def _ignored_retry_after(sample: DetailSample) -> Finding | None:
    early = sample[sums.EARLY_RETRIES]
    if early < max(_MIN_SAMPLE, _MANY_SHARE * sample[sums.RETRIES]) or not sample[sums.ASKED_SECONDS]:
        return None
    share, asked = early / sample[sums.RETRIES], sample[sums.ASKED_SECONDS] / early
    text = f"{percent(share)} of retries come sooner than the {_time(asked)} that Retry-After asked. Wait that long."
    return _finding("ignores_retry_after", text, share=share, asked_seconds=asked)


def _instant(sample: DetailSample) -> Finding | None:
    """Find retries that do not wait at all."""
    instant, gaps = (sum(sample[name] for name in names) for names in (_INSTANT, sums.RETRY_GAP.names))
    if instant < max(_MIN_SAMPLE, _MANY_SHARE * gaps):
        return None
    text = f"{percent(instant / gaps)} of retries follow their failure within 10 ms. {_BACK_OFF}"
    return _finding("no_backoff", text, share=instant / gaps)


def _synchronized_waves(sample: DetailSample) -> Finding | None:
    """Find retries that all wait for the same time."""
    steady, compared = sample[sums.STEADY_GAPS], sample[sums.FIRST_GAPS]
    if not max(_MIN_SAMPLE, _MOST_SHARE * compared) <= steady <= compared:
        return None
    wait, period = sample[sums.STEADY_GAP_SECONDS] / steady, sample[sums.STEADY_PERIOD_SECONDS] / steady
    return _finding(
        "synchronized_waves",
        f"{percent(steady / compared)} of first retries wait the same {_time(wait)}, so calls that fail together "
        f"come back together, with a period of {_time(period)}. Add full jitter, so that each wait is random.",
        share=steady / compared,
        wait_seconds=wait,
        period_seconds=period,
    )


def _abandoned_work(edge: Edge, sample: DetailSample, graph: DependencyGraph) -> Finding | None:
    """Find retries that are made after the caller has stopped waiting for the answer."""
    fix = "Pass the caller's deadline down, and stop retrying when it has passed."
    if sample[sums.ABANDONED] >= max(_MIN_SAMPLE, _MANY_SHARE * sample[sums.RETRIES]):
        share = sample[sums.ABANDONED] / sample[sums.RETRIES]
        text = f"{percent(share)} of retries begin after their request has ended. {fix}"
        return _finding("abandoned_work", text, share=share)
    # A service seldom notices that its caller has left, so only the two sides together show it.
    for caller in graph.callers(edge.owner):
        above = graph.sample(caller)
        if (timeout := above.timeout) and above[sums.TIMEOUTS] >= _MIN_SAMPLE:
            ages = zip((0, *sums.LAST_RETRY.bounds), sums.LAST_RETRY.names, strict=True)
            late = sum(sample[name] for least, name in ages if least >= timeout)
            # The slow requests may have come from another caller, with more patience.
            rate = min(late / sample.seconds, above[sums.TIMEOUTS] / above.seconds)
            if late >= max(_MIN_SAMPLE, _HARDLY_ANY * sample[sums.RETRIED_CALLS]):
                return _finding(
                    "abandoned_work",
                    f"{caller.service} gives up after {_time(timeout)}, but {edge.service} starts retries later than "
                    f"that for {_rate(rate)} requests a second. {fix}",
                    timeout_seconds=timeout,
                    requests_per_second=rate,
                )
    return None


def _failover_flood(edge: Edge, graph: DependencyGraph, tuning: Tuning) -> Finding | None:
    """Find a fallback whose load has at least doubled because calls fail over to it."""
    fallback = max((edge, *graph.fallbacks(edge)), key=lambda each: graph.sample(each)[sums.FAILOVERS])
    sample = graph.sample(fallback)
    taken = sample[sums.FAILOVERS]
    own, rate = sample.calls - taken, taken / sample.seconds
    if taken < max(_MIN_SAMPLE, (_FLOOD - 1) * own):
        return None
    figures = {"failovers_per_second": rate}
    text = f"The fallback {describe(fallback.target, None, fallback.model)} takes {rate:,.1f} more calls a second"
    if traffic := graph.traffic(fallback):
        # A failover is counted later than its call, so the fallback's own load is measured from before the failovers.
        usual = traffic.calls_before_failovers() or (own / sample.seconds if own >= _MIN_SAMPLE else 0)
        if usual and rate < (_FLOOD - 1) * usual:
            return None
        figures |= {"multiple": 1 + rate / usual} if usual else {}
        text += f", {times(1 + rate / usual)} its usual load" if usual else ", and has little load of its own"
    if (price := tuning.price(fallback)) is not None:
        figures["cost_per_hour"] = cost = 3600 * rate * price
        text += f", at a cost of {cost:,.2f} an hour"
    return _finding("failover_flood", f"{text}. Give the fallback a budget of its own.", **figures)


def _self_sustaining(storm: Storm, sample: DetailSample, graph: DependencyGraph) -> Finding | None:
    """Find an edge whose load is high, although its retries almost never succeed."""
    attempts, retried, traffic = sample[sums.ATTEMPTS], sample[sums.RETRIED_CALLS], graph.traffic(storm.edge)
    successes = attempts - sample[sums.FAILURES] - sample[sums.UNRETRYABLE]
    futile = (
        retried >= 2 * _MIN_SAMPLE and sample[sums.RESCUED] < _HARDLY_ANY * retried and 2 * successes < sample.calls
    )
    if not futile or attempts < _HIGH_LOAD * sample.calls or traffic is None:
        return None
    span = range(max(storm.started_at - _BEFORE_SECONDS, traffic.first_heard_at), storm.started_at)
    before = (traffic.counts.total(sums.ATTEMPTS, span) - traffic.counts.total(sums.FAILURES, span)) / max(len(span), 1)
    return _collapse(attempts / max(sample.calls, 1), max(successes, 0) / sample.seconds, before)


def _client_loop_findings(storm: Storm, graph: DependencyGraph) -> Iterator[Finding | None]:
    sample, earlier = graph.requests(storm), graph.requests(storm, before=True)
    requests, inferred = sample[sums.INBOUND], sample[sums.INFERRED_CLIENT_RETRIES]
    pause = sums.MIN_PAUSE * exp(min(sample[sums.CLIENT_LOG_PAUSE_AFTER_FAILURE] / max(inferred, 1), _MIN_SAMPLE))
    # Behind one address, or with times in whole seconds, any request seems to follow another at once.
    if (
        inferred >= 2 * _MIN_SAMPLE
        and pause < 1.1 * sums.MIN_PAUSE
        and not earlier[sums.CLIENT_REPEATS]
        and storm.client
    ):
        text = f"{storm.client} repeats a failed request within about 10 ms. {_BACK_OFF}"
        yield _finding("no_backoff", text, wait_seconds=pause)
    load, successes = storm.latest.amplification or 1, requests - sample[sums.CLIENT_FAILURES]
    before = (earlier[sums.INBOUND] - earlier[sums.CLIENT_FAILURES]) / earlier.seconds
    if load >= _HIGH_LOAD and successes < _HARDLY_ANY * requests:
        yield _collapse(load, successes / sample.seconds, before)


def _collapse(load: float, goodput: float, before: float) -> Finding | None:
    """Report a collapse if successes a second (`goodput`) have halved. `before` is zero if no calm time was seen."""
    if before and goodput > before / 2:
        return None
    fall = f", down from {_rate(before)}" if before else ""
    return _finding(
        "self_sustaining",
        f"Retries no longer rescue anything: at {times(load)} load, {_rate(goodput)} requests a second succeed{fall}. "
        "Stop retries now, and then hold them to a budget of 10% of successes.",
        amplification=load,
        goodput=goodput,
        **({"goodput_before": before} if before else {}),
    )


def _finding(code: str, text: str, **figures: float) -> Finding:
    return Finding(code, text, {name: round(value, 4) for name, value in figures.items()})


def _time(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _rate(rate: float) -> str:
    return f"{rate:.2g}" if rate < 10 else number(rate)
