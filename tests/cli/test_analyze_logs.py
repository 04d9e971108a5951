import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
from datetime import datetime

import pytest

from tests.support import logs, traces
from tests.support.hub import run_cli
from tests.support.logs import START, totals

EDGES = logs.text_of("nginx-ingress-edges")
EDGES_TOTALS = (26, 36, 23, 13)
FLAPS = ("envoy-outlier-flap", "haproxy-flap")
# Each holds one 429 from an upstream that is no model. Their truth leaves it out, but the design counts it.
ONE_429 = ("haproxy-edges", "nginx-cri-edges", "nginx-docker-edges", "nginx-ingress-edges", "nginx-json-edges")


@pytest.fixture
def analyze(stormwatch_command, tmp_path):
    def run(content, *options):
        path = tmp_path / "access.log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return stormwatch_command("analyze", path, *options)

    return run


@pytest.mark.parametrize("name", logs.CAPTURES)
def test_each_capture_matches_what_its_server_counted(stormwatch_command, name):
    truth = logs.truth_of(name)
    report = stormwatch_command("analyze", logs.CAPTURES[name], "--json").json
    counted = report["totals"]

    if name.startswith("litellm-info"):  # Its truth counts a fallback as a retry.
        assert counted["failovers"] == logs.text_of(name).count("Falling back to")
        counted["calls"] -= counted["failovers"]
        counted["retries"] += counted["failovers"]
    if "visible_attempts" in truth:
        truth |= {"attempts": truth["visible_attempts"], "calls": None}
    for key in ("inbound", "attempts", "calls", "retries", "breaker_transitions"):
        assert counted[key] == truth.get(key), key
    assert counted["inbound_errors"] == truth.get("inbound_errors", 9 if name == "haproxy-edges" else None)
    by_model = truth.get("http_429_by_model", {} if name.startswith("envoy") and "edges" in name else None)
    if truth.get("model_visible") is False:
        by_model = {"": sum(by_model.values())}
    assert counted["http_429_by_model"] == ({"": 1} if name in ONE_429 else by_model)

    if truth.get("storm_starts"):
        [storm] = report["storms"]
        took = datetime.fromisoformat(storm["paged_at"]) - datetime.fromisoformat(truth["storm_starts"])
        assert 0 < took.total_seconds() <= 15
        assert storm["green_when_paged"] is ("client_retries" not in truth)
    else:
        assert [(storm["kind"], storm["severity"]) for storm in report["storms"]] == [("breaker_flap", "critical")] * (
            name in FLAPS
        )


def test_a_client_loop_is_named_by_its_route_and_client(stormwatch_command):
    name = "nginx-combined-client-loop"
    report = stormwatch_command("analyze", logs.CAPTURES[name], "--json").json

    [storm] = report["storms"]
    assert (storm["kind"], storm["route"], storm["client"]) == ("client_loop", "/api/token", "editor-plugin")
    # Four times a client gave up and began a new call 6 to 8 s later. In a log, that is a retry after a long backoff.
    assert report["totals"]["client_retries"] == logs.truth_of(name)["client_retries"] + 4


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("nginx-combined-blind", "$upstream_status"),
        ("envoy-istio-blind", "%UPSTREAM_REQUEST_ATTEMPT_COUNT%"),
        ("litellm-default-blind", "LITELLM_LOG=INFO"),
        ("litellm-payloads", "LITELLM_LOG=INFO"),
        ("worker-urllib3-tenacity", "urllib3 at DEBUG"),
        ("uvicorn-openai-default-format", "%(asctime)s"),
    ],
)
def test_a_log_that_cannot_show_a_storm_says_what_to_add(stormwatch_command, name, remedy):
    result = stormwatch_command("analyze", logs.CAPTURES[name])

    assert result.out.startswith("No verdict")
    assert "not visible in this format" in result.out
    assert remedy in result.out


def in_cri(lines, width=90):
    for line in lines:
        parts = [line[start : start + width] for start in range(0, len(line), width)]
        for tag, part in zip("P" * (len(parts) - 1) + "F", parts, strict=True):
            yield f"2026-12-25T04:59:01.5Z stdout {tag} {part}"
            yield "2026-12-25T04:59:01.5Z stderr F "


def in_docker(lines):
    return (json.dumps({"log": f"{line}\n", "stream": "stdout", "time": "2026-12-25T04:59:01.5Z"}) for line in lines)


def prefixed(prefix):
    return lambda lines: (prefix + line for line in lines)


