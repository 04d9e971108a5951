"""Makes a request count once when an app sends it through `stormwatch proxy`, and also reports it itself."""

from collections.abc import Callable, Iterator

from stormwatch.core import sums
from stormwatch.core.access_scope import AccessScope
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.breakers import is_only_of_breakers
from stormwatch.core.counts import Row, Source
from stormwatch.core.keys import Edge, Fanout, Route, Service
from stormwatch.core.wire import Delivery
from stormwatch.hub.ingest.senders import SILENT_SECONDS, SenderRegistry

_REFRESH_SECONDS = 1
_LAST_SECONDS = 2  # A proxy that says it is stopping may still have served a request in the same moment.
_TOKEN_SUMS = (sums.METERED_CALLS, sums.INPUT_TOKENS, sums.CACHED_TOKENS, sums.OUTPUT_TOKENS)
_MAX_MODELS = 4096


class ProxiedCallFilter:
    """Leaves out an app's own counts of its calls to its proxy.

    They name the proxy as their target, and they include the retries that it refused. The proxy counts what really
    went out, under the real target. Calls to a proxy that has stopped are kept, because nothing else can show them.
    """

    def __init__(self, senders: SenderRegistry, clock: Callable[[], float]) -> None:
        self._senders = senders
        self._clock = clock
        self._refreshed_at = 0.0
        # For a service's name and an address of its proxy, the last time at which a proxy is taken to be there. The
        # environment and the site are left out, because a Collector may add them to spans alone. A proxy speaks only
        # for the services in its token's scope, so there is a time for each scope.
        self._until: dict[tuple[str, str], dict[AccessScope | None, float]] = {}
        self._tokens: BoundedDict[tuple[Service, str], dict[str, float]] = BoundedDict(_MAX_MODELS)

    def without_proxied(self, delivery: Delivery, arrived_at: float) -> Delivery:
        # Spans come once a second, and a hub that has just started may only now have heard from their proxy.
        if delivery.sender.kind == "otlp" or abs(self._clock() - self._refreshed_at) >= _REFRESH_SECONDS:
            self._refresh()
        if not self._until:
            return delivery
        skew = arrived_at - delivery.clock
        batches = [batch._replace(rows=list(self._kept(batch.rows, skew))) for batch in delivery.batches]
        return delivery._replace(batches=batches)

    def _kept(self, rows: list[Row], skew: float) -> Iterator[Row]:
        """Only the app's spans know how many tokens its calls use, so those move to the proxy's next row."""
        for row in rows:
            key, counters = row.key, row.counters
            if not self._is_proxied(row, skew):
                if self._tokens and row.source is Source.PROXY and isinstance(key, Edge):
                    counters.add_all(self._tokens.pop((key.owner, key.model), {}))
                yield row
            elif isinstance(key, Edge) and counters[sums.METERED_CALLS]:
                self._tokens.put((key.owner, key.model), {name: counters[name] for name in _TOKEN_SUMS})

    def _is_proxied(self, row: Row, skew: float) -> bool:
        if isinstance(row.key, Route) or row.source is Source.PROXY:
            return False
        edge = row.key.edge if isinstance(row.key, Fanout) else row.key
        until = self._until.get((edge.service, edge.target))
        if until is None or is_only_of_breakers(row.counters.sums):
            return False
        at = min(row.counters.first_second(row.second) + skew, self._clock())
        return any(at <= last and (scope is None or scope.includes(edge.owner)) for scope, last in until.items())

    def _refresh(self) -> None:
        now = self._refreshed_at = self._clock()
        until: dict[tuple[str, str], dict[AccessScope | None, float]] = {}
        for status in self._senders.all():
            last = (now if status.polls else status.heard_at) + (_LAST_SECONDS if status.exited else SILENT_SECONDS)
            for address in status.sender.addresses.split():
                times = until.setdefault((status.sender.service, address), {})
                times[status.sender.scope] = max(times.get(status.sender.scope, 0), last)
        self._until = until
