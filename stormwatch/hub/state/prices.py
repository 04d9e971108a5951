"""Gives the price of one call: from the config, or else from the genai-prices package and the call's usual tokens."""

import importlib
from collections.abc import Callable
from functools import lru_cache

from stormwatch.core.costs import Price
from stormwatch.core.keys import Edge
from stormwatch.detect.costs.usage import CallSize, usual_call
from stormwatch.detect.traffic.totals import TrafficTotals
from stormwatch.hub.server.background import BackgroundJob


class PriceList:
    """The hub's prices. The package's own data is used as it was shipped, and nothing is ever fetched."""

    def __init__(self, configured: Callable[[Edge], float | None], totals: TrafficTotals) -> None:
        self._configured = configured
        self._totals = totals
        self._is_asked_for = self._is_loaded = False
        # Loading takes about a second, which must not delay a page. Until it is done, list prices are unknown.
        self.loading = BackgroundJob(self._load, wait_seconds=0)

    def price_of(self, edge: Edge, stand_in: Edge) -> Price | None:
        """The price of one call on an edge. If its calls have no known size, that of `stand_in`'s is used."""
        if (dollars := self._configured(edge)) is not None:
            return Price(dollars)
        size = edge.model and (usual_call(self._totals, edge) or usual_call(self._totals, stand_in))
        if size and not self._is_asked_for:
            self._is_asked_for = True
            self.loading.run()
        if not (size and self._is_loaded):
            return None
        # A mean changes with every call. Three digits are plenty for an estimate, and let the price be cached.
        return _list_price(edge.target, edge.model, CallSize(*(float(f"{tokens:.3g}") for tokens in size)))

    def _load(self) -> None:
        importlib.import_module("genai_prices").data_snapshot.get_snapshot()
        self._is_loaded = True


@lru_cache(maxsize=16_384)
def _list_price(target: str, model: str, size: CallSize) -> Price | None:
    """The price at the provider that the target belongs to. For any other target, such as a gateway, the maker's."""
    from genai_prices import Usage, calc_price

    read, written, cached = map(round, size)
    # Some tracers leave cached tokens out of the input, and the package expects them in it.
    usage = Usage(input_tokens=read + cached * (cached > read), output_tokens=written, cache_read_tokens=cached)
    host = target.rpartition(":")[0] or target
    for name, url in ((model, f"https://{host}/"), (model, None), (model.rpartition("/")[2], None)):
        try:
            dollars = float(calc_price(usage, name, provider_api_url=url).total_price)
        except (LookupError, ValueError):
            continue
        return Price(dollars, is_list_price=True) if dollars else None  # It may be priced by the minute or the image.
    return None
