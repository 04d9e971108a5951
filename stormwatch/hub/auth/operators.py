"""Decides whether an operator may act on a scope. Every route that acts on services, and the web UI, ask here."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from stormwatch.core.access_scope import AccessScope, is_within
from stormwatch.core.keys import Service
from stormwatch.core.policy import ANY, Scope
from stormwatch.gateways.gateway import serves
from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.errors import ForbiddenError
from stormwatch.hub.switches.reach import some_of

if TYPE_CHECKING:
    from stormwatch.hub.hub import Hub

_MOST_CHOICES = 3


@dataclass(frozen=True, slots=True)
class OperatorRights:
    """What one caller may act on. Someone who is not an operator has no scopes, and so may act on nothing."""

    hub: "Hub"
    name: str  # The actor in the audit log.
    scopes: tuple[AccessScope, ...]

    def may(self, *asked: Scope | Service) -> bool:
        """Whether all of these lie inside the operator's scopes."""
        return bool(self.scopes) and all(is_within(each, self.scopes) for each in asked)

    def require(self, *asked: Scope | Service) -> None:
        """Raise ForbiddenError unless the operator may act on all of these. Call this before changing anything."""
        if refusal := self.why_not(*asked):
            raise ForbiddenError(f"{refusal} Nothing was changed.")

    def require_switch(self, scope: Scope) -> None:
        """Raise ForbiddenError unless the operator may turn on a switch with this scope, or keep it on."""
        if refusal := self.why_not_switch(scope):
            raise ForbiddenError(f"{refusal} Nothing was changed.")

    def why_not(self, *asked: Scope | Service) -> str:
        """Sentences that say what is outside the operator's scopes, and who can act on it. Otherwise it is empty."""
        outside = next((each for each in asked if not self.may(each)), None)
        if outside is None:
            return ""
        service = "every service" if outside.service == ANY else outside.service
        environment = "every environment" if outside.environment == ANY else outside.environment or "no environment"
        advice = self._how_to_narrow(outside) if isinstance(outside, Scope) else ""
        return f"{self.limit}, and this covers {service} in {environment}. {advice}{self.who_can(*asked)}"

    def why_not_switch(self, scope: Scope) -> str:
        """Like `why_not`, but it also counts the other services that a switch would reach through a mesh."""
        if refusal := self.why_not(scope):
            return refusal
        if others := self._others_behind_mesh(scope):
            return (
                f"{self.limit}. A gateway that serves every service would apply this switch to all callers of "
                f"{scope.target}, including {some_of(sorted({each.service for each in others}))}. Give * as the "
                f"target, to cover only {scope.service}. {self.who_can(scope, *others)}"
            )
        return ""

    def who_can(self, *asked: Scope | Service) -> str:
        """A sentence that names some of the operators who may act on all of these, with the most limited first."""
        able = [
            token
            for token in self.hub.token_store.valid_tokens()
            if Permission.OPERATE in token.permissions and all(token.scope.includes(each) for each in asked)
        ]
        scoped = [(f"the holder of the token “{token.name}”", token.scope) for token in able]
        oidc = self.hub.settings.config.oidc
        people = [
            (name, rule.scope)
            for rule in (oidc.access if oidc else ())
            if rule.role == "operator" and all(rule.scope.includes(each) for each in asked)
            for name in (*(f"the group {group}" for group in rule.groups), *rule.emails)
        ]
        names = list(dict.fromkeys(name for name, _ in sorted(people + scoped, key=lambda each: each[1].is_unlimited)))
        return f"Ask someone who can: {some_of(names)}." if names else "Ask whoever runs the hub."

    @property
    def is_scoped(self) -> bool:
        return not self.may(Scope())

    @property
    def limit(self) -> str:
        """A clause that gives the operator's scopes."""
        return f"{self.name} may act only on {', and on '.join(map(str, self.scopes)) or 'nothing'}"

    def _how_to_narrow(self, scope: Scope) -> str:
        """A sentence that gives the names with which the operator could act on their own part of a scope, or ""."""
        services = self.hub.monitor.known_services()
        inside = {edge.owner for edge in self.hub.monitor.edges_in(scope)}
        inside = inside or {each for each in services if scope.covers_service(each) and scope.target == ANY}
        choices = set()
        for own in filter(self.may, inside):
            service, environment = {"service": own.service}, {"environment": own.environment}
            names = next(
                each for each in (service, environment, service | environment) if self.may(replace(scope, **each))
            )
            choices.add(" and ".join(f"the {part} to {name!r}" for part, name in names.items()))
        return f"To cover only what is yours, set {', or '.join(sorted(choices)[:_MOST_CHOICES])}. " if choices else ""

    def _others_behind_mesh(self, scope: Scope) -> set[Service]:
        """The callers of a switch's target that are not the operator's, if a mesh would cut their retries too."""
        widened = replace(scope, service=ANY)
        if self.may(widened) or scope.target == ANY or scope.model not in (ANY, ""):  # A gateway cannot see a model.
            return set()
        senders = (status.sender for status in self.hub.senders.all())
        meshes = {each.owner for each in senders if each.kind == "gateway" and each.service == ANY}
        places = {(mesh.environment, mesh.site) for mesh in meshes if serves(mesh, scope)}
        edges = self.hub.monitor.known_edges() if places else ()
        callers = {edge.owner for edge in edges if _host(edge.target) == _host(scope.target)}
        return {each for each in callers if (each.environment, each.site) in places and not self.may(each)}


def _host(target: str) -> str:
    """A mesh cuts retries on every port of a host. An Istio cluster is `outbound|PORT|SUBSET|HOST`."""
    name = target.rpartition("|")[2].lower()
    return name.rpartition(":")[0] or name
