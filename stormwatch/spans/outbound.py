"""Reads a client span as an attempt. It knows both the old and the stable names of attributes."""

import re
from dataclasses import dataclass
from functools import lru_cache

from stormwatch.core.addresses import target_of
from stormwatch.core.attempts import Attempt, Outcome
from stormwatch.core.keys import clean_name, edge_of
from stormwatch.core.notes import NoteCode
from stormwatch.core.semantics.billing import billing_sums, stage_sums
from stormwatch.core.semantics.edges import model_in_url, target_of_upstream
from stormwatch.core.semantics.likeness import (
    Intent,
    Likeness,
    likeness_of_request,
    likeness_of_rpc,
    likeness_of_statement,
)
from stormwatch.core.semantics.retries import capped_ordinal
from stormwatch.spans.headers import (
    CLIENT_SPAN_HEADERS,
    RETRY_AFTER_NAMES,
    captured_headers,
    declared_ordinal,
    quota_header_in,
    retry_after_of,
)
from stormwatch.spans.missing_status import other_tracer
from stormwatch.spans.outcomes import (
    DATABASE_NAMES,
    STATUS_NAMES,
    broken_reply,
    coded_outcome,
    http_status,
    is_conflict,
    uncoded_outcome,
    was_cancelled,
    with_failed_replies,
)
from stormwatch.spans.shapes import ShapeCache
from stormwatch.spans.span import JAVA_AWS_SDK, METHOD_NAMES, Attributes, Span, declared_count, first, integer

_RPC = ("rpc.system", "rpc.system.name")
_POOL = ("upstream_cluster.name", "upstream_cluster")
_PROVIDER = ("gen_ai.provider.name", "gen_ai.system")
_HOST = ("server.address", "net.peer.name", "http.host", "service.peer.name", "peer.service", "net.peer.ip")
_PORT = ("server.port", "net.peer.port")
_STEADY = (
    *(*STATUS_NAMES, *METHOD_NAMES, *CLIENT_SPAN_HEADERS, *RETRY_AFTER_NAMES, "retry.count"),
    *(*DATABASE_NAMES, *_RPC, *_POOL, *_PROVIDER, *_HOST, *_PORT),
    *("gen_ai.request.model", "gen_ai.operation.name", "http.request.resend_count", "retry_attempts"),
    *("rpc.method", "rpc.service", "messaging.system"),
)
_edge = lru_cache(maxsize=2048)(edge_of)  # Looking a key up costs half as much as making it.
_NOTHING_YET = 408  # A GET has no body to be slow with, so this is how a server ends a long poll.
_ORIGIN = re.compile(r"https?://[^/]{1,256}/")
_WORDS = re.compile(r"[\w.-]+(?: [\w.-]+)+")  # `peer.service` may be a name such as "Payments API".
# These operations cover a whole agent or tool run, so the requests under them are not calls to the agent's model.
_NOT_MODEL_CALLS = frozenset({"invoke_agent", "create_agent", "execute_tool", "invoke_workflow"})
_CONNECTING = re.compile(r"([\w.-]+[.-])?(connect|acquire|dial)")
_GAVE_UP = re.compile(r"after ([2-9]|\d{2,9}) attempt")
# These libraries retry inside one span unless they are told not to. Each key is the end of a scope's name.
_HIDING_LIBRARIES = {
    JAVA_AWS_SDK: NoteCode.JAVA_AWS_HIDES_RETRIES,
    "io.opentelemetry.aws-sdk-1.11": NoteCode.LIBRARY_HIDES_RETRIES,
    "io.opentelemetry.apache-httpclient-4.0": NoteCode.APACHE_HIDES_RETRIES,
    "io.opentelemetry.apache-httpclient-5.0": NoteCode.APACHE_HIDES_RETRIES,
    "aws-sdk-go-v2/otelaws": NoteCode.GO_AWS_HIDES_RETRIES,
    "io.opentelemetry.contrib.php.guzzle": NoteCode.GUZZLE_HIDES_RETRIES,
    "instrumentation.redis": NoteCode.LIBRARY_HIDES_RETRIES,
}
# These libraries can be set to retry inside one span.
_OPAQUE_LIBRARIES = (
    "instrumentation.requests",
    "instrumentation.urllib3",
    "instrumentation.grpc",
    "instrumentation-grpc",
    "io.opentelemetry.grpc-1.6",
)


