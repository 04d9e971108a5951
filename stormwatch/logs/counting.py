"""Turns events into counts for each second. Polars groups and adds up the lines, so Python loops only over groups."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any
from zlib import crc32

import polars as pl

from stormwatch.core import sums
from stormwatch.core.addresses import target_name
from stormwatch.core.breakers import BreakerState, BreakerTracker
from stormwatch.core.clients import client_name
from stormwatch.core.counts import CounterSet, Row, Source, within_limits
from stormwatch.core.keys import NO_ROUTE, Edge, Fanout, Route, SeriesKey, clean_name
from stormwatch.core.name_limiter import NameLimiter
from stormwatch.core.semantics.edges import target_of_upstream
from stormwatch.core.semantics.outcomes import CALLER_LEFT_STATUS
from stormwatch.logs.attempts import LoggedAttempts, sums_of
from stormwatch.logs.backlog import RequestBacklog
from stormwatch.logs.config import LogsConfig, ReadOptions
from stormwatch.logs.events import by_distinct, column, numbered
from stormwatch.logs.recoveries import RecoveryFinder
from stormwatch.logs.repeats import FAILED, RepeatFinder

Key = tuple[Any, ...]
Kind = Callable[..., SeriesKey]

_ROUTE = ("service", "route", "client")
# These are the columns that counting a request needs. A backlog is on disk, so it must hold no address and no path.
_OF_A_REQUEST = (
    *(*_ROUTE, "at", "second", "seconds", "status", "relays", "route_blind"),
    *("key", "known", "id_key", "retry_header"),
)
REQUEST_KEYS = ("sees_callers", "relays", "route_blind")  # These say which counts a route's lines can show.
EDGE = ("service", "target", "model")
_OF_ATTEMPTS = (sums.ATTEMPTS, sums.CALLS, sums.RETRIES, sums.FAILOVERS, sums.HTTP_429)
# A log has no route templates, and a later part of a path may be a user's name. So only the start names the route.
_PATH_START = r"^(?:[a-z]+://[^/?]*)?(?:/api|/v[0-9]{1,2})*(?:/[a-z][a-z_-]{0,23})?(?:/?\?|/|$)"
_ORIGIN = re.compile(r"^[a-z]+://[^/?]*")
# A password with a slash in it would be taken for the start of the path.
_PASSWORD_IN_PATH = r"^[a-z]+://[^/?]*:[^/?]*[/?].*@"


class LogCounter:
    """Turns batches of events into rows of counts.

    One counter serves all the files that are read together, so that a rotation does not break the history of a caller
    or of a circuit breaker.
    """

    def __init__(self, reading: ReadOptions, config: LogsConfig, breakers: BreakerTracker | None = None) -> None:
        self.breakers = breakers or BreakerTracker()
        self._reading = reading
        self._aliases = config.aliases
        self._names = NameLimiter()
        self._repeats = RepeatFinder(config.forwarded_hops)
        self._repeated_ids = RepeatFinder(0)
        self._recoveries = RecoveryFinder()
        self._rows: dict[tuple[int, SeriesKey], dict[str, float]] = {}
        self._keys: dict[tuple[Kind, Key], SeriesKey] = {}

    def count(self, events: pl.DataFrame, backlog: RequestBacklog | None = None) -> list[Row]:
        """Return the rows for one batch. Each kind of count is made only if the events have its columns.

        If a backlog is given, the requests wait in it for `count_backlog`.
        """
        if not events.height:
            return []
        events = events.with_columns(second=pl.col("at") // 1000)
        if "target" in events:
            events = events.with_columns(numbered(events["target"].cast(pl.String)))
        if "inbound" in events and (requests := events.filter("inbound")).height:
            requests = self._repeats.keyed(self._with_routes(requests))
            if "call_key" in requests and requests["call_key"].count():
                id_key = pl.when(pl.col("target").is_null()).then(pl.col("call_key").hash())
                requests = requests.with_columns(id_key=id_key)
            if backlog:
                backlog.add(requests.select(name for name in _OF_A_REQUEST if name in requests))
            else:
                self._count_requests(requests)
            if "calls" in requests:
                self._count_fanout(requests)
                self._count_no_attempts(requests)
        if "target" in events:
            self._count_attempts(events)
        if "latency" in events:
            self._count_latency(events)
        # A worker receives no requests. Report that as zero, since a missing count means "unknown".
        if "of_worker" in events:
            for second, service in events.filter("of_worker").select("second", "service").unique("service").rows():
                self._sums(second, self._route, (service, "", "")).setdefault(sums.INBOUND, 0)
        for second, service, target in self._recoveries.find(events) if "servers" in events else ():
            add_to(self._sums(second, self._edge, (service, target, None)), {sums.SERVER_RECOVERIES: 1})
        if "state" in events:
            self._count_changes(events.drop_nulls(["state", "target"]))
        return self._take_rows()

    def count_backlog(self, backlog: RequestBacklog) -> Iterator[list[Row]]:
        """Yield the rows for the requests that have waited."""
        for requests in backlog.in_order():
            self._count_requests(requests)
            yield self._take_rows()

    def _take_rows(self) -> list[Row]:
        rows = [Row(second, Source.LOG, key, CounterSet(counted)) for (second, key), counted in self._rows.items()]
        self._rows, self._keys = {}, {}
        return within_limits(rows, self._names)

    def _with_routes(self, requests: pl.DataFrame) -> pl.DataFrame:
        return requests.with_columns(route=_routes(requests), client=_clients(requests))

    def _count_requests(self, requests: pl.DataFrame) -> None:
        """Count the requests that a service received, by route and client, and the callers' retries among them."""
        requests = self._repeats.mark(self._with_repeated_ids(requests))
        status, after_failure, log_pause = pl.col("status"), pl.col("after_failure"), pl.col("log_pause")
        declared = (column(requests, "retry_header") > 0).fill_null(False)
        # A request that no header declares to be a retry may still repeat its caller's last one. It is an inferred
        # retry if that one failed, and a plain repeat if it succeeded. `after_failure` is null if it repeats nothing.
        inferred, repeated = after_failure & ~declared, ~after_failure & ~declared
        # Each expression is what one line adds to that count. True adds 1, and null adds nothing.
        amounts = {
            sums.INBOUND_ERRORS: status >= 500,
            sums.REQUEST_SECONDS: column(requests, "seconds"),
            sums.CLIENT_FAILURES: FAILED,
            sums.GAVE_UP: status == CALLER_LEFT_STATUS,
            sums.CLIENT_RETRIES: declared | after_failure,
            sums.INFERRED_CLIENT_RETRIES: inferred,
            sums.CLIENT_REPEATS: repeated,
            sums.CLIENT_LOG_PAUSE_AFTER_FAILURE: pl.when(inferred).then(log_pause),
            sums.CLIENT_LOG_PAUSE_AFTER_SUCCESS: pl.when(repeated).then(log_pause),
            sums.HTTP_429: column(requests, "relays") & (status == 429),
        }
        sees_callers = pl.col("known") | column(requests, "retry_header").is_not_null()
        requests = requests.with_columns(sees_callers=sees_callers, **amounts)
        # Leave out the counts that are zero for the whole batch, to save adding them up for each group.
        names = [name for name in amounts if requests[name].sum()]
        self._add_requests(_grouped(requests, *_ROUTE, *REQUEST_KEYS, summed=names))

    def _add_requests(self, groups: pl.DataFrame) -> None:
        names = [name for name in groups.columns if name in sums.KNOWN]
        groups = groups.select("second", *_ROUTE, *REQUEST_KEYS, "len", *names)
        for second, key, (sees_callers, relays, blind, lines, *totals) in keyed(groups, _ROUTE):
            counted = {sums.INBOUND: lines, sums.CLIENT_RETRIES: 0} if sees_callers else {sums.INBOUND: lines}
            if relays:
                counted[sums.HTTP_429] = 0
            if blind:
                counted[blind] = lines
            counted.update(compress(zip(names, totals, strict=True), totals))
            add_to(self._sums(second, self._route, key), counted)

    def _with_repeated_ids(self, requests: pl.DataFrame) -> pl.DataFrame:
        """Declare a request a retry if it has the id of a failed one. A mesh sends it to another server, and file."""
        if "id_key" not in requests:
            return requests
        by_id = self._repeated_ids.mark(requests.with_columns(key="id_key", known=pl.col("id_key").is_not_null()))
        declared = pl.when(pl.lit(by_id["after_failure"])).then(1)
        return requests.with_columns(retry_header=pl.max_horizontal(column(requests, "retry_header"), declared))

    def _count_fanout(self, requests: pl.DataFrame) -> None:
        """Count the attempts on each edge that the requests to each route caused."""
        requests = requests.with_columns(made=pl.col("calls") + column(requests, "retries").fill_null(0))
        self._add_fanouts(_grouped(requests, *EDGE, "route", summed=["made"]).drop_nulls("target").drop("len"))

    def _add_fanouts(self, groups: pl.DataFrame) -> None:
        for second, key, (made,) in keyed(groups, (*EDGE, "route")):
            add_to(self._sums(second, self._fanout, key), {sums.CAUSED: made})

    def _count_no_attempts(self, requests: pl.DataFrame) -> None:
        """Report zero attempts on a route if the gateway answered every request in the batch by itself.

        There is then no edge to carry the zeros, and without them its retries would be shown as unknown.
        """
        if requests["target"].null_count() == requests.height:
            local = requests.filter(column(requests, "retries").is_not_null()).unique("service", maintain_order=True)
            for second, *key in local.select("second", *_ROUTE).rows():
                add_to(self._sums(second, self._route, tuple(key)), dict.fromkeys(_OF_ATTEMPTS, 0))

    def _count_attempts(self, events: pl.DataFrame) -> None:
        """Count each edge's attempts.

        Lines with equal values are grouped, so that `sums_of` is called once for each group.
        """
        groups = _grouped(events, *EDGE, *LoggedAttempts._fields).drop_nulls("target")
        groups = groups.filter(pl.col("calls").is_not_null() | pl.col("retries").is_not_null())
        for second, key, values in keyed(groups, EDGE):
            counted, lines = self._sums(second, self._edge, key), values[-1]
            for name, each in sums_of(values[:-1]).items():
                counted[name] = counted.get(name, 0) + each * lines

    def _count_latency(self, events: pl.DataFrame) -> None:
        """Add the duration of each line's last attempt to its edge's histogram."""
        # A line's bucket is the index of the first bound that is not below its latency.
        bucket = pl.Series(sums.LATENCY.bounds, dtype=pl.Float64).search_sorted(events["latency"], "left")
        events = events.with_columns(bucket=pl.when(pl.col("latency").is_not_null()).then(pl.lit(bucket)))
        groups = _grouped(events, *EDGE, "bucket", summed=["latency"]).drop_nulls(["target", "bucket"])
        # Replace each index with the bucket's name. Then make one row for each second and edge, which holds a list of
        # its buckets, a list of their line counts, and its total latency.
        groups = groups.with_columns(bucket=pl.Series(sums.LATENCY.names).gather(groups["bucket"]))
        groups = groups.group_by("second", *EDGE, maintain_order=True).agg("bucket", "len", pl.col("latency").sum())
        for second, key, (names, lines, seconds) in keyed(groups, EDGE):
            histogram = dict(zip(names, lines, strict=True))
            add_to(self._sums(second, self._edge, key), {sums.LATENCY_SECONDS: seconds, **histogram})

    def _count_changes(self, changes: pl.DataFrame) -> None:
        """Count the changes of state of circuit breakers."""
        for at, service, target, name, state in changes.select("at", "service", "target", "breaker", "state").rows():
            edge, name = self._edge(service, target, None), _breaker_key(name)
            if state == "opened":
                counted = self.breakers.opened(edge, name, at / 1000)
            else:
                counted = self.breakers.changed(edge, name, BreakerState(state), at / 1000)
            if counted:
                add_to(self._sums(at // 1000, self._edge, (service, target, None)), counted)

    def _sums(self, second: int, kind: Kind, key: Key) -> dict[str, float]:
        """Return the counts of one series in one second, for the caller to add to.

        `kind` makes the series key from the raw names in `key`. Its result is kept for the batch, as cleaning names is
        slow.
        """
        series_key = self._keys.get((kind, key))
        if series_key is None:
            series_key = self._keys[kind, key] = kind(*key)
        return self._rows.setdefault((second, series_key), {})

    def _owner(self, service: str) -> tuple[str, str, str]:
        return self._reading.environment, self._reading.site, clean_name(self._reading.service or service)

    def _edge(self, service: str, target: str, model: str | None) -> Edge:
        return Edge(*self._owner(service), target_of_upstream(target, self._aliases), clean_name(model or ""))

    def _route(self, service: str, route: str, client: str | None) -> Route:
        return Route(*self._owner(service), route, client or "")

    def _fanout(self, service: str, target: str, model: str | None, route: str) -> Fanout:
        return Fanout(self._edge(service, target, model), route)


def _breaker_key(name: str | None) -> str:
    """Return a breaker's name with any URL cut down to its host, because the name is saved to disk.

    A checksum of the whole name keeps two breakers on one host apart.
    """
    given = str(name)
    kept = clean_name(target_name(given))
    return kept if kept == given else f"{kept} {crc32(given.encode()):x}"


def add_to(counted: dict[str, float], more: dict[str, float]) -> None:
    counted.update(more | {name: counted[name] + more[name] for name in counted.keys() & more.keys()})


def _grouped(events: pl.DataFrame, *keys: str, summed: Sequence[str] = ()) -> pl.DataFrame:
    """Group the events by second and `keys`.

    Return those columns, the number of lines as `len`, and the `summed` totals.
    """
    # Grouping costs time for each key. So group only by the keys that vary in this batch, and add the others back
    # afterwards as constants.
    first = events.head(1)
    varied = [key for key in keys if key in first and not events[key].eq_missing(first[key]).all()]
    same = [pl.lit(first[key]).first() if key in first else column(first, key) for key in keys if key not in varied]
    groups = events.group_by("second", *varied).agg(pl.len(), *(pl.col(name).sum() for name in summed))
    groups = groups.with_columns(same).select("second", *keys, "len", *summed)
    # The limit on names admits those that it sees first, so the busiest groups go first.
    return groups.sort("second", "len", descending=[False, True])


def keyed(groups: pl.DataFrame, keys: tuple[str, ...]) -> Iterator[tuple[int, Key, tuple[Any, ...]]]:
    """Yield each group as its second, its values of `keys`, and its other values."""
    parts = groups.select(keys), groups.drop("second", *keys)
    key_rows, rest = (zip(*(values.to_list() for values in part), strict=True) for part in parts)
    return zip(groups["second"].to_list(), key_rows, rest, strict=True)


def _routes(requests: pl.DataFrame) -> pl.Series | pl.Expr:
    """Return each request's route: `/api/cart` for that path, and `/api/cart/*` for any below it."""
    if "path" not in requests:
        return pl.lit("")
    path = requests["path"]
    # `start` is the part that names the route, with the character after it. A final "/" means that the path goes on.
    start = path.str.extract(_PATH_START, 0)
    goes_on = start.str.len_bytes() < path.str.len_bytes()
    # A path such as `/api/cart/` does not go on, so mark its end with a "?".
    whole = (~goes_on & start.str.ends_with("/")).arg_true()
    start = start.scatter(whole, start.gather(whole) + "?") if whole.len() else start
    # A path with no usable start, or one that may hold a password, goes under `/*`. All 404s share one route, so that a
    # scanner cannot create many.
    start = start.fill_null("/")
    if not path.str.starts_with("/").all():
        start = start.scatter(path.str.contains(_PASSWORD_IN_PATH).arg_true(), "/")
    return by_distinct(start.scatter((requests["status"] == 404).arg_true(), NO_ROUTE), _names)


def _names(starts: pl.Series) -> pl.Series:
    """Turn the starts that `_routes` found into route names."""
    paths = (_ORIGIN.sub("", start) for start in starts)
    return numbered(pl.Series([f"{path}*" if path.endswith("/") else path.rstrip("/?") or "/" for path in paths]))


def _clients(requests: pl.DataFrame) -> pl.Series | pl.Expr:
    """Return each request's client, which is named after its user agent."""
    if "agent" not in requests:
        return pl.lit("")
    return by_distinct(requests["agent"], lambda agents: numbered(pl.Series(map(client_name, agents), dtype=pl.String)))
