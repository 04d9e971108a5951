"""How the hub turns reported layers and seen retries into its list of risks."""

import json

import pytest

from stormwatch.core import sums
from stormwatch.core.counts import Source
from stormwatch.core.keys import Edge
from stormwatch.core.retry_layers import UNBOUNDED, CallSite, Layer, Precision, SwitchObstacle, encode_layers
from stormwatch.core.wire import Delivery, Sender, decode_delivery, encode_delivery
from stormwatch.hub.ingest.senders import SenderRegistry
from stormwatch.link import counts_exporter
from stormwatch.link.connection import HubAddress
from tests.support.clocked_hub import traffic

CHAT = Edge("prod", "", "chat", "api.example.com:443", "big")
FRONT = Edge("prod", "", "front", "chat:80")


def layer(library, attempts, where="", **more):
    return Layer(
        library, attempts if isinstance(attempts, tuple) else (attempts,) * 4, where, **{"jitter": True} | more
    )


def site(*layers, where="app.ask", timeout=30, budget=False, hosts=()):
    return CallSite(layers, where, timeout, budget, hosts)


SDK = layer("OpenAI SDK", 3)
TENACITY = layer("tenacity", 5, "app.ask")
LOOP = layer("loop", 1, "app.ask", precision=Precision.AT_LEAST)
TWELVE_SEEN = {
    sums.CLIENT_LAYER.bucket(2): 1,
    sums.LOOP_LAYER.bucket(3): 1,
    sums.RETRY_ORDINAL.bucket(11): 1,
    sums.STACKED_RETRIES: 1,
}


def report(hub, edge, *sites, process="1", kind="agent", mode="enforce", last=False):
    sender = Sender(edge.service + kind + process, kind, "host", "1", *edge.owner, mode=mode, gateway="envoy")
    body = encode_delivery(sender, hub.now, 0, [], last=last, layers=encode_layers({edge: sites}))
    hub.hub.take_delivery(decode_delivery(body))


def risk(hub, edge=CHAT):
    (found,) = (each for each in hub.get("/api/v1/risks") if (each["service"], each["target"]) == edge[2:4])
    return found


@pytest.mark.parametrize(
    ("sites", "level", "text", "fix"),
    [
        (
            [site(TENACITY, SDK), site(SDK, where="app.other")],
            "high",
            "tenacity 5 × OpenAI SDK 3 = 15",
            "Stop tenacity in app.ask from retrying, with `stop=stop_after_attempt(1)`. That leaves 3.",
        ),
        (
            [site(layer("loop", 2, "app.ask"), SDK)],
            "medium",
            "loop 2 × OpenAI SDK 3 = 6",
            "Stop the OpenAI SDK in app.ask from retrying, with `max_retries=0`. That leaves 2.",
        ),
        (
            [site(layer("backoff", UNBOUNDED, "app.ask"), SDK)],
            "high",
            "backoff unbounded × OpenAI SDK 3 = unbounded",
            "Limit backoff in app.ask to 3 attempts, with `max_tries=3`.",
        ),
        ([site(LOOP, SDK)], "unknown", "loop unknown × OpenAI SDK 3 = at least 3", "Replace the loop in app.ask with"),
        ([site(LOOP), site(SDK)], "unknown", "OpenAI SDK 3", "Replace the loop in app.ask with"),
        (
            [site(layer("LiteLLM", 3, adds=True), SDK)],
            "medium",
            "OpenAI SDK 3 + LiteLLM 2 = 5",
            "Stop LiteLLM in app.ask from retrying, with `num_retries=0`. That leaves 1.",
        ),
        (
            [site(layer("tenacity", (3, 3, 1, 1), "app.ask"), layer("urllib3 Retry", (1, 1, 1, 6)))],
            "medium",
            "urllib3 Retry 6",
            "Lower the urllib3 Retry in app.ask to 3 attempts, with `total=2`.",
        ),
        ([site(timeout=UNBOUNDED, budget=False)], "low", "no retries", "Set a timeout on the request in app.ask"),
        ([site(layer("stamina", 3, jitter=False))], "low", "stamina 3", "Add jitter to the waits of stamina"),
        ([site(SDK, budget=False)], "low", "OpenAI SDK 3", "Give the retries a budget"),
        ([site(layer("loop", 3, "app.ask"))], "low", "loop 3", "Replace the loop in app.ask with"),
        ([site(TENACITY, SDK, budget=True, timeout=600)], "low", "tenacity 5 × OpenAI SDK 3 = 15", "Set a timeout"),
        ([site(TENACITY, SDK, budget=True), site(TENACITY)], "high", "tenacity 5 × OpenAI SDK 3 = 15", "Stop tenacity"),
        (
            [site(layer("botocore", 5), budget=True)],
            "medium",
            "botocore 5",
            'Lower botocore in app.ask to 3 attempts, with `retries={"mode": "standard", "total_max_attempts": 3}`.',
        ),
    ],
)
def test_the_sum_and_the_one_change(hub, sites, level, text, fix):
    report(hub, CHAT, *sites)
    found = risk(hub)
    assert (found["level"], found["text"], found["fix"][: len(fix)]) == (level, text, fix)


