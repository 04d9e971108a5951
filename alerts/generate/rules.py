"""The recording and alerting rules. Only the hub detects storms: these rules pass on what it decided."""

from typing import Any

from alerts.generate import wording
from alerts.generate.wording import EDGE, ERRORS, HOLD, joined, looked_up
from stormwatch.core.storms import StormKind
from stormwatch.hub.paging.labels import SCRAPER_LABELS
from stormwatch.hub.paging.page import STORM_ALERTS, SWITCH_EXPIRING

Rule = dict[str, Any]

RATE_WINDOW = "2m"
SWITCH_LEFT_ON_SECONDS = 4 * 3600
SOURCE_SILENT_SECONDS = 300
DETECTOR_STALLED_SECONDS = 30
UNPARSED_SHARE = 0.05


def groups() -> list[Rule]:
    return [
        {"name": "stormwatch-pages", "interval": "5s", "rules": _pages()},
        {"name": "stormwatch-warnings", "interval": "30s", "rules": [*_switch_warnings(), *_health_warnings()]},
        {"name": "stormwatch-quotas", "interval": "5s", "rules": _quota_warnings()},
        {"name": "stormwatch-recordings", "interval": "30s", "rules": _recordings()},
    ]


def _once(expression: str) -> str:
    """Wrap an expression so that it gives one series, however many hubs are scraped."""
    return f"max without ({', '.join(SCRAPER_LABELS)}) (\n  {expression}\n)"


def _pages() -> list[Rule]:
    time_left = looked_up(
        f"round(max(last_over_time(stormwatch_switch_expiry_timestamp_seconds{{switch_id=%q}}[{HOLD}])) - time()) > 0",
        ("switch_id",),
        "expires in {{ humanizeDuration .Value }}",
        "has expired",
    )
    return [
        _page(
            STORM_ALERTS[StormKind.AMPLIFICATION],
            f"{wording.TIMES} load from retries{ERRORS}",
            "Retries are multiplying the load on the target. Open the link to see the storm and its kill switch.",
        ),
        _page(
            STORM_ALERTS[StormKind.RATE_LIMIT],
            f"{wording.RATE_LIMITED} of attempts get 429{ERRORS}",
            "The target is rate limiting, and the calls are not failing over. Open the link to see the storm.",
        ),
        _page(
            STORM_ALERTS[StormKind.CLIENT_LOOP],
            f'{wording.TIMES} load from {{{{ or $labels.client "callers" }}}} repeating failed requests{ERRORS}',
            "Callers are repeating failed requests at this service. "
            "Open the link to see the storm and its kill switch.",
        ),
        _page(
            STORM_ALERTS[StormKind.BREAKER_FLAP],
            f"breaker reopened {wording.FLAPS} in 10 minutes{ERRORS}",
            "The target fails again each time its traffic comes back. Open the link to see the storm.",
        ),
        _page(
            STORM_ALERTS[StormKind.OUTAGE],
            f"{wording.REFUSED}{ERRORS}",
            "The caller's own protection holds back the load, but the calls that it refuses fail. Open the link.",
        ),
        _page(
            SWITCH_EXPIRING,
            f"the switch holding this storm {time_left}",
            "When it expires, retries return even if the target is failing. Extend or release {{ $labels.switch_id }}.",
        ),
    ]


def _page(name: str, signal: str, description: str) -> Rule:
    """Return the rule for one kind of page.

    It takes its labels from the hub, and keeps firing while the hub restarts.
    """
    return {
        "alert": name,
        "expr": _once(f'last_over_time(stormwatch_page_active{{alertname="{name}"}}[{HOLD}])') + " == 1",
        "annotations": {
            "summary": joined(wording.DRILL, EDGE, ": ", signal),
            "description": description if name == SWITCH_EXPIRING else wording.description(description),
            "url": wording.hub_link("/{{ with $labels.storm_id }}storms/{{ . }}{{ end }}", of_page=True),
            "runbook_url": wording.hub_link(f"/runbooks/{name}{wording.DRILL_QUERY}", of_page=True),
        },
    }


def _warning(name: str, expression: str, wait: str, summary: str, description: str) -> Rule:
    return {
        "alert": name,
        "expr": expression,
        "for": wait,
        "labels": {"severity": "warning"},
        "annotations": {
            "summary": joined(summary),
            "description": description,
            "url": wording.hub_link("/", of_page=False),
            "runbook_url": wording.hub_link(f"/runbooks/{name}", of_page=False),
        },
    }


def _switch_warnings() -> list[Rule]:
    enforcing = _once('stormwatch_switch_enforcers{state="enforcing"}')
    in_scope = f"sum without (state) ({_once('stormwatch_switch_enforcers')})"
    not_silenced = "\nunless on (switch_id) stormwatch_switch_silenced"
    total = looked_up("sum(max by (state) (stormwatch_switch_enforcers{switch_id=%q}))", ("switch_id",), "{{ .Value }}")
    return [
        _warning(
            "StormwatchSwitchLeftOn",
            f"time() - {_once('stormwatch_switch_created_timestamp_seconds')} > {SWITCH_LEFT_ON_SECONDS}{not_silenced}",
            "1m",
            wording.SWITCH + " has been on for {{ humanizeDuration $value }}",
            "While it is on, failures that a retry would hide reach users. Release it, or fix what it is holding back.",
        ),
        _warning(
            "StormwatchSwitchNotEnforced",
            f"sum without (state) ({enforcing}) < clamp_min({in_scope}, 1){not_silenced}",
            "2m",
            wording.SWITCH + " is enforced by {{ $value }} of " + total + " processes",
            "Any process that is not applying the switch still retries. Run `stormwatch switch list` to see why.",
        ),
    ]