@pytest.mark.parametrize(
    "wrap",
    [
        in_cri,
        in_docker,
        prefixed("2026-12-25T04:59:01.123456789Z "),
        prefixed("gateway-1  | "),
        prefixed("Dec 25 04:59:01 box gateway[12]: "),
        lambda lines: (json.dumps({"@timestamp": START, "stream": "stdout", "log": line}) for line in lines),
    ],
    ids=["CRI", "Docker", "kubectl", "compose", "syslog", "a shipper"],
)
@pytest.mark.parametrize(
    "name", ["nginx-json-edges", "haproxy-edges", "envoy-istio-edges", "nginx-error-edges", "uvicorn-anthropic-asctime"]
)
def test_a_wrapper_changes_no_count(analyze, name, wrap):
    text = logs.text_of(name)
    names = ("inbound", "attempts", "breaker_transitions", "http_429_by_model")

    wrapped = analyze("\n".join(wrap(text.splitlines())), "--json").json

    assert totals(wrapped, *names) == totals(analyze(text, "--json").json, *names)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(gzip.compress(EDGES.encode()), id="gzip"),
        pytest.param(bz2.compress(EDGES.encode()), id="bzip2"),
        pytest.param(lzma.compress(EDGES.encode()), id="xz"),
        pytest.param("\ufeff" + EDGES.replace("\n", "\r\n\r\n"), id="BOM, CRLF and blank lines"),
        pytest.param(EDGES.rstrip("\n"), id="no last newline"),
        pytest.param(EDGES.replace("\n", "  \n"), id="trailing spaces"),
        pytest.param(EDGES.encode().replace(b"curl", b"c\xff\xe9\x00l"), id="stray bytes"),
        pytest.param("\0" * 9000 + EDGES, id="after a truncation"),
    ],
)
def test_a_log_as_people_save_it_reads_the_same(analyze, content):
    report = analyze(content, "--json").json

    assert totals(report) == EDGES_TOTALS
    assert report["read"]["skipped"] == 0


def test_foreign_and_overlong_lines_are_skipped_and_counted(analyze):
    result = analyze(f'Starting\n{"x" * 9_000_000}\n{EDGES}{{"cut\n', "--json")

    assert totals(result.json) == EDGES_TOTALS
    assert result.json["read"] | {"logs": 0, "notes": 0, "note_codes": 0} == {
        "records": 26,
        "skipped": 3,
        "damage": [],
        "partial": True,
        "logs": 0,
        "notes": 0,
        "note_codes": 0,
    }


def test_when_most_lines_do_not_parse_one_is_shown_with_the_options(analyze):
    result = analyze(EDGES + "GET|/pay?card=4111|fine\n" * 30)

    assert result.status == 0
    assert "30 of 56" in result.err
    assert "line 27" in result.err
    assert "GET|/pay?" in result.err
    assert "4111" not in result.err
    assert "--format" in result.err


def test_another_encoding_is_refused_until_it_is_named(analyze):
    refused = analyze(EDGES.encode("utf-16"))

    assert (refused.status, refused.out) == (2, "")
    assert "--encoding" in refused.err
    assert totals(analyze(EDGES.encode("utf-16"), "--encoding", "utf-16", "--json").json) == EDGES_TOTALS


def test_a_gzip_that_is_damaged_gives_what_it_holds_and_says_so(analyze):
    packed = logs.CAPTURES["nginx-ingress-calm"].read_bytes()

    result = analyze(packed[:60_000] + b"\xff" * 99, "--json")

    assert 1000 < result.json["totals"]["inbound"] < 2113
    assert "the rest cannot be read" in result.err


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_a_file_cut_off_in_its_first_block_is_not_blamed_on_its_encoding(analyze, compress):
    result = analyze(compress(EDGES.encode())[:200])

    assert (result.status, result.out) == (2, "")
    assert "cut off" in result.err
    assert "--encoding" not in result.err


def test_there_is_no_all_clear_for_what_was_not_seen(analyze):
    calm = "".join(f"{logs.ingress_line(START + n)}\n" for n in range(400))

    assert analyze("Starting\n" + calm).out.startswith("No retry storm.")
    assert analyze("a line that did not fit\n" * 40 + calm).out.startswith("No retry storm in what could be read")
    assert analyze(gzip.compress(calm.encode() * 9)[:-20]).out.startswith("No retry storm in what could be read")
    assert analyze(calm + logs.combined_line()).out.startswith("No retry storm where retries are visible")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--format", "iis"), "ingress-nginx"),
        (("--format", "haproxy"), "--format haproxy"),
        (("--format", "$remote_addr $request"), "$status"),
        (("--format", "(?P<status>[0-9"), "regex"),
        (("--format", "(?P<size>[0-9]+)"), "`status`"),
        (("--timezone", "Mars/Olympus"), "--timezone"),
    ],
)
def test_a_wrong_option_is_named(analyze, options, cause):
    result = analyze(EDGES, *options)

    assert (result.status, result.out) == (2, "")
    assert cause in result.err


