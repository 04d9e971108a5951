"""Works out the size of an edge's usual call, from the tokens that its spans have reported."""

from typing import NamedTuple

from stormwatch.core import sums
from stormwatch.core.keys import Edge
from stormwatch.detect.traffic.totals import TrafficTotals


class CallSize(NamedTuple):
    """The mean number of tokens in one call."""

    input_tokens: float
    output_tokens: float
    cached_tokens: float  # The part of the input that came from the provider's cache.


def usual_call(totals: TrafficTotals, edge: Edge) -> CallSize | None:
    """The result is None if no span of this edge has reported tokens."""
    running = totals.edges.get(edge)
    if running is None or not (calls := running.counters[sums.METERED_CALLS]):
        return None
    names = (sums.INPUT_TOKENS, sums.OUTPUT_TOKENS, sums.CACHED_TOKENS)
    return CallSize(*(running.counters[name] / calls for name in names))
