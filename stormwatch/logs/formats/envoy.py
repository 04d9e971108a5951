"""Reads the access logs of Envoy and Istio."""

import polars as pl

from stormwatch.core.notes import NoteCode
from stormwatch.logs.events import Memory, bounded, learn, stack
from stormwatch.logs.formats.format import LogFormat, ParseContext
from stormwatch.logs.layout import named_groups
from stormwatch.logs.records import with_trailing_pairs
from stormwatch.logs.requests import attempt_status, count, first_given, given, key_of, number, request_columns

SERVICE = "envoy"

# Quotes inside the path and the user agent are not escaped.
_START = (
    r'\[(?P<start_time>[0-9]{4}-[^\] ]+)\] "(?P<method>[^ ]+) (?P<path>[^ ]+) [^ "]+" '
    r"(?P<status>[0-9]+) (?P<flags>[^ ]+) "
)
_MIDDLE = (
    r'[0-9]+ [0-9]+ (?P<milliseconds>[0-9]+|-) (?P<upstream_ms>[^ ]+) "(?P<forwarded_for>[^"]*)" "(?P<agent>.*?)" '
    r'"(?P<request_id>[^"]*)" "(?P<host>[^"]*)" "(?P<upstream_host>[^"]*)"'
)
_END = r"(?: (?P<attempts>[0-9]+))?(?P<rest> .*)?$"
_MESH = r"(?P<target>[^ ]+) [^ ]+ [^ ]+ (?P<caller>[^ ]+) [^ ]+ [^ ]+"
_ISTIO = f'{_START}(?:[^ ]+ [^ ]+ |"[^"]*" )"[^"]*" {_MIDDLE} {_MESH}{_END}'
_ENVOY = _START + _MIDDLE + _END
_BREAKERS = "Set cluster_manager.outlier_detection.event_log_path, and give that file too."


def events(fields: pl.DataFrame, context: ParseContext) -> pl.DataFrame:
    """Return one event for each request, with the call that Envoy made to an upstream, if it made one."""
    if "duration" in fields:
        fields = fields.with_columns(milliseconds="duration")
    memory = context.memory
    cluster, flags = first_given(fields, "target").fill_null(""), pl.col("flags")
    # A sidecar logs both directions. A waypoint's `inbound-vip|` lines are a gateway's.
    arrives = cluster.str.contains(r"^(?:inbound\||InboundPassthrough)")
    is_http = given("method").is_not_null() if "method" in fields else pl.lit(True)

    # A request that a server's own sidecar has logged as inbound is only a call in its caller's log.
    served = _names_seen(fields, "host", arrives, context, "served")
    is_inbound = arrives if learn(memory, "sidecar", fields, arrives) else ~served

    upstream_ms = number(first_given(fields, "upstream_ms"))
    attempts = count(first_given(fields, "attempts"))
    # The router's `upstream_log` has a line for each attempt. It names an upstream host, but its attempt count is 0.
    of_attempt = ((attempts == 0) & first_given(fields, "upstream_host").is_not_null()).fill_null(False)
    # If an access log counts the same attempts, such lines would count them again.
    counted = _names_seen(fields, "target", attempts > 0, context, "counted")
    learn(memory, "line_per_attempt", fields, of_attempt)
    attempts = pl.when(~of_attempt).then(attempts)
    untimed = attempts.is_null() & _of_upstream_log(fields, upstream_ms, memory)
    unnumbered = of_attempt | untimed
    # If both logs are given for one host, the access log has its requests and the upstream log has its attempts.
    succeeded = pl.col("status").str.starts_with("2") & first_given(fields, "upstream_host").is_not_null()
    has_access_log = _names_seen(fields, "host", upstream_ms.is_not_null() & ~arrives, context, "timed")
    has_upstream_log = _names_seen(fields, "host", untimed & succeeded & ~arrives, context, "untimed")
    logged_twice = (of_attempt & counted) | (untimed & has_access_log & ~arrives)
    # Envoy logs one attempt but sends none if no host is healthy (UH) or a limit refuses the first attempt (UO).
    stopped = (flags.str.contains(r"\bUH\b") | ((flags == "UO") & upstream_ms.is_null())) & (attempts.fill_null(1) <= 1)
    # If the log has no attempt count, a request was sent if it has an upstream host, or at least a route (no NR flag).
    routed = given("upstream_host").is_not_null() if "upstream_host" in fields else ~flags.str.contains(r"\bNR\b")
    sent = is_http & ~arrives & ~stopped & (attempts > 0).fill_null(routed)
    gave_up = number(pl.col("status")) == 0
    sent &= ~(logged_twice & counted) & ~(attempts.is_null() & ~unnumbered & has_upstream_log)
    # A line with no request id can be linked to no other, so it stays a call whose retries are unknown.
    has_id = first_given(fields, "request_id").is_not_null()
    unnumbered &= sent & has_id
    return fields.select(
        **request_columns(fields, SERVICE),
        inbound=is_http & is_inbound & ~logged_twice,
        call_key=pl.when(unnumbered | (arrives & has_id)).then(
            key_of(fields, "request_id", "method", "path", "target", "host")
        ),
        unnumbered=unnumbered,
        called_host=pl.when(~arrives).then(first_given(fields, "host")),
        retry_after=first_given(fields, "retry_after"),
        target=pl.when(sent).then(first_given(fields, "target", "host", "upstream_host").fill_null("upstream")),
        calls=pl.lit(1, pl.Int32),
        retries=attempts - 1,
        # UF, UC and UR mean that the connection failed, was closed or was reset, so the status is Envoy's own.
        statuses=attempt_status(pl.col("status"), gave_up=gave_up, no_reply=flags.str.contains(r"\bU[FCR]\b")),
        latency=upstream_ms / 1000,
        opaque=attempts.is_null(),
        refused=flags.str.contains(r"\bUO\b"),
        edge_blind=pl.when(attempts.is_null()).then(pl.lit(NoteCode.ENVOY_HIDES_RETRIES.value)),
    ).drop_nulls("status")


