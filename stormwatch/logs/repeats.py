"""Finds the requests that repeat an earlier one of the same caller, as `sums.CLIENT_RETRIES` defines it."""

import polars as pl

from stormwatch.core import sums
from stormwatch.core.semantics.outcomes import CALLER_LEFT_STATUS, FAILED_BELOW_500
from stormwatch.logs.events import by_distinct, column
from stormwatch.logs.requests import without_port

FAILED = (pl.col("status") >= 500) | pl.col("status").is_in([*FAILED_BELOW_500, CALLER_LEFT_STATUS])

# The extra 30 seconds allow for a slow repeat, which is logged only when it ends.
_KEPT_MS = 1000 * (sums.REPEAT_SECONDS + 30)
_MAX_KEPT = 500_000
_DISORDER_MS = 2000


class RepeatFinder:
    """Matches each request with the previous identical one from the same caller, within a batch and across batches."""

    def __init__(self, forwarded_hops: int) -> None:
        self._hops = forwarded_hops
        self._latest = pl.DataFrame(schema={"key": pl.UInt64, "at": pl.Int64, "failed": pl.Boolean})

    def keyed(self, requests: pl.DataFrame) -> pl.DataFrame:
        """Return the requests with two more columns, which are all that `mark` needs of their callers and paths.

        `known` says whether the log shows the caller and the path. `key` is a hash of all that makes two requests the
        same.
        """
        caller = self._caller(requests)
        # Each column has its own seed, so equal values in two columns do not cancel out.
        key = pl.lit(caller).hash()
        for seed, name in enumerate(("service", "agent", "method", "path"), 1):
            key = key.xor(column(requests, name).hash(seed))
        return requests.with_columns(
            key=key, known=pl.lit(caller).is_not_null() & column(requests, "path").is_not_null()
        )

    def mark(self, requests: pl.DataFrame) -> pl.DataFrame:
        """Return the requests that `keyed` gave with two more columns.

        `after_failure` says whether the request that this one repeats failed, and is null if it repeats none.
        `log_pause` is the natural logarithm of the pause between the two, in units of `sums.MIN_PAUSE`.
        """
        took_ms = (column(requests, "seconds") * 1000).cast(pl.Int64).fill_null(0)
        new = requests.select("at", "key", failed=FAILED, began=pl.col("at") - took_ms).with_row_index()
        new = new.filter(requests["known"])
        if not new["at"].is_sorted():
            new = new.sort("at", maintain_order=True)
        # Add the requests kept from earlier batches, and sort stably by key. The row above a request is then the
        # previous identical one, if there is any, and `shift()` reads that row.
        both = pl.concat([self._latest, new], how="diagonal").sort("key", maintain_order=True)

        pause = pl.col("began") - pl.col("at").shift()
        in_order = pl.col("at") >= pl.col("at").shift() - _DISORDER_MS
        repeats = both.select(
            "index",
            after_failure=pl.col("failed").shift(),
            log_pause=pause,
            found=(pl.col("key") == pl.col("key").shift()) & (pause <= 1000 * sums.REPEAT_SECONDS) & in_order,
        ).filter("found")
        # A pause shorter than the minimum counts as the minimum, whose logarithm is 0.
        log_pause = (repeats["log_pause"] / (1000 * sums.MIN_PAUSE)).clip(1).log()
        if new.height:
            # For the next batch, keep the last request of each key, if it is recent.
            is_last = pl.col("key").ne_missing(pl.col("key").shift(-1))
            recent = both.filter(is_last, (pl.col("at") - new["at"][-1]).abs() <= _KEPT_MS)
            self._latest = recent.select(self._latest.columns).head(_MAX_KEPT)

        # `index` is each repeat's row in `requests`. All other rows get null.
        def spread(values: pl.Series) -> pl.Series:
            return pl.repeat(None, requests.height, dtype=values.dtype, eager=True).scatter(repeats["index"], values)

        return requests.with_columns(after_failure=spread(repeats["after_failure"]), log_pause=spread(log_pause))

    def _caller(self, requests: pl.DataFrame) -> pl.Series:
        """Return each caller's address without its port, which changes with every connection."""
        caller = requests.with_columns(column(requests, "caller"))["caller"]
        if self._hops and "forwarded_for" in requests:
            # A caller can forge X-Forwarded-For. Only the entries at its end, which the user's own proxies added, are
            # trusted.
            hop = requests["forwarded_for"].str.split(",").list.get(-self._hops, null_on_oob=True).str.strip_chars()
            caller = hop.fill_null(caller)
        return by_distinct(caller, without_port) if caller.str.contains(":", literal=True).any() else caller
