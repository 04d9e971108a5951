"""Defines the config's table `[autopilot]`, and works out what it allows in a scope."""

from enum import StrEnum
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from stormwatch.core.policy import ANY, Level, Scope
from stormwatch.hub.config.schema import Table
from stormwatch.hub.paging.labels import matches

_CuttingLevel = Literal["tight", "no-retries"]  # The autopilot never sheds.


class AutopilotMode(StrEnum):
    """How much the autopilot may do, from the least to the most."""

    OFF = "off"
    SHADOW = "shadow"
    ACT = "act"


class Allowance(NamedTuple):
    """The mode that the autopilot has in a scope, and the level of the switches that it may set there."""

    mode: AutopilotMode
    level: Level


class AutopilotRule(Table):
    """An exception for the traffic that three names or patterns match. What it leaves out comes from `[autopilot]`."""

    environment: str = ANY
    service: str = ANY
    target: str = ANY
    mode: AutopilotMode | None = None
    highest_level: _CuttingLevel | None = None

    def touches(self, scope: Scope) -> bool:
        """Whether it could match any of the traffic in a scope."""
        return all(ANY in names or _matches(names, pattern) for names, pattern in self._parts(scope))

    def covers(self, scope: Scope) -> bool:
        """Whether it matches all of the traffic in a scope."""
        return all(
            pattern == ANY if ANY in names else _matches(names, pattern) for names, pattern in self._parts(scope)
        )

    def _parts(self, scope: Scope) -> tuple[tuple[tuple[str, ...], str], ...]:
        target = scope.target.lower()
        return (
            ((scope.environment,), self.environment),
            ((scope.service,), self.service),
            ((target, target.rpartition(":")[0] or target), self.target.lower()),  # As in a switch, a port is optional.
        )


_EVERYTHING_ELSE = AutopilotRule()


class AutopilotConfig(Table):
    """The table `[autopilot]`."""

    mode: AutopilotMode = AutopilotMode.SHADOW
    wait_seconds: Annotated[float, Field(ge=0, le=86_400)] = 120
    highest_level: _CuttingLevel = "no-retries"
    max_switches: Annotated[int, Field(ge=1, le=100)] = 10
    rules: list[AutopilotRule] = []

    @property
    def modes(self) -> set[AutopilotMode]:
        """The modes that any traffic can have."""
        return {self.mode, *(rule.mode for rule in self.rules if rule.mode)}

    def allowances(self, scope: Scope) -> set[Allowance]:
        """Every allowance that some of the traffic in a scope could have. The first rule that matches decides."""
        found = set()
        for rule in (*self.rules, _EVERYTHING_ELSE):
            if rule.touches(scope):
                found.add(Allowance(rule.mode or self.mode, Level(rule.highest_level or self.highest_level)))
                if rule.covers(scope):
                    break
        return found

    def allowance(self, scope: Scope) -> Allowance:
        """What is allowed in the whole of a scope."""
        modes, levels = zip(*self.allowances(scope), strict=True)
        return Allowance(min(modes, key=list(AutopilotMode).index), min(levels, key=lambda level: level.strictness))


def _matches(names: tuple[str, ...], pattern: str) -> bool:
    return any(matches(name, pattern) for name in names)
