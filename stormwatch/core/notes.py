"""Notes tell a reader why a figure is unknown or in doubt, and what would make it known.

Each note has a code for programs and a sentence for people. Sentences can be reworded, so logic must compare only
codes. The codes appear in the status and in stored storms: add new ones, but never rename one.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple, Self


class NoteCode(StrEnum):
    """The code of a note. Its `sentence` is what people read, and may have `{fields}` for `note()` to fill in."""

    sentence: str

    def __new__(cls, code: str, sentence: str = "") -> Self:
        member = str.__new__(cls, code)
        member._value_, member.sentence = code, sentence
        return member

    def note(self, **fields: object) -> "Note":
        """Return this code with its finished sentence."""
        return Note(self, self.sentence.format(**fields))

    # A blind spot is something that a source cannot show, such as the retries of a gateway that does not log them. The
    # source reports one by adding 1 to the sum that is named after its code, in the form `blind:WHAT:SOURCE`. So these
    # codes are also part of the wire format.
    SPANS_LACK_STATUS = (
        "blind:retries:spans",
        "Failures and retries are not visible in these spans, which have no status code. Add OpenTelemetry's "
        "instrumentation for the HTTP client (for fetch, that of undici).",
    )
    LIBRARY_HIDES_RETRIES = (
        "blind:retries:library",
        "This client retries inside one span, so its retries are not visible. Turn its own retries off and retry in "
        "the app, or watch the server that it calls.",
    )
    JAVA_AWS_HIDES_RETRIES = (
        "blind:retries:java-aws",
        "The AWS SDK retries inside one span, and these spans list no failed attempts. To have them listed, set "
        "otel.instrumentation.aws-sdk.experimental-record-individual-http-error=true.",
    )
    APACHE_HIDES_RETRIES = (
        "blind:retries:apache-httpclient",
        "Apache HttpClient retries inside one span under the Java agent, so its retries are not visible. Call "
        "through `stormwatch proxy`, or set otel.instrumentation.apache-httpclient.enabled=false and build the client "
        "with the library opentelemetry-apache-httpclient-5.2 (or -4.3), which makes a span for each attempt.",
    )
    MODEL_CALL_HIDES_RETRIES = (
        "blind:retries:model-call",
        "Each of these spans covers a whole call to a model, so the SDK's retries are not visible. Add "
        "OpenTelemetry's instrumentation for the HTTP client (for fetch, that of undici).",
    )
    TRACED_OUTSIDE_RETRIES = (
        "blind:retries:wrapped",
        "An error says that this client made several attempts inside one span, so its retries are not visible. Trace "
        "each attempt instead. In go-retryablehttp, set HTTPClient.Transport to otelhttp.NewTransport.",
    )
    GO_AWS_HIDES_RETRIES = (
        "blind:retries:otelaws",
        "The AWS SDK retries inside one span, so its retries are not visible. Give the SDK an HTTP client whose "
        "transport is otelhttp.NewTransport, which makes a span for each attempt.",
    )
    GUZZLE_HIDES_RETRIES = (
        "blind:retries:guzzle",
        "Guzzle's retry middleware runs inside one span, so its retries are not visible. Install "
        "open-telemetry/opentelemetry-auto-curl, which makes a span for each attempt.",
    )
    QUERIES_REDACTED = (
        "blind:queries:dotnet",
        "These spans hide the values in each URL's query, so requests for different items can look like retries. "
        "In .NET, set OTEL_DOTNET_EXPERIMENTAL_HTTPCLIENT_DISABLE_URL_QUERY_REDACTION=true.",
    )
    BROWSER_HIDES_FAILURES = (
        "blind:retries:browser",
        "Some failures and retries are not visible in these spans, because a browser gives the status 0 alike to a "
        "request that failed, was aborted or used no-cors. Mark the failures as errors in applyCustomAttributesOnSpan.",
    )
    CLOCK_HIDES_RETRIES = (
        "blind:retries:clock",
        "Some retries cannot be told from parallel calls, because they start in the same millisecond as the failure. "
        "Wait between attempts, or send and capture a retry-count header.",
    )
    QUEUE_HIDES_RETRIES = (
        "blind:retries:queue",
        "Redeliveries are not visible in these spans, because the messages have neither an id nor a traced sender. "
        "Set messaging.message.id on the consumer's span.",
    )
    NO_SPAN_AROUND_RETRIES = (
        "blind:retries:loop",
        "The retries of a loop around this client are not visible, because no request or job span is above its calls. "
        "Add such a span, or call stormwatch.install() in a Python app.",
    )
    NGINX_HIDES_RETRIES = (
        "blind:retries:nginx",
        "The gateway's retries are not visible in this format. In nginx, add $upstream_addr and $upstream_status to "
        "log_format. If they are already there, give your log_format as --format. Other servers log no retries in "
        "this format.",
    )
    ENVOY_HIDES_RETRIES = (
        "blind:retries:envoy",
        "The gateway's retries are not visible in this format. Add %UPSTREAM_REQUEST_ATTEMPT_COUNT% as the last field.",
    )
    TRAEFIK_HIDES_RETRIES = (
        "blind:retries:traefik",
        "The gateway's retries are not visible in this format. Traefik logs RetryAttempts as 0 even when it retries. "
        "Read the access logs of the services behind it, where its retries count as a client's.",
    )
    LITELLM_HIDES_RETRIES = "blind:retries:litellm", "Retries are not visible in this format. Set LITELLM_LOG=INFO."
    APP_LOG_HIDES_RETRIES = (
        "blind:retries:python",
        "Retries are not visible in this format. Log them, as with tenacity's before_sleep_log, or call "
        "stormwatch.install() in the app.",
    )
    FIELDS_HIDE_RETRIES = (
        "blind:retries:fields",
        "Retries are not visible in this format. Add a field `attempts` (in nginx, `upstream_addr`), or `attempt` to "
        "a line for each attempt, or map yours under [logs.fields].",
    )
    BALANCER_HIDES_RETRIES = (
        "blind:retries:balancer",
        "Retries behind this load balancer are not visible in this format. Give the logs of the services behind it "
        "too.",
    )
    COUNT_NEVER_VARIES = (
        "blind:retries:constant",
        "Retries are not visible in this log, where calls that succeed all have the same count. Either that is a "
        "setting, so log the number of attempts that each call took, or the log is filtered, so give all of it.",
    )
    APP_LOG_HIDES_ATTEMPTS = (
        "blind:attempts:python",
        "Outbound attempts and retries are not visible in this format. Set the httpx logger to INFO, and the "
        "openai or anthropic logger too if you use their SDK (in LiteLLM, LITELLM_LOG=INFO).",
    )
    APP_LOG_HIDES_CALLS = (
        "blind:calls:python",
        "First attempts are not visible in this format, so these retries cannot be judged. Log every request "
        "(httpx at INFO, urllib3 at DEBUG, resilience4j's circuit breaker at DEBUG), or call stormwatch.install() in "
        "a Python app.",
    )
    LITELLM_HIDES_CALLS = (
        "blind:calls:litellm",
        "Retries are not visible in this format. Log the proxy's access lines to the same file.",
    )
    HAPROXY_HIDES_CLIENTS = (
        "blind:callers:haproxy",
        "Clients are not named in this format. Add `capture request header User-Agent len 64` to the frontend.",
    )

    # These notes are about an edge or a service.
    RETRIES_UNKNOWN = (
        "retries_unknown",
        "Retries are not visible in this source. Only a rise in attempts per request (the ratio) can show a storm.",
    )
    RETRIES_INSIDE_SPAN = (
        "retries_inside_span",
        "This client can retry inside one span, so there may be more attempts than are counted.",
    )
    SAMPLED = (
        "sampled",
        "These counts are a sample. In Python, wrap the sampler in stormwatch.CountingSampler. "
        "In a Collector, send spans to stormwatch before sampling them.",
    )
    NO_ROOT_SPAN = (
        "no_root_span",
        "Most attempts have no request or job span above them, so retries that are not declared may be missed.",
    )
    OVERLAPPING_SOURCES = (
        "overlapping_sources",
        "Two sources report this traffic, and stormwatch cannot tell whether they describe the same requests. It "
        "counts only the one that sees more. To have different processes add up, give each a service.instance.id in "
        "its OpenTelemetry resource, and give a log of other processes a service name of its own.",
    )
    CLIENTS_UNKNOWN = (
        "clients_unknown",
        "Client loops are not visible in this source. Record each request's client address, or a retry-count header.",
    )
    CLIENTS_SHARE_ADDRESS = (
        "clients_share_address",
        "Most successful requests are repeated from the same address. That happens behind a proxy or with pollers, "
        "and can hide a client loop. Record a retry-count header, or have your server trust X-Forwarded-For if a "
        "proxy of yours sets it.",
    )

    # These notes say why an edge has no verdict of its own.
    PART_OF_POOL = "part_of_pool", "This address is part of a pool that has a storm, which is named after another."
    AWAITING_LONG_CALLS = (
        "awaiting_long_calls",
        "It is not yet known whether this is a storm. Many of the attempts that have ended got 429, but long calls "
        "that began with them may still be running. It will page if the 429s go on once those have had time to end.",
    )
    FEW_STUCK_CALLS = (
        "few_stuck_calls",
        "It is not yet known whether this is a storm. The load is above the threshold, but it comes from so few "
        "calls that it may be bad luck. It will page if it goes on. A lower threshold would page sooner.",
    )
    MAY_BE_WAITING = (
        "may_be_waiting",
        "It is not yet known whether this is a storm. A fixed set of loops repeats these requests at a steady pace, as "
        "long polls and probes do. It will page if more loops keep joining them, or if one gives up.",
    )
    SHORT_WAVES = (
        "short_waves",
        "It is not yet known whether this is a storm. The load is above the threshold, but it has come in a few "
        "short waves. It will page if they go on.",
    )

    # These notes say why the state of a circuit breaker is unknown.
    BREAKER_UNKNOWN = (
        "breaker_unknown",
        "Breakers are not visible in this source. Read the gateway's error or outlier log too, "
        "or call stormwatch.breaker_changed() in the app.",
    )
    BREAKER_UNCHANGED = (
        "breaker_unchanged",
        "No breaker has changed state yet. Its state will be known from its first change.",
    )
    BREAKER_CLOSINGS_UNKNOWN = (
        "breaker_closings_unknown",
        "This source logs when a breaker opens, but not when it closes. A flap can be told from a server that stays "
        "down only if the access log is read too, and has $upstream_addr.",
    )
    BREAKER_UNCONFIRMED = (
        "breaker_unconfirmed",
        "The breaker opened and has not probed its target since, so its process may have ended. Its state will be "
        "known from its next change.",
    )

    # These notes say why a storm is only a warning, or why it was closed.
    RETRIES_WITHOUT_FAILURES = (
        "retries_without_failures",
        "The client says that these are retries, but the attempts before them did not fail. "
        "They may be hedges or redirects, or replies that broke off after their status was sent.",
    )
    MAY_BE_A_LOOP = (
        "may_be_a_loop",
        "These may be the items of a loop, not retries: successes are repeated in the same way. "
        "To tell them apart, give each call a root span of its own, "
        "or retry through tenacity, stamina or backoff after stormwatch.install().",
    )
    MAY_BE_A_CROWD = (
        "may_be_a_crowd",
        "These repeats may be polls, or many users behind one address. Too few requests succeed to be sure. "
        "A retry-count header would tell them apart.",
    )
    RISE_WITHOUT_FAILURES = (
        "rise_without_failures",
        "Each request causes more attempts than it usually does, but failures do not explain the rise. "
        "A deploy may have added calls.",
    )
    SMALL_SHARE = "small_share", "The repeats are a small part of the service's load."
    RECOVERY_UNSEEN = (
        "recovery_unseen",
        "This source never logs a recovery, so a server that stays down looks the same as one that flaps.",
    )
    WHOLE_POOL = (
        "whole_pool",
        "The client sends its retries to other addresses of the same target. These figures cover all of those "
        "addresses, and the storm is named after the one that failed most.",
    )
    SUPERSEDED = "superseded", "This warning grew into a new storm."
    DRILL_OVER = "drill_over", "The drill is over."
    IGNORED = "ignored", "The hub's config ignores this traffic, so the storm may still be going on."

    # These notes are about the log files that `stormwatch analyze` has read.
    LOG_HIDES_BREAKERS = "log_hides_breakers", "Breakers are not visible in this format. {remedy}"
    LOG_APART_FROM_TRACES = (
        "log_apart_from_traces",
        "The logs were counted as {services}, apart from the traces. "
        "If they come from a traced service, name it with --service, so that it is counted once.",
    )
    LOG_MAY_BE_A_COPY = (
        "log_may_be_a_copy",
        "{file} overlaps {original}. What they share ({lines}) was counted once.",
    )
    LOG_WRITTEN_TWICE = (
        "log_written_twice",
        "{file} has each message more than once, as when a logger has two handlers. Each was counted once.",
    )
    LOG_LOOKS_FILTERED = (
        "log_looks_filtered",
        "Every call in {file} was retried, so it looks filtered. If it is, the calls that were left out make the true "
        "load lower than it seems, and there may be no storm. Give the whole log.",
    )
    LOG_TIMES_UNREADABLE = (
        "log_times_unreadable",
        "The times in {file}, such as {example!r}, cannot be read, so storms cannot be seen. "
        "Set time_format in the config.",
    )
    LOG_HAS_NO_TIMES = (
        "log_has_no_times",
        "{file} has no times, so storms are not visible in this format. "
        "Add a time to each line (%(asctime)s in Python), or follow it with `stormwatch tail`.",
    )
    BILLING = (
        "billing",
        "The provider answers with {code}, so retrying cannot help; this is billing. "
        "Add credit or raise the spending limit.",
    )
    LOG_ZONE_GIVEN = "log_zone_given", "Times in {file} have no zone: they were read as {zone}."
    LOG_ZONE_ASSUMED = "log_zone_assumed", "Times in {file} have no zone: UTC was assumed; see --timezone."
    LOG_DATE_ASSUMED = (
        "log_date_assumed",
        "Times in {file} have no {part}: it was assumed from when the file was last written.",
    )
    LOG_LINES_SKIPPED = "log_lines_skipped", "Skipped {lines} of {file}, the first being line {line}: {reason}."


UNDECIDED = frozenset(
    {NoteCode.AWAITING_LONG_CALLS, NoteCode.FEW_STUCK_CALLS, NoteCode.MAY_BE_WAITING, NoteCode.SHORT_WAVES}
)
"""An edge with one of these notes may have a storm, so no screen may say that there is none."""

HIDE_RETRIES = frozenset(code for code in NoteCode if code.startswith(("blind:retries:", "blind:calls:")))
"""Where a source reports one of these blind spots, a storm could be missed."""

REMEDIES = {code.value: code.sentence for code in NoteCode if code.startswith("blind:")}
"""For the code of each blind spot, one sentence that says what is hidden, followed by the way to show it."""


class Note(NamedTuple):
    """A note that is ready to show: its code, and its sentence with every field filled in."""

    code: NoteCode
    text: str


def note_fields(notes: Iterable[Note]) -> dict[str, list[str]]:
    """Return the status's `notes` and `note_codes`. The two lists are in the same order, and no note is repeated."""
    distinct = dict.fromkeys(notes)
    return {"notes": [note.text for note in distinct], "note_codes": [note.code.value for note in distinct]}
