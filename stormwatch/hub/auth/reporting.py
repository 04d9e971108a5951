"""Keeps what a token sends inside the token's scope, so that it can neither raise nor hide another team's storm."""

import json
from collections.abc import Iterable
from dataclasses import replace

from stormwatch.core.access_scope import AccessScope
from stormwatch.core.keys import Service
from stormwatch.core.retry_layers import encode_layers, read_layers
from stormwatch.core.wire import Delivery, Sender
from stormwatch.hub.errors import ForbiddenError
from stormwatch.hub.server.health import HubHealth
from stormwatch.otlp.decoded import DecodedSpans


class ReportingLimit:
    """The services that one token may report for. Counts, spans and polls for the policy all pass through here.

    Senders choose their own ids, and the ids of their processes and spans. The hub skips data whose id it has seen, so
    the ids of each scope are kept apart, in a `partition`. A new token with the same scope has the same partition.
    """

    def __init__(self, token_name: str, scope: AccessScope, health: HubHealth) -> None:
        self._token_name = token_name
        self._scope = scope
        self._health = health
        self.partition = scope.partition

    def sender(self, claimed: Sender) -> Sender:
        """The sender as the hub will know it. Raises ForbiddenError if it names a service outside the scope."""
        # A tailer may take its services' names from the log, and it enforces nothing. Its rows are still checked.
        if not (_names_no_service(claimed) or self._scope.includes(claimed.owner)):
            raise ForbiddenError(self._refuse([claimed.owner]))
        return replace(claimed, id=f"{self.partition:x}-{claimed.id}", scope=self._scope)

    def delivery(self, claimed: Delivery) -> tuple[Delivery, str]:
        """The delivery without its rows from outside the scope, and a sentence about those if there were any.

        The other rows are taken. If they were refused too, they would be sent again for ever and hide a storm.
        """
        sender, batches, refusal = self.sender(claimed.sender), claimed.batches, ""
        owners = {row.key.owner for batch in batches for row in batch.rows}
        if outside := self._outside(owners):
            refusal = self._refuse(outside)
            if outside == owners and not _names_no_service(sender):
                raise ForbiddenError(refusal)
            batches = [each._replace(rows=[r for r in each.rows if r.key.owner not in outside]) for each in batches]
        return claimed._replace(sender=sender, batches=batches, layers=self._layers(claimed.layers)), refusal

    def spans(self, claimed: DecodedSpans) -> DecodedSpans:
        """The spans, with those from outside the scope rejected. Raises ForbiddenError if that is all of them."""
        spans, rejected = claimed.spans, claimed.rejected
        if outside := self._outside({span.service for span in spans}):
            refusal, spans = self._refuse(outside), [span for span in spans if span.service not in outside]
            if not spans:
                raise ForbiddenError(refusal)
            rejected = [refusal] * (len(claimed.spans) - len(spans)) + rejected
        processes = {each: each and each._replace(partition=self.partition) for each in {s.process for s in spans}}
        for span in spans:
            span.process = processes[span.process]
        return replace(claimed, spans=spans, rejected=rejected)

    def _layers(self, claimed: str) -> str:
        """Retry layers name their own edges, so those of other services are left out."""
        call_sites = read_layers(json.loads(claimed)) if claimed else {}
        if outside := self._outside({edge.owner for edge in call_sites}):
            self._refuse(outside)
            return encode_layers({edge: sites for edge, sites in call_sites.items() if edge.owner not in outside})
        return claimed

    def _outside(self, services: set[Service]) -> set[Service]:
        return {service for service in services if not self._scope.includes(service)}

    def _refuse(self, outside: Iterable[Service]) -> str:
        """Say what was refused. The web UI shows this too, since nobody may be reading the sender's log."""
        environment, _, service = min(outside)
        where = f"in {environment!r}" if environment else "with no environment"
        refusal = (
            f"The token {self._token_name!r} may report only for {self._scope}, so the hub refused its data for "
            f"{service!r} {where}. Correct the sender's service and environment, or give it another token."
        )
        self._health.out_of_scope(self._token_name, refusal)
        return refusal


def _names_no_service(sender: Sender) -> bool:
    return sender.kind == "tailer" and not sender.service