def test_a_careful_service_needs_no_change(hub):
    report(hub, CHAT, site(SDK, budget=True))
    hub.run(5, traffic(CHAT))
    found = risk(hub)
    assert (found["worst_case"], found["origin"], found["missing"], found["fix"]) == (3, "configured", [], "")
    assert found["switch"] == {"reaches": True, "text": "Yes."}


def test_layers_multiply_across_services_and_the_worst_comes_first(hub):
    report(hub, CHAT, site(TENACITY, SDK))
    report(hub, FRONT, site(layer("urllib3 Retry", (2, 1, 1, 7))))
    hub.run(5, traffic(CHAT), traffic(FRONT))
    below, above = hub.get("/api/v1/risks")
    # When the provider fails, chat still accepts connections, so front's retries of those do not count.
    assert below["text"] == "front (urllib3 Retry 2) × chat (tenacity 5 × OpenAI SDK 3) = 30"
    assert above["worst_case"] == 7
    assert "Further on, at chat → api.example.com:443 (big), the worst case is 30." in above["notes"]


def test_a_service_with_no_tracing_is_joined_to_its_callers_by_its_host_header(hub):
    report(hub, CHAT, site(SDK, hosts=("10.0.0.7:8000",)))
    report(hub, FRONT._replace(target="10.0.0.7:8000"), site(TENACITY))
    assert risk(hub)["text"] == "front (tenacity 5) × chat (OpenAI SDK 3) = 15"


@pytest.mark.parametrize("obstacle", SwitchObstacle)
@pytest.mark.parametrize(("inner", "answer"), [((), "No"), ((SDK,), "Only in part")])
def test_a_layer_whose_retries_look_like_new_calls_is_not_reached(hub, obstacle, inner, answer):
    report(hub, CHAT, site(TENACITY._replace(obstacle=obstacle), *inner))
    switch = risk(hub)["switch"]
    assert not switch["reaches"]
    assert switch["text"].startswith(f"{answer}: tenacity in app.ask ")


def test_a_caller_that_was_not_read_makes_the_figure_a_floor(hub):
    report(hub, CHAT, site(SDK))
    hub.run(15, traffic(CHAT), traffic(FRONT, source=Source.OTLP, guarded=0))
    assert (risk(hub)["figure"], risk(hub)["level"]) == ("at least 3", "unknown")
    front = risk(hub, FRONT)
    assert (front["figure"], front["origin"], front["switch"]["reaches"]) == ("unknown", "unknown", False)
    assert "nothing there can apply a switch" in front["switch"]["text"]


def test_services_that_call_each_other_keep_the_callers_above_them(hub):
    back, entry = Edge("prod", "", "chat", "front:80"), Edge("prod", "", "web", "front:80")
    for edge, attempts in ((entry, 7), (FRONT, 3), (back, 2), (CHAT, 5)):
        report(hub, edge, site(layer("stamina", attempts)), process=edge.target)
    hub.run(5, *map(traffic, (entry, FRONT, back, CHAT)))
    assert risk(hub)["text"] == "web (stamina 7) × front (stamina 3) × chat (stamina 5) = 105"


def test_a_budget_stops_lowering_the_level_once_retries_get_past_it(hub):
    report(hub, CHAT, site(TENACITY, SDK, budget=True))
    hub.run(2, traffic(CHAT, retries=4, **{sums.UNREFUSABLE: 4}))
    assert risk(hub)["level"] == "high"


def test_a_dry_run_is_not_reached_by_a_switch(hub):
    report(hub, CHAT, site(SDK), mode="dry-run")
    hub.run(5, traffic(CHAT))
    assert risk(hub)["switch"]["text"].startswith("No: its processes run in the mode dry-run.")


@pytest.mark.parametrize("layers", [(LOOP, SDK), (SDK,)])
def test_more_attempts_seen_in_a_failure_outweigh_what_was_read(hub, layers):
    report(hub, CHAT, site(*layers))
    hub.run(2, traffic(CHAT, retries=11, **TWELVE_SEEN))
    found = risk(hub)
    assert (found["figure"], found["origin"], found["text"]) == ("at least 12", "seen", "12 seen in a failure")


