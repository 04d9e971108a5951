"""Removes what container runtimes, syslog and log shippers put around a line, and keeps their time as `stamp`."""

import re
from collections.abc import Iterable, Iterator

import polars as pl

from stormwatch.logs.chunks import MAX_LINE
from stormwatch.logs.events import Memory, learn, stack, without
from stormwatch.logs.fields import FieldNames
from stormwatch.logs.layout import named_groups
from stormwatch.logs.records import Record, json_records, tabulate
from stormwatch.logs.requests import first_given, http_status, with_aborts
from stormwatch.logs.tables import DECORATION

_ISO = r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:.]+(?:Z|[+-][0-9]{2}:?[0-9]{2})"
_SYSLOG_TIME = r"[A-Z][a-z]{2} [ 0-9][0-9] [0-9:]{8}(?:\.[0-9]+)?"
_TAG = r"[\w./-]*(?:\[[\w.-]+\])?: "
_CRI = rf"^(?P<stamp>{_ISO}) (?P<stream>stdout|stderr) (?P<tag>[FP])(?: |$)"
_PREFIX = (
    rf"^(?:[\w.@-]+ +\| (?:(?P<compose>{_ISO}) )?|\[pod/[^ ]+\] "  # docker compose logs, kubectl logs --prefix.
    rf"|<[0-9]+>1 (?P<rfc5424>{_ISO}) (?:[^ ]+ ){{4}}(?:-|\[[^\]]*\]) "
    rf"|<[0-9]+>(?P<rfc3164>{_ISO}|{_SYSLOG_TIME}) (?:[^ ]+ )??{_TAG}"
    rf"|(?P<syslog>{_ISO}|{_SYSLOG_TIME}) (?:[^ ]+ )?[a-z]{_TAG}"  # A tag with a capital may be an app's own words.
    rf'|(?P<kubectl>{_ISO}) (?:\{{(?:\w+=".*?")?\}} +)?)'  # logcli adds the labels.
)
# stern writes the pod and the container, after the namespace if it follows several.
_STERN = r"(?:[a-z0-9-]+ )?[a-z0-9][a-z0-9.-]* [a-z0-9][a-z0-9-]* "
_SHORT_TIME = r"[0-9]{2}-[0-9]{2} [0-9:]{8} "  # This is stern's `--timestamps=short`.
# An app's own words can look like such names. So they are believed only if one has a hyphen, or all lines have them.
_PLAIN_WORDS = r'^(?:[a-z0-9.]+ ){2,3}\{"'
_KUBETAIL = r"\[[a-z0-9.]+-[a-z0-9. -]+\] "
# The other formats are found behind any prefix. JSON is found only behind these, since an app's message may end with a
# reply's body.
_BEFORE_JSON = (
    rf"^(?:(?P<spaced>{_ISO}) [^ {{]+ "  # aws logs tail.
    rf"|(?:{_STERN}|{_KUBETAIL})(?:(?P<stern>{_ISO}) |{_SHORT_TIME})?"
    r"|(?P<tabbed>[0-9][0-9TZ/:. +-]+)\t(?:[^\t]*\t)*)"  # Grafana's download, Caddy's and zap's console format.
    r'(?P<line>\{".*)'
)
# A prefix that ends in a tab, or in the colon of `grep -n`, would pass for part of the caller's address.
_BEFORE_CALLER = (
    r"^(?:(?:[^\t]*\t)+(?P<after_tab>[0-9a-f.:]+ - [^ ]+ \[.*)"
    r"|(?:[\w./-]+:){1,2}(?P<after_colon>[0-9]+\.[0-9.]+ - [^ ]+ \[.*))"
)
# A gateway's line that is a cell of a CSV is known by the doubled quotes around its request, whatever the header says.
_REQUEST_IN_CELL = r'""[A-Z]+ [^ ]+ HTTP/[0-9.]+""'
_CELL = rf'(?:^|[,;\t])"(?P<cell>(?:[^"]|"")*{_REQUEST_IN_CELL}(?:[^"]|"")*)"(?:[,;\t]|$)'
_MAY_BE_WRAPPED = (
    rf"^(?:[{{<]|{_ISO} |{_SYSLOG_TIME} |[0-9][0-9TZ/:. +-]+\t|[\w.@-]+ +\| |\[pod/|(?:{_STERN}|{_KUBETAIL})[{{0-9]"
    r"|[\w./-]+(?:\t|:[0-9]))"
)
UNCOLOURED = pl.col("line").str.replace_all(r"\x1b\[[0-9;]*m", "")  # This is a line without its colour codes.
# Go's structured loggers keep the request of these messages in fields, so they are filled in like Serilog's templates.
_TEMPLATES = {
    "performing request": "performing request url={url}",
    "retrying request": 'retrying request request="{request}"',
}
_TEMPLATE_KEYS = ("@mt", "MessageTemplate")
_PLACEHOLDER = re.compile(r"\{[@$]?(\w+)(?:[:,][^{}]*)?\}")
_MAX_DEPTH = 4