@dataclass(slots=True, eq=False)
class _OutboundShape:
    """What client spans say apart from their URL or statement, their error and their times."""

    protocol: str
    target: str
    url_names_target: bool  # If so, `target` is used only when the URL has no host.
    action: int  # A hash of the method or the name.
    method: str  # The HTTP method.
    rpc: Likeness | None
    model: str | None
    status: int
    outcome: Outcome | None
    on_the_wire: bool  # The span is one HTTP request, and not an SDK's span around several.
    ordinal: int
    hidden_retries: int
    has_retry_after: bool  # It may be a date, so its value depends on when the span ended.
    may_hide_retries: bool
    hides_retries: NoteCode | None
    only_connects: bool
    other_tracer: str
    quota_headers: tuple[tuple[str, str], ...]  # Each is an attribute, and the header that it holds.
    last_origin: tuple[str, str] = ("", "")  # The latest URL up to its path, and its target, to save parsing it again.


def is_aws_call(attributes: Attributes) -> bool:
    return bool(first(attributes, *_RPC) == "aws-api")


def model_of(attributes: Attributes) -> str | None:
    """The model that attempts at or under this span call, or None if the span's parent decides."""
    operation = attributes.get("gen_ai.operation.name")
    if operation and isinstance(operation, str) and operation in _NOT_MODEL_CALLS:
        return ""
    model = attributes.get("gen_ai.request.model")
    return clean_name(model) if model else None


def attempt_of(span: Span, inherited_model: str = "") -> Attempt:
    """The attempt that a client span stands for. `inherited_model` is the model that the spans above it name."""
    attributes = span.attributes
    shape = _shapes.of(attributes, span.name, span.library)
    url = str(attributes.get("url.full") or attributes.get("http.url") or "")
    model = (inherited_model if shape.model is None else shape.model) or model_in_url(url)
    target, detail = shape.target, ""
    if shape.protocol == "http":
        detail = url or str(attributes.get("http.target") or _path_and_query(attributes))
        if "url.query" in attributes and "?" not in detail:
            detail = f"{detail}?{attributes['url.query']}"
        if shape.url_names_target:
            origin, named = shape.last_origin
            is_known = origin and detail.startswith(origin) and "@" not in detail
            target = (named if is_known else _target_in(detail, shape)) or target
    elif shape.protocol == "database":
        detail = str(attributes.get("db.query.text") or attributes.get("db.statement"))
    attempt = Attempt(  # Positional arguments take half the time of keywords.
        _edge(span.service, target, model),
        shape.protocol,
        hash((shape.action, detail)),  # A URL or a statement can be large and private, so it is not kept.
        span.start,
        span.end,
        shape.outcome or uncoded_outcome(span, shape.status, http=shape.on_the_wire),
        shape.ordinal,
        shape.hidden_retries,
        retry_after_of(span) if shape.has_retry_after else None,
        shape.may_hide_retries,
        shape.hides_retries,
        False,
        span.sampled,
        span.trace_id,
        None,
        shape.only_connects,
    )
    attempt.likeness = likeness_of_request(shape.method, detail) if shape.protocol == "http" else shape.rpc
    if shape.status == _NOTHING_YET and attempt.likeness and attempt.likeness.only_reads:
        attempt.likeness.intent = attempt.likeness.intent or Intent.WAIT
    if span.error and shape.outcome is Outcome.OK:
        attempt.outcome = broken_reply(span) or Outcome.OK
    if span.error or shape.status >= 400:
        attempt.further_sums = _further_sums(span, shape, attempt)
    if shape.quota_headers:
        attempt.quota_headers = captured_headers(attributes, shape.quota_headers)
    if shape.protocol == "database":
        attempt.query = (hash(detail), span.library)
        attempt.likeness = likeness_of_statement(span.name if detail == "None" else detail)
        attempt.conflict = attempt.outcome.failed and is_conflict(span)
    elif shape.on_the_wire:
        attempt.other_tracer = shape.other_tracer
        attempt.outcome_unknown = not (shape.status or shape.outcome or span.error)
        attempt.query_redacted = attempt.outcome.failed and "=Redacted" in detail
    if span.failed_replies:
        attempt.hidden_outcomes, attempt.outcome = with_failed_replies(span, attempt.outcome)
        attempt.hidden_retries, attempt.hides_retries = len(attempt.hidden_outcomes), None
    elif span.error_text and not (attempt.hides_retries or shape.hidden_retries) and _GAVE_UP.search(span.error_text):
        attempt.hides_retries = NoteCode.TRACED_OUTSIDE_RETRIES
    return attempt


def is_failed_connection(span: Span) -> bool:
    """Whether this is the only span of a request that could not connect. Ruby starts a client span once it has."""
    return span.error and span.name == "connect" and span.library.endswith("Net::HTTP")