def test_a_fix_shows_once_the_old_process_has_gone(hub):
    report(hub, CHAT, site(TENACITY, SDK))
    hub.run(2, traffic(CHAT, retries=11, **TWELVE_SEEN))
    report(hub, CHAT, site(SDK), process="2")
    hub.run(1, traffic(CHAT))
    assert risk(hub)["figure"] == "15"
    report(hub, CHAT, site(TENACITY, SDK), last=True)
    assert risk(hub)["figure"] == "3"


def test_short_jobs_are_judged_by_the_last_run_of_each_function(hub):
    for process, each in enumerate([site(TENACITY, SDK), site(TENACITY, where="app.other"), site(SDK)]):
        report(hub, CHAT, each, process=str(process), last=True)
        hub.run(1, traffic(CHAT))
    assert risk(hub)["figure"] == "5"


def test_a_mesh_multiplies_the_retries_of_the_app_above_it(hub):
    cluster = Edge("prod", "", "*", "outbound|443||api.example.com")
    report(hub, cluster, site(layer("Envoy", (3, 1, 1, 3)), where=""), kind="gateway")
    report(hub, CHAT, site(SDK))
    assert risk(hub)["text"] == "OpenAI SDK 3 × Envoy 3 = 9"
    assert risk(hub, cluster)["figure"] == "at least 3"


def test_a_gateway_is_listed_before_it_has_any_counts(hub):
    edge = Edge("prod", "", "edge", "api")
    report(hub, edge, site(layer("Envoy", 4), where=""), kind="gateway")
    found = risk(hub, edge)
    assert (found["figure"], found["switch"]["reaches"]) == ("4", True)


def test_the_page_and_the_command_show_names_as_text(hub, stormwatch_command, monkeypatch):
    assert "No calls have been seen yet" in hub.api.get("/risks").text
    report(hub, CHAT, site(layer("tenacity", 5, "<b>[red]x"), SDK, timeout=600))
    page = hub.api.get("/risks").text
    assert "tenacity 5 × OpenAI SDK 3 = 15" in page
    assert "<b>[red]" not in page
    monkeypatch.setattr("stormwatch.cli.risks.ask_hub", lambda address, method, path: hub.get(path))
    printed = stormwatch_command("risks").out
    for expected in ("HIGH  chat → api.example.com:443 (big) in prod: 15", "<b>[red]x", "a timeout under 600 s"):
        assert expected in printed
    assert json.loads(stormwatch_command("risks", "--json").out) == hub.get("/api/v1/risks")


@pytest.mark.parametrize(
    "layers", ["7", "[7]", '[{"edge": []}]', '"text"', encode_layers({CHAT: [site(layer("x", -1))]})]
)
def test_malformed_layers_are_refused_with_a_reason(layers):
    with pytest.raises(ValueError, match=r"counts|number"):
        decode_delivery(encode_delivery(Sender("1"), 0, 0, [], layers=layers))


def test_other_hubs_get_each_set_of_layers_once():
    layers, here, there = encode_layers({CHAT: [site(SDK)]}), SenderRegistry(float), SenderRegistry(float)
    for process in "123":
        here.delivered(Delivery(Sender(process), 0, 0, [], last=process == "3", layers=layers))
    there.set_remote([here.packed()])
    assert [(each.layers, each.is_here(0)) for each in there.all() if each.layers] == [(layers, True)]


def test_a_change_of_layers_is_sent_until_it_arrives_but_not_with_each_batch(sink):
    first, second = (encode_layers({CHAT: [site(each)]}) for each in (SDK, TENACITY))
    current = [first]
    rows = traffic(CHAT)(1)
    exporter = counts_exporter.CountsExporter(
        HubAddress(sink.url), lambda: Sender("1"), lambda: rows, list, layers=lambda: current[0]
    )

    def sent():
        before = len(sink.deliveries)
        assert exporter.flush(30)
        return [each.layers for each in sink.deliveries[before:] if each.layers]

    try:
        exporter.flush(30)
        assert ([each.layers for each in sink.deliveries if each.layers], sent()) == ([first], [])
        sink.go_away()
        current[0] = second
        exporter.flush(30)
        sink.come_back()
        exporter.flush(30)
        assert ([each.layers for each in sink.deliveries if each.layers], sent()) == ([first, second], [])
    finally:
        exporter.close(30)


def test_a_very_long_chain_is_cut_short_and_says_so(hub):
    edges = [Edge("prod", "", f"s{number:02}", f"s{number + 1:02}:80") for number in range(30)]
    for edge in edges:
        report(hub, edge, site(layer("stamina", 2)))
    hub.run(1, *map(traffic, edges))
    assert [risk(hub, edges[place])["figure"] for place in (2, 29)] == ["8", "at least 512"]
