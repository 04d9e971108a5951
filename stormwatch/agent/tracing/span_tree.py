"""Links spans to their ancestors as they start, so that each can be counted without waiting for them."""

from weakref import ref

from stormwatch.core.attempts import Attempt, Outcome
from stormwatch.guard.runtime.failure_cache import FailureCache
from stormwatch.spans.inbound import is_request, request_of
from stormwatch.spans.matcher import RetryMatcher
from stormwatch.spans.outbound import attempt_of, model_of
from stormwatch.spans.outcomes import broken_reply
from stormwatch.spans.root_state import RootSpanState
from stormwatch.spans.span import CLIENT, INTERNAL, SERVER, Attributes, Span, SpanKind

_MAX_DEPTH = 64
_FIRST_SWEEP = 256


class SpanNode:
    """A span's place in the tree under its root, which is the inbound request or job that this process is serving."""

    __slots__ = (
        "__weakref__", "answered", "attempts_open", "attributes", "covered", "depth", "ended", "failure_cache",
        "inherited_model", "kind", "parent", "root", "state",
    )  # fmt: skip

    def __init__(self, kind: SpanKind, attributes: Attributes, parent: "SpanNode | None") -> None:
        self.kind = kind
        self.attributes = attributes  # This is a live view, because an outer span may name its model after it starts.
        self.covered = False  # Whether a request is counted beneath this span, so that it must not be counted too.
        self.ended = False
        # A span is counted a little after it ends, so these two keep what was true at its end.
        self.attempts_open = False  # Whether a guarded request under this root was still running.
        self.inherited_model = ""
        self.answered: Attempt | None = None  # If this is an SDK's span, the last request under it, if that succeeded.
        self.failure_cache: FailureCache | None = None  # The guard sets this on a root.
        self.root: SpanNode | None = None  # This is None if the span is itself a root.
        self.parent: SpanNode | None = None
        self.depth: int = 0
        if parent is None or (kind is not CLIENT and is_request(kind, parent.kind)):
            # This is the retry matcher's state, which all the spans under one root share.
            self.state: RootSpanState = RootSpanState(kind)
            return
        self.state, self.root = parent.state, parent.root or parent
        # A task that spawns its successor under its own span would otherwise keep every span before it alive.
        if parent.depth < _MAX_DEPTH:
            self.parent, self.depth = parent, parent.depth + 1
            if kind is CLIENT and not parent.covered:
                parent.cover()

    def cover(self) -> None:
        """Note that a request is counted under this span, so that client spans around it do not count it again."""
        node: SpanNode | None = self
        while node is not None and not node.covered:
            node.covered = not node.ended  # An ended span may be waiting to be counted, and must not change.
            node = node.parent

    def model(self) -> str:
        """The model that the nearest span names, starting with this one. A server span's model is not inherited."""
        node: SpanNode | None = self
        while node is not None and node.kind is not SERVER:
            if (model := model_of(node.attributes)) is not None:
                return model
            node = node.parent
        return ""


class SpanTree:
    """The spans that are open. It passes each finished root or client span to the retry matcher."""

    def __init__(self, matcher: RetryMatcher) -> None:
        self._matcher = matcher
        # Each node is owned by its span, so one that never ends is freed once the app lets go of it.
        self.open: dict[int, ref[SpanNode]] = {}
        self._sweep_at = _FIRST_SWEEP

    def add(self, span_id: int, node: SpanNode) -> None:
        """Add a span that has started. The caller need not hold the reporter's lock."""
        self.open[span_id] = ref(node)
        if len(self.open) > self._sweep_at:
            self._sweep()

    def take(self, span_id: int, failed: bool) -> SpanNode | None:
        """Remove a span that has ended, and return its node if it is to be given to `end`.

        The caller need not hold the lock.
        """
        node = reference() if (reference := self.open.pop(span_id, None)) else None
        if node is None:
            return None
        node.ended = True
        if node.kind is CLIENT and not node.covered:
            if node.parent and node.parent.kind is not SERVER:
                node.inherited_model = node.parent.model()
        elif node.root is None:
            node.attempts_open = node.failure_cache is not None and node.failure_cache.in_flight > 0
        elif not (failed and node.covered):  # If it failed, the reply to the request under it may have broken off.
            return None
        return node

    def end(self, node: SpanNode, span: Span) -> Attempt | None:
        """Count a finished client span as an attempt, which is returned, or a finished root as an inbound request."""
        if node.answered and (outcome := broken_reply(span)):
            self._matcher.reply_broke(node.state, node.answered, outcome, span.end)
        if node.kind is CLIENT and not node.covered:
            parent = node.parent if node.parent and node.parent.kind is not SERVER else None
            attempt = attempt_of(span, node.inherited_model)
            self._matcher.attempt(node.state if node.root else None, attempt)
            # Middleware may put spans of its own between a model's span and its request.
            while attempt.edge.model and parent and parent.kind is INTERNAL and model_of(parent.attributes) is None:
                parent = parent.parent
            if parent and (parent.kind is CLIENT or (attempt.edge.model and model_of(parent.attributes))):
                parent.answered = attempt if attempt.outcome is Outcome.OK and attempt.protocol == "http" else None
            return attempt
        if node.root is None:
            self._matcher.request(node.state, request_of(span), attempts_open=node.attempts_open)
        return None

    def _sweep(self) -> None:
        """Forget the spans that were freed without ending. This costs less than a callback on each reference."""
        for span_id, reference in self.open.copy().items():
            if reference() is None:
                self.open.pop(span_id, None)
        self._sweep_at = max(2 * len(self.open), _FIRST_SWEEP)
