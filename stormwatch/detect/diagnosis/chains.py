"""Works out how many attempts one call can become as it passes down a chain of services.

A *layer* is one place that retries: a queue's redelivery, a retry loop, or a client library. Layers multiply, so three
layers that each make 3 attempts can turn one call into 27. A *path* is a series of edges, where each edge's target is
the next edge's service. A *chain* is all of the layers along a path.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod

from stormwatch.core import sums
from stormwatch.core.counts import CounterSet
from stormwatch.core.keys import Edge, Service, describe
from stormwatch.core.storms import RetryLayer
from stormwatch.detect.diagnosis.service_resolver import ServiceResolver

Chain = tuple[RetryLayer, ...]
_Path = tuple[Edge, ...]

_MAX_DEPTH = 16
_PARTS = {"queue": "redelivery", "loop": "retry loop", "client": "client"}


def layers_of(edge: Edge, counters: CounterSet) -> Chain:
    """Return the layers that retry on one edge, outermost first."""
    if not counters[sums.RETRIES]:
        return without_retries(edge)
    client, loop = most_attempts(counters, sums.CLIENT_LAYER), most_attempts(counters, sums.LOOP_LAYER)
    if client == loop == 1 and not counters[sums.QUEUE_LAYER.names[0]]:  # A log shows retries, but not their layers.
        client = most_attempts(counters, sums.RETRY_ORDINAL)
    successes = counters[sums.ATTEMPTS] - counters[sums.FAILURES]
    if 4 * counters[sums.SUCCESS_REPEATS] > max(successes, counters[sums.RETRIES]):
        loop = 1  # Successes are often repeated too, so the loop's repeats are probably items or polls.
    seen = {"loop": loop, "client": client} if counters[sums.STACKED_RETRIES] else {"client": max(loop, client)}
    seen = {"queue": most_attempts(counters, sums.QUEUE_LAYER), **seen}
    retrying = {part: attempts for part, attempts in seen.items() if attempts > 1}
    if len(retrying) < 2:
        retrying = {"": max(retrying.values(), default=1)}
    return tuple(
        RetryLayer(edge.service, edge.target, edge.model, attempts, part) for part, attempts in retrying.items()
    )


def without_retries(edge: Edge) -> Chain:
    """Return the chain of an edge that makes one attempt for each call."""
    return (RetryLayer(edge.service, edge.target, edge.model, 1),)


def worst_paths(layers: Mapping[Edge, Chain], resolver: ServiceResolver) -> list[_Path]:
    """Return paths that together cover every edge that retries, worst first. Each takes the worst branch downward."""
    factors = {edge: worst_case(each) for edge, each in layers.items()}
    outgoing = defaultdict(list)
    for edge in layers:
        outgoing[edge.owner].append(edge)
    worst_below: dict[Service, _Path] = {}

    def severity(path: _Path) -> tuple[int, int]:
        return prod(factors[edge] for edge in path), -len(path)

    def worst_path_from(edge: Edge, depth: int) -> _Path:
        callee = resolver.callee(edge)
        if callee is None or depth > _MAX_DEPTH:
            return (edge,)
        if callee not in worst_below:
            worst_below[callee] = ()  # This ends the recursion if services call each other in a circle.
            worst_below[callee] = max(
                [(), *(worst_path_from(each, depth + 1) for each in outgoing.get(callee, ()))], key=severity
            )
        rest = worst_below[callee]
        return edge, *rest[: next((index for index, each in enumerate(rest) if each.owner == edge.owner), len(rest))]

    paths = []
    covered: set[Edge] = set()
    for path in sorted(
        (worst_path_from(edge, 0) for edge in sorted(layers) if factors[edge] > 1), key=severity, reverse=True
    ):
        if path[0] not in covered:
            paths.append(path)
            covered.update(path)
    return paths


def worst_cases(counted: Mapping[Edge, CounterSet], resolver: ServiceResolver) -> list[tuple[_Path, Chain]]:
    """Return the worst paths in all of the traffic, each with its chain."""
    if not any(counters[sums.RETRIES] for counters in counted.values()):
        return []
    layers = {edge: layers_of(edge, counters) for edge, counters in counted.items()}
    return [(path, along(path, layers)) for path in worst_paths(layers, resolver)]


def along(path: _Path, layers: Mapping[Edge, Chain]) -> Chain:
    """Return the chain of layers along a path."""
    return tuple(layer for edge in path for layer in layers[edge])


def worst_case(chain: Sequence[RetryLayer]) -> int:
    """Return the attempts that one call becomes if every layer makes its most."""
    return prod(layer.attempts for layer in chain)


def layer_to_keep(chain: Sequence[RetryLayer]) -> RetryLayer | None:
    """If several layers retry, return the one that should go on. The one nearest the target repeats the least work."""
    retrying = [layer for layer in chain if layer.attempts > 1]
    return retrying[-1] if len(retrying) > 1 else None


def name(layer: RetryLayer) -> str:
    return f"{layer.service} {_PARTS[layer.part]}" if layer.part else layer.service


def in_words(chain: Sequence[RetryLayer]) -> str:
    """Describe a chain, as in `One call from gateway can become 9 at db:5432: gateway ×3 → orders ×3 = 9.`"""
    worst, target = worst_case(chain), describe(chain[-1].target, None, chain[-1].model)
    steps = " → ".join(f"{name(layer)} ×{layer.attempts}" for layer in chain)
    sentence = f"One call from {chain[0].service} can become {worst:,} at {target}"
    return f"{sentence}: {steps} = {worst:,}." if len(chain) > 1 else f"{sentence}."


def most_attempts(counters: CounterSet, retries: sums.Histogram) -> int:
    """Return the most attempts that one call made. For a wide bucket, use the fewest that it can stand for."""
    if counters.sums.keys().isdisjoint(retries.names):
        return 1
    buckets = zip(retries.names, (0, *retries.bounds), strict=True)
    # A bucket starts one retry above the bound before it, and the first attempt adds one more.
    return max((int(below) + 2 for bucket, below in buckets if bucket in counters.sums), default=1)
