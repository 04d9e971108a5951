"""Defines the three dashboards: the overview, one service, and LLM providers."""

from grafana_foundation_sdk.models import units

from dashboards.generate import parts
from dashboards.generate.frame import board, variable
from dashboards.generate.panels import (
    COUNT,
    DASHED,
    PER_SECOND,
    SHARE,
    TIMES,
    Column,
    Line,
    Missing,
    Panel,
    chart,
    fixed,
    listing,
    number,
)
from dashboards.generate.queries import EDGE, HUB, MODEL, PLACE, SERVICE, View, by, joinable, named, of_hub, share


def files() -> dict[str, str]:
    return {"overview.json": _overview(), "service.json": _service(), "llm-providers.json": _llm_providers()}


def _overview() -> str:
    view = View()
    worst_ratio = number(
        "Outbound ÷ inbound, worst edge",
        "This is attempts for each request received, on the edge where retries add the most load now.",
        f"{view.ratio} and on {by(EDGE)} topk(1, {view.amplification} and {view.ratio})",
        TIMES,
    )
    detector = number(
        "Detector's last pass",
        "The detector should run every second. If it has stopped, this dashboard cannot show a storm.",
        f"min({of_hub('detector_lag_seconds', ('instance',))})",
        units.Seconds,
        ((None, "red"), (0, "green"), (5, "orange"), (30, "red")),
        missing=Missing("hub is down", "red"),
    )
    headline = [parts.worst_amplification(view), parts.highest_errors(view, "Highest error rate")]
    return board(
        "stormwatch-overview",
        "Overview",
        "Shows where retries multiply load, even before errors rise. An edge is one service calling one target.",
        view,
        [],
        (4, [worst_ratio, *headline, parts.critical_storms(view), parts.switches_on(view), detector]),
        (9, [parts.ratio(view), parts.amplification_against_errors(view)]),
        (9, [parts.edges(view)]),
        (5, [parts.storms(view)]),
        (5, [parts.switches(view)]),
        (8, [parts.attempts_split(view), parts.retry_share(view), parts.rate_limited(view)]),
        "stormwatch itself",
        (7, _health(view)),
    )


def _health(view: View) -> list[Panel]:
    enforcers = view.gauge("enforcers", (*SERVICE, "policy"))
    return [
        chart(
            "Lag",
            "This shows the time since the detector last ran, and how late the slowest sender's counts arrive.",
            units.Seconds,
            Line(of_hub("detector_lag_seconds"), "detector"),
            Line(f"max({view.gauge('source_lag_seconds', SERVICE)})", "slowest sender"),
        ),
        chart(
            "Input",
            "This shows the spans and rows of counts that the hub took, could not read, or that senders dropped.",
            units.CountsPerSecond,
            Line(of_hub("input_records_total"), "taken", fixed("blue")),
            Line(of_hub("input_unparsed_total"), "unparsed", fixed("orange")),
            Line(of_hub("input_dropped_total"), "dropped", fixed("red")),
        ),
        chart(
            "Enforcers",
            "These processes can apply a kill switch. They are split by whether they have the latest switches.",
            COUNT,
            Line(f"sum by (policy) ({enforcers})", "{{policy}}"),
            stacked=True,
        ).no_value("None connected"),
        chart(
            "Undelivered pages",
            "These notifications have not been accepted yet by each receiver, such as PagerDuty or Slack.",
            COUNT,
            Line(of_hub("notifications_pending", ("receiver",)), "{{receiver}}"),
        ).no_value("No receivers"),
    ]


def _service() -> str:
    view = View(service=', service_name="$service"')
    either = f'{{__name__=~"stormwatch_attempts_total|stormwatch_inbound_requests_total", {HUB}, {PLACE}}}'
    inbound = number("Inbound", "The service receives these requests and messages.", f"sum({view.inbound})", PER_SECOND)
    outbound = number(
        "Outbound", "It sends these attempts to all targets.", f"sum({view.rate('attempts')})", PER_SECOND
    )
    load = chart(
        "Inbound and outbound",
        "In a storm, attempts to one target climb while inbound requests stay flat.",
        PER_SECOND,
        Line(named(view.worst(view.rate("attempts")))),
        Line(f"sum({view.inbound})", "inbound", DASHED | fixed("text")),
    )
    repeats = chart(
        "Callers repeating requests",
        "This share of inbound requests repeats one that failed. A high share means that callers are in a retry loop.",
        SHARE,
        Line(named(share(view.rate("client_retries", SERVICE), view.inbound), SERVICE)),
    ).no_value("Not visible in this source")
    headline = [parts.worst_amplification(view), parts.highest_errors(view, "Error rate")]
    return board(
        "stormwatch-service",
        "Service",
        "Shows one service, and its calls to each target.",
        view,
        [variable("service", "Service", f"label_values({either}, service_name)", everything=None)],
        (4, [inbound, outbound, *headline, parts.critical_storms(view), parts.switches_on(view)]),
        (9, [load, parts.amplification_against_errors(view)]),
        (7, [parts.edges(view)]),
        (5, [parts.storms(view)]),
        (5, [parts.switches(view)]),
        (8, [parts.ratio(view), parts.attempts_split(view), parts.retry_share(view)]),
        (8, [parts.rate_limited(view), _breakers(view.gauge("breakers_open"), EDGE), repeats]),
        (8, _quotas_and_cost(view)),
    )