def _further_sums(span: Span, shape: _OutboundShape, attempt: Attempt) -> tuple[str, ...]:
    kind = str(span.attributes.get("error.type") or "")[:200]
    name = kind or span.error_text.partition("\n")[0]
    stage = stage_sums(attempt.outcome, name, reply_began=shape.outcome is Outcome.OK)
    # An exported span does not have its parent's model yet, so its path is asked too.
    calls_model = attempt.edge.model or (attempt.likeness and attempt.likeness.intent is Intent.MODEL_CALL)
    return stage + billing_sums(shape.status, kind, calls_model=bool(calls_model))


def _path_and_query(attributes: Attributes) -> str:
    return f"{attributes.get('url.path') or ''}?{attributes.get('url.query') or ''}"


def _target_in(url: str, shape: _OutboundShape) -> str:
    target = target_of(url)
    if "@" not in url and (origin := _ORIGIN.match(url)):
        shape.last_origin = (origin[0], target)
    return target


def _read_shape(attributes: Attributes, name: str, library: str) -> _OutboundShape:
    protocol, target, action = _request(attributes, name)
    model = model_of(attributes)
    # On an SDK's own span, which covers the whole call, resend_count is a total and not an ordinal.
    resends = attributes.get("http.request.resend_count")
    whole_call = model is not None or "gen_ai.provider.name" in attributes
    own_count = integer(attributes.get("retry.count")) or (0 if whole_call else integer(resends))
    hides_retries = next((note for end, note in _HIDING_LIBRARIES.items() if library.endswith(end)), None)
    if whole_call and protocol == "other":  # It is counted only if there is no span for each request under it.
        hides_retries = NoteCode.MODEL_CALL_HIDES_RETRIES
    return _OutboundShape(
        protocol=protocol,
        target=target_of_upstream(target),
        url_names_target=not first(attributes, *_POOL),
        action=hash(action),
        method=str(first(attributes, *METHOD_NAMES))[:16],
        rpc=likeness_of_rpc(*action, cancelled=was_cancelled(attributes)) if protocol == "rpc" else None,
        model=model,
        status=http_status(attributes),
        outcome=coded_outcome(attributes),
        on_the_wire=protocol == "http" and not whole_call,
        ordinal=declared_ordinal(attributes, CLIENT_SPAN_HEADERS) or capped_ordinal(own_count or 0),
        hidden_retries=declared_count(resends if whole_call and resends else attributes.get("retry_attempts")),
        has_retry_after=not RETRY_AFTER_NAMES.isdisjoint(attributes),
        may_hide_retries=library.endswith(_OPAQUE_LIBRARIES),
        hides_retries=hides_retries,
        only_connects=protocol == "database" and _CONNECTING.fullmatch(name) is not None,
        other_tracer=other_tracer(library),
        quota_headers=tuple((key, header) for key in attributes if (header := quota_header_in(key))),
    )


_shapes = ShapeCache(_STEADY, _read_shape, lambda name: bool(quota_header_in(name)))


def _request(attributes: Attributes, name: str) -> tuple[str, str, tuple[str, ...]]:
    """The protocol, the target, and what a repeat would have in common with it besides a URL or a statement."""
    if database := first(attributes, *DATABASE_NAMES):
        return "database", _peer(attributes) or str(database), (name,)
    if system := first(attributes, *_RPC):
        method = str(first(attributes, "rpc.method") or name)
        aws_service = method.rpartition("/")[0].replace(" ", "") if system == "aws-api" else ""  # From `S3/GetObject`.
        service = str(first(attributes, "rpc.service") or aws_service or _rpc_service(method))
        return "rpc", _peer(attributes) or service, (service, method)
    method, pool = first(attributes, *METHOD_NAMES), first(attributes, *_POOL)
    if method or pool:
        return "http", str(pool or _peer(attributes)), (str(method),)
    if broker := first(attributes, "messaging.system"):
        return "messaging", _peer(attributes) or str(broker), (name,)
    return "other", _peer(attributes) or str(first(attributes, *_PROVIDER) or _rpc_service(name)), (name,)


def _peer(attributes: Attributes) -> str:
    """The target that the span's host and port attributes name."""
    host = str(first(attributes, *_HOST) or "")
    target = target_of(host, integer(first(attributes, *_PORT)))
    return host.lower() if _WORDS.fullmatch(host) else target


def _rpc_service(name: str) -> str:
    """`shop.Stock` from `/shop.Stock/Get`. Other span names may hold ids, so they never become a target."""
    match = re.fullmatch(r"/?(\w+(?:\.\w+)+)/\w+", name)
    return match[1] if match else ""