def _quota_warnings() -> list[Rule]:
    """The hub has already waited for a quota to stay low, so these do not wait again."""
    not_silenced = "\nunless on (environment, site, service_name, target, model) stormwatch_edge_silenced"
    return [
        _warning(
            "StormwatchQuotaLow",
            _once("stormwatch_quota_remaining_ratio and stormwatch_quota_low == 1") + not_silenced,
            "0s",
            EDGE + ": the quota {{ $labels.quota }} is running low, with {{ humanizePercentage $value }} left",
            "Calls will get 429 if it runs out. Open the hub to see which services use it.",
        ),
        _warning(
            "StormwatchBilling",
            _once("stormwatch_billing_refused") + not_silenced,
            "0s",
            EDGE + ": the provider answers with {{ $labels.code }}",
            "Retrying cannot help; this is billing. Add credit or raise the spending limit.",
        ),
    ]


def _health_warnings() -> list[Rule]:
    heard = "stormwatch_source_heard_timestamp_seconds"
    detecting = f"stormwatch_detector_lag_seconds < {DETECTOR_STALLED_SECONDS}"
    dropped, unparsed, records = (
        f"sum(max by (job) (increase(stormwatch_input_{name}_total[10m])))"
        for name in ("dropped", "unparsed", "records")
    )
    return [
        _warning(
            "StormwatchSourceSilent",
            f"time() - {_once(f'max_over_time({heard}[1h])')} > {SOURCE_SILENT_SECONDS}\n"
            "# It reported for most of the last two hours, so it is not a short-lived job.\n"
            f"and count_over_time((time() - {_once(heard)} < 120)[2h:1m]) > 60\n"
            f"and on () {detecting}\n"
            "unless on (environment, site, service_name) stormwatch_service_silenced",
            "1m",
            wording.SERVICE + ": nothing from its {{ $labels.kind }} source for {{ humanizeDuration $value }}",
            "A storm there would not be seen. The service may be down, or only unable to reach the hub.",
        ),
        _warning(
            "StormwatchDown",
            f"absent({detecting})",
            "2m",
            "No stormwatch hub has been detecting for "
            + looked_up(
                f"round(time() - max(max_over_time(timestamp({detecting})[1d:1m])), 60)",
                (),
                "{{ humanizeDuration .Value }}",
                "a day, or ever",
            ),
            "No storm will page, and no switch can be turned on. Switches that are on stay on until they expire. "
            "Look at the target's error in Prometheus (401 is a bad token), then at the hub's /healthz and its log.",
        ),
        _warning(
            "StormwatchPagesUndelivered",
            f"{_once('stormwatch_notifications_pending')} > 0",
            "2m",
            "Receiver {{ $labels.receiver }} has not taken {{ $value }} of the hub's notifications",
            "Someone may not have been paged. Run `stormwatch status`, then read the hub's log for the cause.",
        ),
        _warning(
            "StormwatchInputLost",
            f"round({dropped}) > 0\nor round({unparsed})\n  > {UNPARSED_SHARE} * {records}",
            "15m",
            "stormwatch lost {{ $value }} records in 10 minutes",
            "A storm may be missed, because counts are being dropped or cannot be read. Open the hub's Sources page.",
        ),
    ]


def _recordings() -> list[Rule]:
    def rate(level: str, counter: str) -> str:
        return f"{level}:stormwatch_{counter}:rate{RATE_WINDOW}"

    def ratio(level: str, name: str, expression: str) -> Rule:
        return {"record": f"{level}:stormwatch_{name}:ratio_rate{RATE_WINDOW}", "expr": expression}

    counters = {
        "service": ("inbound_requests", "inbound_errors", "redeliveries"),
        "edge": ("attempts", "caused_attempts", "retries", "rate_limited"),
    }
    attempts, retries, inbound = rate("edge", "attempts"), rate("edge", "retries"), rate("service", "inbound_requests")
    first_deliveries = f"{inbound} - {rate('service', 'redeliveries')}"
    return [
        *(
            {"record": rate(level, name), "expr": _once(f"rate(stormwatch_{name}_total[{RATE_WINDOW}])")}
            for level, names in counters.items()
            for name in names
        ),
        ratio("service", "errors_per_request", f"{rate('service', 'inbound_errors')} / ({inbound} > 0)"),
        ratio(
            "edge",
            "attempts_per_request",
            f"{rate('edge', 'caused_attempts')}\n/ ignoring (target, model) group_left ()\n({first_deliveries} > 0)",
        ),
        ratio("edge", "attempts_per_call", f"{attempts} / ({attempts} - {retries} > 0)"),
        ratio("edge", "retries_per_attempt", f"{retries} / ({attempts} > 0)"),
        ratio("edge", "rate_limited_per_attempt", f"{rate('edge', 'rate_limited')} / ({attempts} > 0)"),
    ]
