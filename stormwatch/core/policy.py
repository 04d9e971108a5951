"""The policy: every kill switch in one document, which an enforcer can go on applying while the hub is away."""

import math
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Any, NamedTuple

from stormwatch.core.keys import NO_ROUTE, OTHER, Edge, Service

FORMAT = 1
ANY = "*"
MAX_SWITCHES = 500
TIGHT_RETRIES_PER_SUCCESS = 0.02
RAMP = ((0.10, 15.0), (0.25, 15.0), (0.50, 15.0))
"""The steps of a release. Each has the share of calls that are let off the switch, and how many seconds it lasts."""


class Level(StrEnum):
    """How much a switch refuses, from the mildest level to the strictest."""

    TIGHT = "tight"
    NO_RETRIES = "no-retries"
    SHED = "shed"

    @property
    def strictness(self) -> int:
        return list(Level).index(self)


class Mode(StrEnum):
    """What an agent does with a switch: ignore it, count what it would refuse, or refuse."""

    OBSERVE = "observe"
    DRY_RUN = "dry-run"
    ENFORCE = "enforce"


@dataclass(frozen=True, slots=True)
class Scope:
    """The traffic that a switch covers.

    Each part is an exact name or `*`. A target without a port covers every port of that host.
    """

    environment: str = ANY
    site: str = ANY
    service: str = ANY
    target: str = ANY
    model: str = ANY
    route: str = ANY
    client: str = ANY

    @classmethod
    def of_callers(cls, owner: Service, route: str, client: str | None) -> "Scope":
        """The scope for a client loop. If its requests have no route, a gateway can still find them by client."""
        return cls(*owner, route=ANY if client and route == NO_ROUTE else route, client=client or ANY)

    @property
    def gateway_only(self) -> bool:
        """Whether it names a route or a client, which only a gateway can match."""
        return self.route != ANY or self.client != ANY

    @property
    def names_overflow(self) -> bool:
        """Whether it names `other`, under which counts past a limit are kept. No request really has that name."""
        of_services = self.service == OTHER and OTHER in (self.environment, self.site)
        return of_services or OTHER in (self.target.lower(), self.route, self.client)

    def covers_service(self, owner: Service | Edge) -> bool:
        return (
            self.environment in (ANY, owner.environment)
            and self.site in (ANY, owner.site)
            and self.service in (ANY, owner.service)
        )

    def covers(self, edge: Edge) -> bool:
        if not (self.model in (ANY, edge.model) and self.covers_service(edge)):
            return False
        target = edge.target.lower()
        return self.target == ANY or self.target.lower() in (target, target.rpartition(":")[0] or target)


@dataclass(frozen=True, slots=True)
class SwitchRule:
    """One switch, as an enforcer holds it.

    The ramp is the gradual release that ends a switch. It starts at `ramp_at`, on the clock of whoever holds the rule.
    Clocks differ, so only the time that remains is ever sent.
    """

    id: str
    scope: Scope
    level: Level
    ramp_at: float
    share: float = 0.0  # The share of first attempts to refuse, at the level `shed`.
    status: int = 503
    retry_after: int = 30
    ramp: tuple[tuple[float, float], ...] = RAMP

    def terms_document(self) -> dict[str, Any]:
        """What the switch covers and how it refuses, as JSON."""
        return {
            "id": self.id,
            "scope": asdict(self.scope),
            "level": self.level.value,
            "share": self.share,
            "status": self.status,
            "retry_after": self.retry_after,
        }

    def released(self, now: float) -> float:
        """The share of calls that the switch no longer applies to."""
        into_ramp = now - self.ramp_at
        if into_ramp < 0:
            return 0.0
        for share, seconds in self.ramp:
            if into_ramp < seconds:
                return share
            into_ramp -= seconds
        return 1.0


class Policy(NamedTuple):
    """All the switches that are in force, and a version that changes whenever they do."""

    version: str = ""
    rules: tuple[SwitchRule, ...] = ()

    def to_document(self, now: float) -> dict[str, Any]:
        switches = [
            {
                **rule.terms_document(),
                "ramp_starts_in": round(rule.ramp_at - now, 3),
                "ramp": [{"released": share, "seconds": seconds} for share, seconds in rule.ramp],
            }
            for rule in self.rules
        ]
        return {"format": FORMAT, "version": self.version, "switches": switches}

    @classmethod
    def from_document(cls, document: Any, now: float) -> "Policy":
        """Read a policy that a hub sent. It raises ValueError unless the policy is complete and valid."""
        try:
            version = document["version"]
            if document["format"] != FORMAT or not (version.isascii() and version.isalnum()):
                raise ValueError("unknown policy format")
            if len(document["switches"]) > 2 * MAX_SWITCHES:  # Every call of the app is checked against each.
                raise ValueError("the policy has more switches than any hub allows")
            return cls(version, tuple(_rule(switch, now) for switch in document["switches"]))
        except (AttributeError, KeyError, TypeError, OverflowError) as error:
            raise ValueError(f"not a policy: {error!r}") from error


def _rule(switch: Any, now: float) -> SwitchRule:
    scope = {part.name: switch["scope"].get(part.name, ANY) for part in fields(Scope)}
    if not all(isinstance(name, str) for name in scope.values()):
        raise ValueError("the parts of a scope must be text")
    return SwitchRule(
        id=str(switch["id"]),
        scope=Scope(**scope),
        level=Level(switch["level"]),
        ramp_at=now + _number(switch["ramp_starts_in"], -math.inf, math.inf),
        share=_number(switch["share"], 0, 1),
        status=int(_number(switch["status"], 400, 599)),
        retry_after=int(_number(switch["retry_after"], 0, 3600)),
        ramp=tuple((_number(step["released"], 0, 1), _number(step["seconds"], 0, 3600)) for step in switch["ramp"]),
    )


def _number(value: Any, lowest: float, highest: float) -> float:
    if not (math.isfinite(value) and lowest <= value <= highest):
        raise ValueError(f"{value} is out of range")
    return float(value)
