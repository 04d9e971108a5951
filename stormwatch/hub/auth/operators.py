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
        return f"{self.limit}, and this covers {service} in {environment}. {self.who_can(*asked)}"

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
        scoped = [(f"the token {token.name}", token.scope) for token in able]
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
    def limit(self) -> str:
        """A clause that gives the operator's scopes."""
        return f"{self.name} may act only on {', and on '.join(map(str, self.scopes)) or 'nothing'}"

    def _others_behind_mesh(self, scope: Scope) -> set[Service]:
        """The callers of a switch's target that are not the operator's, if a mesh would cut their retries too."""
        widened = replace(scope, service=ANY)
        if self.may(widened) or scope.target == ANY or scope.model not in (ANY, ""):  # A gateway cannot see a model.
            return set()
        senders = (status.sender for status in self.hub.senders.all())
        meshes = {each.owner for each in senders if each.kind == "gateway" and each.service == ANY}
        places = {(mesh.environment, mesh.site) for mesh in meshes if serves(mesh, scope)}
        callers = {edge.owner for edge in self.hub.monitor.known_edges() if widened.covers(edge)} if places else ()
        return {each for each in callers if (each.environment, each.site) in places and not self.may(each)}
