"""Counts whole files into few rows, however many routes they have. `detect/traffic/folded.py` defines those rows."""

from collections.abc import Iterator
from contextlib import closing

import polars as pl

from stormwatch.core import sums
from stormwatch.core.counts import Row
from stormwatch.core.keys import OTHER
from stormwatch.detect.rules.client_loop import HANDFUL
from stormwatch.detect.traffic.folded import FOLDED_ROUTES, ROUTE_PREFIX
from stormwatch.detect.traffic.series import HORIZON
from stormwatch.logs.backlog import FrameFile
from stormwatch.logs.config import LogsConfig, ReadOptions
from stormwatch.logs.counting import EDGE, REQUEST_KEYS, Kind, LogCounter, add_to, keyed
from stormwatch.logs.events import column
from stormwatch.logs.repeats import FAILED

_MAX_ROUTES = 500  # For each service.
_TROUBLE_WEIGHT = 100  # In the choice of routes to name, a failure or a retry counts as much as this many requests.


class FoldingCounter(LogCounter):
    """A counter that gives a route rows of its own only if its callers retry enough to make a client loop.

    That is known only when every file has been read. So the counts of requests wait on disk for `count_routes`.
    """

    def __init__(self, reading: ReadOptions, config: LogsConfig) -> None:
        super().__init__(reading, config)
        self._waiting = FrameFile()
        self._retries: list[pl.DataFrame] = []  # Each route's retries, in periods as long as the detector's memory.

    def count_routes(self) -> Iterator[list[Row]]:
        """Yield the rows for all the requests that have been counted. Call it once, at the end."""
        may_loop = pl.col("route").is_in(self._routes_that_may_loop())
        with closing(self._waiting):
            for groups in self._waiting:
                super()._add_requests(groups.filter(may_loop))
                calm = groups.filter(~may_loop)
                totals = calm.drop("route", "client").group_by("second", "service", *REQUEST_KEYS).sum()
                super()._add_requests(totals.with_columns(route=pl.lit(FOLDED_ROUTES), client=pl.lit("")))
                self._add_by_route(calm, self._route, ("service",), "len", (FOLDED_ROUTES, ""))
                yield self._take_rows()

    def _routes_that_may_loop(self) -> list[str]:
        if not self._retries:
            return []
        totals = pl.concat(self._retries, how="vertical_relaxed").group_by("route", "period").sum()
        # A window lies in at most two periods, so one of them holds at least half of its retries.
        return totals.filter(2 * pl.col(sums.CLIENT_RETRIES) > HANDFUL)["route"].unique().to_list()

    def _with_routes(self, requests: pl.DataFrame) -> pl.DataFrame:
        """Name only the routes that matter most in this batch, since the limit on names sees no folded route."""
        requests, route = super()._with_routes(requests), pl.col("route")
        if requests["route"].n_unique() <= _MAX_ROUTES:
            return requests
        requests = requests.cast({"route": pl.String})
        trouble = FAILED | (column(requests, "retry_header") > 0)
        scores = requests.group_by("service", "route").agg(score=pl.len() + _TROUBLE_WEIGHT * trouble.sum())
        named = scores.sort("score", "route", descending=True).group_by("service").head(_MAX_ROUTES)["route"]
        return requests.with_columns(route=pl.when(route.is_in(named.implode())).then(route).otherwise(pl.lit(OTHER)))

    def _add_requests(self, groups: pl.DataFrame) -> None:
        self._waiting.add(groups)
        if sums.CLIENT_RETRIES in groups:
            retried = groups.filter(pl.col(sums.CLIENT_RETRIES) > 0).cast({"route": pl.String})
            periods = retried.group_by("route", period=pl.col("second") // HORIZON)
            self._retries.append(periods.agg(pl.sum(sums.CLIENT_RETRIES)))

    def _add_fanouts(self, groups: pl.DataFrame) -> None:
        totals = groups.group_by("second", *EDGE, maintain_order=True).agg(pl.sum("made"))
        super()._add_fanouts(totals.with_columns(route=pl.lit(FOLDED_ROUTES)))
        self._add_by_route(groups, self._fanout, EDGE, "made", (FOLDED_ROUTES,))

    def _add_by_route(
        self, groups: pl.DataFrame, kind: Kind, keys: tuple[str, ...], amount: str, rest_of_key: tuple[str, ...]
    ) -> None:
        """Give each folded row the sum of the column `amount` for each of its routes."""
        totals = groups.group_by("second", *keys, "route").agg(pl.sum(amount))
        names = ROUTE_PREFIX + pl.col("route").cast(pl.String)
        lists = totals.with_columns(route=names).group_by("second", *keys).agg("route", amount)
        for second, key, (routes, amounts) in keyed(lists, keys):
            add_to(self._sums(second, kind, (*key, *rest_of_key)), dict(zip(routes, amounts, strict=True)))