def test_the_zone_is_said_and_can_be_given(analyze):
    text = logs.text_of("haproxy-storm")

    assert "UTC was assumed" in analyze(text).out
    assert (
        analyze(text, "--timezone", "America/New_York", "--json")
        .json["storms"][0]["paged_at"]
        .startswith("2026-12-25T10:01")
    )


def test_the_config_maps_fields(analyze, tmp_path):
    (tmp_path / "config.toml").write_text('[logs.fields]\nstatus = "http.antwort"\nattempts = "versuche"\n')

    result = analyze('{"http": {"antwort": 200}, "versuche": 3}', "--config", tmp_path / "config.toml", "--json")

    assert totals(result.json) == (1, 3, 1, 2)


@pytest.mark.parametrize(
    "name",
    [
        "nginx-ingress-storm",
        "haproxy-flap",
        "nginx-combined-client-loop",
        "nginx-cri-edges",
        "uvicorn-anthropic-asctime",
    ],
)
def test_rotated_files_in_any_order_and_named_twice_give_the_same_verdict(stormwatch_command, tmp_path, name):
    lines = logs.text_of(name).splitlines(keepends=True)
    third = len(lines) // 3 + 1
    for age, start in (("", 2), (".1", 1), (".2", 0), (".3", 9)):
        path = tmp_path / f"a.log{age}"
        path.write_text("".join(lines[start * third :][:third]))
        os.utime(path, (START + start, START + start))

    report = stormwatch_command("analyze", tmp_path / "a.log", *sorted(tmp_path.glob("a.log*")), "--json").json

    whole = logs.analysed(logs.CAPTURES[name])
    assert (report["totals"], report["storms"]) == (whole["totals"], whole["storms"])


def test_a_copy_of_a_file_is_counted_once(tmp_path):
    (tmp_path / "a.log").write_text(EDGES)
    (tmp_path / "a.log.gz").write_bytes(gzip.compress(EDGES.encode()))

    report = logs.analysed(*tmp_path.glob("a.log*"))

    assert totals(report) == EDGES_TOTALS
    assert "(26 lines) was counted once" in logs.notes(report)


def test_one_outage_in_the_logs_of_several_gateways_is_no_flap(tmp_path):
    for nth, host in enumerate("abcd"):
        changes = ((START + nth, "DOWN"), (START + 60 + nth, "UP"))
        lines = (
            f"{logs.written(at)} {host} haproxy[1]: Server api/s1 is {state}, reason: x\n" for at, state in changes
        )
        (tmp_path / f"{host}.log").write_text("".join(lines))

    report = logs.analysed(*tmp_path.glob("?.log"))

    assert (report["totals"]["breaker_transitions"], report["storms"]) == (2, [])


@pytest.mark.parametrize("name", ["nginx-combined-client-loop", "uvicorn-anthropic-asctime"])
def test_an_export_with_the_newest_line_first_reads_the_same(analyze, name):
    report = analyze("\n".join(reversed(logs.text_of(name).splitlines())), "--json").json

    whole = logs.analysed(logs.CAPTURES[name])
    assert (report["totals"], report["storms"]) == (whole["totals"], whole["storms"])


def test_standard_input_is_read():
    assert totals(json.loads(run_cli("analyze", "-", "--json", input=EDGES).stdout)) == EDGES_TOTALS


def test_a_service_in_both_traces_and_a_log_is_counted_once(stormwatch_command, tmp_path):
    spans, log, config = tmp_path / "spans.json", tmp_path / "access.log", tmp_path / "config.toml"
    spans.write_text(json.dumps(traces.as_otlp(traces.storm(START, 90, failures=0))))
    log.write_text("\n".join(logs.ingress_line(START + n // 10) for n in range(900)))
    config.write_text('[logs.aliases]\nshop = "stock:8080"\n')

    both = stormwatch_command("analyze", log, spans, "--service", "chat", "--config", config, "--json").json
    apart = stormwatch_command("analyze", log, spans, "--json").json

    assert totals(both) == (900, 900, 900, 0)
    assert totals(apart) == (1800, 1800, 1800, 0)
    assert "name it with --service" in logs.notes(apart)


def test_analyze_imports_no_server_and_no_agent(tmp_path):
    """Imports are much of the time that a short log takes."""
    (log := tmp_path / "access.log").write_text(logs.ingress_line() + "\n")
    command = [sys.executable, "-X", "importtime", "-m", "stormwatch", "analyze", log]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "polars" in imported
    unneeded = {"aiohttp", "httpx", "jinja2", "opentelemetry", "psutil", "sqlalchemy", "starlette", "stormwatch.agent"}
    assert not imported & unneeded
