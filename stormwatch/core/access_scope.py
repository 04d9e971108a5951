"""Defines the services that a token or a person is limited to, and decides what lies inside that limit."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from stormwatch.core.keys import MAX_NAME_LENGTH, Service
from stormwatch.core.policy import ANY, Scope

_MAX_PATTERNS = 100


@dataclass(frozen=True, slots=True)
class AccessScope:
    """The services that someone may act on, or report for. Each is matched by shell patterns, such as `payments-*`.

    The hub stores these fields by name, so never rename one.
    """

    environments: tuple[str, ...] = (ANY,)
    services: tuple[str, ...] = (ANY,)

    def __post_init__(self) -> None:
        for part, patterns in (("environments", self.environments), ("services", self.services)):
            if not 1 <= len(patterns) <= _MAX_PATTERNS:
                raise ValueError(f"{part} must list from 1 to {_MAX_PATTERNS} patterns; leave it out to allow all")
            if not all(len(each) <= MAX_NAME_LENGTH and each.isprintable() for each in patterns):
                raise ValueError(f"each of the {part} must be printable text of at most {MAX_NAME_LENGTH} characters")
        if "" in self.services:  # An environment may be empty, since a service need not name one.
            raise ValueError("a pattern for services cannot be empty")

    @property
    def is_unlimited(self) -> bool:
        return ANY in self.environments and ANY in self.services

    @property
    def partition(self) -> int:
        """A number that is the same for equal scopes. The hub keeps the ids that each scope sends apart by it."""
        patterns = sorted(set(self.environments)), sorted(set(self.services))
        return int.from_bytes(hashlib.sha256(repr(patterns).encode()).digest()[:8])

    def includes(self, asked: Scope | Service) -> bool:
        """Whether this holds all that `asked` covers, including services that have not reported yet."""
        return _matches(asked.environment, self.environments) and _matches(asked.service, self.services)

    def __str__(self) -> str:
        services = "every service" if ANY in self.services else " or ".join(self.services)
        environments = " or ".join(each or "(no environment)" for each in self.environments)
        return f"{services} in {'every environment' if ANY in self.environments else environments}"


UNLIMITED = AccessScope()


def is_within(asked: Scope | Service, scopes: Sequence[AccessScope]) -> bool:
    """Whether someone who holds these scopes may act on all of `asked`, or report for it."""
    return any(scope.includes(asked) for scope in scopes)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    # The name `*` stands for every name, so a pattern such as `?`, which matches its one character, is not enough.
    return ANY in patterns or (name != ANY and any(name == each or fnmatchcase(name, each) for each in patterns))