def _llm_providers() -> str:
    view = View(edge=', model!="", model=~"$model"')

    def per_model(expression: str) -> str:
        return f"sum by {by(MODEL)} ({expression})"

    def rate(counter: str) -> str:
        return per_model(view.rate(counter))

    def of_attempts(counter: str) -> str:
        """Return a counter's share of attempts, among only the callers whose source can show that counter."""
        return share(rate(counter), per_model(f"{view.rate('attempts')} and {view.rate(counter)}"))

    def by_model(title: str, about: str, unit: str, query: str) -> Panel:
        return chart(title, about, unit, Line(named(query, MODEL)))

    breakers = per_model(view.gauge("breakers_open"))
    columns = (
        Column("429 share", of_attempts("rate_limited"), SHARE, parts.MUCH, 1),
        Column("429s", rate("rate_limited"), PER_SECOND, decimals=1),
        Column("Retry share", of_attempts("retries"), SHARE, parts.MUCH, 1),
        Column("Attempts", rate("attempts"), PER_SECOND, decimals=1),
        Column("Failovers in", rate("failovers"), PER_SECOND, decimals=1),
        Column("Open breakers", breakers, COUNT, parts.ANY_IS_BAD),
    )
    models = listing(
        "Models, most rate limited first",
        "Each row adds up all the services that call that model.",
        {name: parts.NAMES[name] for name in ("model", "target", "environment", "site")},
        *(column._replace(query=joinable(column.query, rate("attempts"), MODEL)) for column in columns),
        empty="No calls to a model",
    )
    worst = "This is for the model where the share is highest."
    return board(
        "stormwatch-llm",
        "LLM providers",
        "Shows quotas, 429s, retries, failovers, breakers and wasted dollars for each model.",
        view,
        [variable("model", "Model", f"label_values(stormwatch_attempts_total{{{HUB}, {PLACE}}}, model)")],
        (
            4,
            [
                number("Attempts", "This adds up all models.", f"sum({view.rate('attempts')})", PER_SECOND),
                number("Worst 429 share", worst, f"max({of_attempts('rate_limited')})", SHARE, parts.MUCH),
                number("Worst retry share", worst, f"max({of_attempts('retries')})", SHARE, parts.MUCH),
                number(
                    "Failovers", "These calls moved to another model.", f"sum({view.rate('failovers')})", PER_SECOND
                ),
                number("Open breakers", "This includes half-open ones.", f"sum({breakers})", COUNT, parts.ANY_IS_BAD),
                parts.critical_storms(view),
            ],
        ),
        (7, [models]),
        (8, _quotas_and_cost(view)),
        (
            8,
            [
                by_model("429s", "These attempts were answered with 429.", PER_SECOND, rate("rate_limited")),
                by_model("Retries", "These attempts repeated a failed one.", PER_SECOND, rate("retries")),
            ],
        ),
        (
            8,
            [
                by_model("Failovers in", "These calls came from another model.", PER_SECOND, rate("failovers")),
                _breakers(breakers, MODEL),
                by_model(
                    "Breaker changes a minute",
                    "A breaker that keeps changing is flapping.",
                    COUNT,
                    f"60 * {rate('breaker_transitions')}",
                ),
            ],
        ),
        (5, [parts.storms(view)]),
        (8, [parts.edges(view)]),
    )


def _quotas_and_cost(view: View) -> list[Panel]:
    of_edge, of_provider = (*EDGE, "account", "quota"), (*MODEL, "account", "quota")
    left = f"min by {by(of_provider)} ({view.gauge('quota_remaining_ratio', of_edge)})"
    legend, no_quota = "{{edge}} {{quota}} {{account}}", "No reply reports a quota"
    return [
        chart(
            "Quota left",
            "This share of each provider's quota is left, as its replies say. Calls get 429 when it reaches 0.",
            SHARE,
            Line(named(left, MODEL), legend),
        ).no_value(no_quota),
        chart(
            "Who uses the quota",
            "This is each service's share of the recent use of a quota.",
            SHARE,
            Line(named(view.gauge("quota_share_ratio", of_edge)), legend),
        ).no_value(no_quota),
        chart(
            "Wasted dollars an hour (estimate)",
            "This prices timeouts, broken replies and failovers. An edge whose price is unknown is left out.",
            units.Dollars,
            Line(named(f"3600 * {view.rate('wasted_cost_dollars')}")),
        ).no_value("No price is known"),
    ]


def _breakers(query: str, labels: tuple[str, ...]) -> Panel:
    about = "This includes half-open circuit breakers. A breaker appears only after its state has changed once."
    return chart("Breakers open", about, COUNT, Line(named(query, labels))).no_value("No breaker has changed")