def unwrapped(lines: pl.DataFrame, names: FieldNames, memory: Memory, *, prefixes: bool = True) -> pl.DataFrame:
    """Return the lines without their wrappers, as the columns `n`, `line` and, if any wrapper had a time, `stamp`.

    A line that a runtime split into parts is joined, and gets the number of its last part.
    """
    done = []
    if prefixes:
        learn(memory, "not_stern", lines, ~pl.col("line").str.contains(f"^{_STERN}|{DECORATION}"))
    if prefixes and lines["line"].str.contains('""', literal=True).any():
        cell = pl.col("line").str.extract(_CELL).str.replace_all('""', '"', literal=True)
        lines = lines.with_columns(line=pl.coalesce(cell, "line"))
    # Wrappers can be nested, so each pass removes one layer. `done` collects the lines that have none left.
    for _ in range(_MAX_DEPTH):
        wrapped = lines.filter(pl.col("line").str.contains(_MAY_BE_WRAPPED))
        if not wrapped.height:
            break
        done.append(without(lines, wrapped))
        opened = []
        for unwrap in (_cri, _envelopes, _prefixed_json, _prefixed, _before_caller) if prefixes else (_cri, _envelopes):
            parts = unwrap(wrapped, names, memory) if wrapped.height else wrapped
            if parts.height:
                parts = _with_outer_stamp(parts, wrapped)
                wrapped = without(wrapped, parts)
                opened.append(_joined(parts, memory))
        done.append(wrapped)
        lines = stack(opened)
        if not lines.height:
            break
        lines = lines.with_columns(UNCOLOURED)
    return stack([*done, lines])


def _cri(lines: pl.DataFrame, *_: object) -> pl.DataFrame:
    """Unwrap Kubernetes' container format, `TIME STREAM TAG LINE`. The tag P marks a part of a longer line."""
    parts = pl.col("line").str.splitn(" ", 4).struct
    return lines.filter(pl.col("line").str.contains(_CRI)).select(
        "n", stamp=parts[0], stream=parts[1], partial=parts[2] == "P", line=parts[3].fill_null("")
    )


def _envelopes(lines: pl.DataFrame, names: FieldNames, memory: Memory) -> pl.DataFrame:
    """Unwrap JSON whose message is the real line.

    JSON with its own status or breaker is a record, and is left alone.
    """
    # A regex picks out the lines that have a message key, so that other JSON is not decoded twice.
    keys = "|".join(pl.escape_regex(key).replace("_", "_?") for key in sorted(names.message_keys))
    has_message = pl.col("line").str.contains(rf'(?i)[".@_](?:{keys})"\s*:\s*\[?"')
    lines = lines.filter(pl.col("line").str.starts_with("{"), has_message)
    opened = []
    for fields in tabulate(_rendered(json_records(lines)), names):
        has = set(fields.columns)
        is_attempt = "attempt" in has and ("status" in has or ("error" in has and has & {"path", "target", "model"}))
        if "message" not in has or "call_id" in has or is_attempt or has >= {"breaker", "state"}:
            continue
        text = pl.col("message")
        docker = {}
        # Docker ends each whole message with a newline, so a message without one is a part. A shipper that keeps
        # Docker's keys strips every newline, so this rule applies only once a newline has been seen.
        if "stream" in has and learn(memory, "docker", fields, text.str.ends_with("\n")):
            docker = {"stream": pl.col("stream"), "partial": ~text.str.ends_with("\n")}
        # A shipper's `status` may be a log level such as "info". Only an HTTP status makes the line a record.
        envelopes = with_aborts(fields).filter(http_status(first_given(fields, "status")).is_null())
        line = text.str.strip_chars_end("\r\n").str.replace_all("\n", " ", literal=True)
        opened.append(envelopes.select("n", stamp=first_given(fields, "time", "date", "stamp"), line=line, **docker))
    return stack(opened)


