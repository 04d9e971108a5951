"""Decides whether counts are calm. A sender may keep calm counts for a few seconds, but it sends any others at once."""

from collections.abc import Mapping
from typing import Final

from stormwatch.core import sums

CALM_SHARE: Final = 0.1
"""Traffic is calm while its trouble is no more than this share of it. The detector judges no edge that is calm."""

# One failure and its retry are within an edge's allowance of a fifth, if they are among this many attempts.
_STRAY, _HIDES_A_STRAY = 2, 12

TRAFFIC: Final = (sums.ATTEMPTS, sums.INBOUND, sums.JOBS, sums.CAUSED)
TROUBLE: Final = (
    *(sums.FAILURES, sums.RETRIES, sums.THROTTLED, sums.BREAKER_TRANSITIONS),
    *(sums.REFUSED_RETRIES, sums.REFUSED_CALLS, sums.MARKED),
    *(sums.INBOUND_ERRORS, sums.CLIENT_FAILURES, sums.CLIENT_RETRIES),
)


def traffic_of(counted: Mapping[str, float]) -> float:
    """The attempts of an edge or a fan-out, or the requests and jobs of a route."""
    return sum(filter(None, map(counted.get, TRAFFIC)))


def trouble_of(counted: Mapping[str, float]) -> float:
    """The failures, retries, refusals and changes of breakers, all added up."""
    return sum(filter(None, map(counted.get, TROUBLE)))


def is_calm(counted: Mapping[str, float]) -> bool:
    if counted.get(sums.BREAKER_TRANSITIONS) or counted.get(sums.BILLING_ERRORS):
        return False
    trouble = trouble_of(counted)
    if not trouble:
        return True
    traffic = traffic_of(counted)
    return trouble <= CALM_SHARE * traffic or (trouble <= _STRAY and traffic >= _HIDES_A_STRAY)