def without_served(events: pl.DataFrame, shared: Memory) -> pl.DataFrame:
    """Take back the requests in a caller's log that were read before their server's own log had been seen."""
    if "called_host" not in events or not shared.get("served"):
        return events
    served = pl.col("called_host").is_in(list(shared["served"])).fill_null(False)
    return events.with_columns(inbound=pl.col("inbound") & ~served)


def _of_upstream_log(fields: pl.DataFrame, upstream_ms: pl.Expr, memory: Memory) -> pl.Expr:
    """Return whether each line that has no attempt count may be an upstream log's."""
    # An access log gives the upstream's time for each reply, and an upstream log never does.
    has_times = learn(memory, "upstream_times", fields, upstream_ms.is_not_null())
    if not has_times or not {"request_id", "start_time"} <= set(fields.columns):
        return pl.lit(not has_times)
    # Both logs may go to one file, such as standard output. A success is then logged twice, once without the time.
    call, untimed = key_of(fields, "request_id", "method", "path", "target"), upstream_ms.is_null()
    if not memory.get("both_logs"):
        successes = fields.filter(pl.col("status").str.starts_with("2"), given("request_id").is_not_null())
        kinds = successes.group_by(call=call).agg(kinds=untimed.n_unique())["kinds"]
        if 2 * (kinds == 2).sum() <= kinds.len():
            return pl.lit(False)
        memory["both_logs"] = True
    # If no reply came, neither line has the time. But the request began no later than the attempt on the line before.
    began = pl.col("start_time")
    follows_attempts = fields.select((began <= began.shift().over(call)).fill_null(False)).to_series()
    is_request = (pl.col("flags") != "-") & (pl.lit(follows_attempts) | first_given(fields, "upstream_host").is_null())
    return untimed & ~is_request


def _names_seen(fields: pl.DataFrame, name: str, where: pl.Expr, context: ParseContext, key: str) -> pl.Expr:
    """Return whether each line's value of a field has been on a line that meets `where`, in any of the files."""
    seen, value = bounded(context.shared, key), first_given(fields, name).fill_null("")
    for each in fields.with_columns(value=value).filter(where)["value"].unique():
        seen.put(each, None)
    return value.is_in(list(seen))


def _format(names: tuple[str, ...], marker: str, regex: str) -> LogFormat:
    def read(lines: pl.DataFrame, context: ParseContext) -> pl.DataFrame:
        frames = with_trailing_pairs(named_groups(lines, regex), context.names)
        return stack(events(fields, context) for fields in frames if fields.height)

    return LogFormat(names, marker, read, _BREAKERS)


FORMATS = (
    _format(("istio", "envoy"), r'\] "[^ ]+ [^ ]+ [^ ]+ [0-9]+ [^ ]+ [^0-9]', _ISTIO),
    _format(("envoy", "istio"), r'\] "[^ ]+ [^ ]+ [^ ]+ [0-9]+ [^ ]+ [0-9]', _ENVOY),
)
