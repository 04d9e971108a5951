"""Tells the templates which buttons to offer a visitor, and who can do the rest."""

from dataclasses import asdict, fields

from stormwatch.core.policy import ANY, Level, Scope
from stormwatch.detect.report import Document
from stormwatch.hub.auth.operators import OperatorRights


class PageRights:
    """A visitor's rights, asked about the documents that templates hold. Each has the parts of a scope as its keys."""

    def __init__(self, rights: OperatorRights) -> None:
        self._rights = rights
        self.is_operator = bool(rights.scopes)

    def may(self, scope: Document) -> bool:
        return self._rights.may(_scope(scope))

    def may_switch(self, scope: Document) -> bool:
        return self.is_operator and not self.why_not_switch(scope)

    def why_not_switch(self, scope: Document) -> str:
        return self._rights.why_not_switch(_scope(scope))

    def who_can(self, scope: Document) -> str:
        return self._rights.who_can(_scope(scope))

    def own_offer(self, offer: Document, steps: list[Document], edge: Document) -> Document:
        """The switch to fill the form with. If the best one is another team's, it is the best of the visitor's own."""
        on_edge = [offer | {"level": Level.NO_RETRIES.value, "scope": asdict(_scope(edge))}] if edge["target"] else []
        choices: list[Document] = [offer, *(step["offer"] for step in steps if not step["switch"]), *on_edge]
        return next((each for each in choices if self.may_switch(each["scope"])), offer)


def _scope(document: Document) -> Scope:
    return Scope(**{part.name: name for part in fields(Scope) if (name := document.get(part.name, ANY)) is not None})