def _rendered(records: Iterable[Record]) -> Iterator[Record]:
    """Give each record whose message is only a template a `message` with the values filled in."""
    for number, record in records:
        template = next((record[key] for key in _TEMPLATE_KEYS if key in record), None)
        template = template or _TEMPLATES.get(str(record.get("msg") or record.get("@message") or record.get("message")))
        if isinstance(template, str):
            parts = _PLACEHOLDER.split(template)
            parts[1::2] = (str(record.get(name, record.get(f"Properties.{name}", ""))) for name in parts[1::2])
            yield number, {**record, "record.message": "".join(parts)}
        else:
            yield number, record


def _prefixed(lines: pl.DataFrame, *_: object) -> pl.DataFrame:
    """Remove a prefix of syslog, Docker Compose, kubectl or logcli. At most one of the groups holds a time."""
    stamp = pl.coalesce("compose", "rfc5424", "rfc3164", "syslog", "kubectl")
    return named_groups(lines, _PREFIX + "(?P<text>.*)").select("n", stamp=stamp, line="text")


def _prefixed_json(lines: pl.DataFrame, _: FieldNames, memory: Memory) -> pl.DataFrame:
    """Remove a prefix that starts with a time from a line that ends with a JSON object."""
    lines = lines.filter(pl.col("line").str.ends_with("}"))
    if memory.get("not_stern"):
        lines = lines.filter(~pl.col("line").str.contains(_PLAIN_WORDS))
    return named_groups(lines, _BEFORE_JSON).select("n", stamp=pl.coalesce("spaced", "stern", "tabbed"), line="line")


def _before_caller(lines: pl.DataFrame, *_: object) -> pl.DataFrame:
    """Remove a prefix that touches the address at the start of an access line."""
    line = pl.coalesce("after_tab", "after_colon")
    return named_groups(lines, _BEFORE_CALLER).select("n", stamp=pl.lit(None, pl.String), line=line)


def _with_outer_stamp(parts: pl.DataFrame, outer: pl.DataFrame) -> pl.DataFrame:
    """Prefer the time of the outer wrapper, since a runtime's time has a zone and that of the JSON inside may not."""
    if "stamp" not in outer:
        return parts
    joined = parts.join(outer.select("n", outer="stamp"), on="n", maintain_order="left")
    return joined.with_columns(stamp=pl.coalesce("outer", "stamp")).drop("outer")


def _joined(parts: pl.DataFrame, memory: Memory) -> pl.DataFrame:
    """Join the parts of lines that a runtime split. A stream's unfinished line waits in `memory` for the next batch."""
    waiting: dict[str, str] = memory.setdefault("partial", {})
    if "partial" not in parts or not (waiting or parts["partial"].any()):
        return parts.select("n", "stamp", "line")
    whole = []
    for number, stamp, line, stream, partial in parts.select("n", "stamp", "line", "stream", "partial").iter_rows():
        text = waiting.pop(stream, "") + line
        if partial and stream in ("stdout", "stderr"):
            waiting[stream] = text[: MAX_LINE + 1]
        else:
            whole.append((number, stamp, text))
    return pl.DataFrame(whole, {"n": pl.Int64, "stamp": pl.String, "line": pl.String}, orient="row")
