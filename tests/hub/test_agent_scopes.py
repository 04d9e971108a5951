"""A token that has a scope can neither raise nor hide the storm of a service outside it."""

import json
import logging
from dataclasses import replace

import grpc
import pytest

from stormwatch.core.counts import Source
from stormwatch.core.keys import Edge
from stormwatch.core.retry_layers import CallSite, FaultKind, Layer, encode_layers
from stormwatch.core.wire import ENFORCER_HEADER, Sender, encode_batch, encode_delivery
from stormwatch.hub.config.file import Config
from stormwatch.hub.ingest.grpc_traces import _EXPORT, receiving
from stormwatch.link.outbox import deliver
from tests.support import traces
from tests.support.clocked_hub import CHAT, traffic
from tests.support.waiting import free_port

STAGING_CHAT = CHAT._replace(environment="staging")
IN_STAGING = Sender("one", environment="staging", service="chat")
IN_PROD = Sender("one", environment="prod", service="chat")
UUID = "0f8fad5b-d9cb-469f-a165-70867728950e"


@pytest.fixture
def secret(hub):
    return hub.post("/api/v1/tokens", name="staging apps", role="agent", environments=["staging"])["token"]


@pytest.fixture
def staging(hub, secret):
    return hub.client(secret)


def send(hub, client, sender, *edges, sequence=1, last=False, **made):
    rows = [row for edge in edges for row in traffic(edge, **made)(int(hub.now) - 1)]
    body = encode_delivery(sender, hub.now, 0, [encode_batch(sequence, rows)], last=last)
    return client.post("/api/v1/counts", content=body, headers={"content-type": "application/json"})


def poll(client, sender, version=""):
    headers = {ENFORCER_HEADER: json.dumps(sender.to_document()), "If-None-Match": version}
    return client.get("/api/v1/policy", headers=headers)


def spans(hub, environment, **more):
    return traces.storm(hub.now - 1, 1, per_second=1, process={"deployment.environment": environment} | more)


def export(client, made):
    return client.post("/v1/traces", json=traces.as_otlp(made))


def counted(hub):
    hub.run(8)
    return {edge["environment"] for edge in hub.get("/api/v1/status")["edges"]}


@pytest.mark.parametrize("sender", [IN_PROD, IN_STAGING, Sender("unnamed")])
def test_counts_for_another_environment_are_refused_with_the_cause(hub, staging, sender):
    reply = send(hub, staging, sender, CHAT)

    assert reply.status_code == 403
    assert "'staging apps' may report only for every service in staging" in reply.json()["error"]
    assert "so the hub refused its data" in hub.api.get("/").text
    assert counted(hub) == set()


@pytest.mark.parametrize("sender", [IN_STAGING, Sender("reads names from its log", "tailer")])
def test_the_counts_inside_the_scope_are_taken_all_the_same(hub, staging, sender):
    reply = send(hub, staging, sender, CHAT, STAGING_CHAT).json()

    assert reply["sequence"] == 1
    assert "'chat' in 'prod'" in reply["refused"]
    assert counted(hub) == {"staging"}


def test_a_token_cannot_describe_the_retry_layers_of_a_service_outside_its_scope(hub, staging):
    sites = [CallSite((Layer("tenacity", (9,) * len(FaultKind)),))]
    body = encode_delivery(IN_STAGING, hub.now, 0, [], layers=encode_layers({CHAT: sites, STAGING_CHAT: sites}))

    staging.post("/api/v1/counts", content=body, headers={"content-type": "application/json"}).raise_for_status()

    assert [each["environment"] for each in hub.get("/api/v1/risks")] == ["staging"]


def test_a_sender_logs_once_that_some_of_its_counts_were_refused(hub, staging, caplog):
    class Connection:
        def request(self, method, path, body):
            return staging.request(method, path, content=body, headers={"content-type": "application/json"}).json()

    batch = encode_batch(1, traffic(CHAT._replace(service="stray"))(int(hub.now)))
    with caplog.at_level(logging.WARNING):
        assert [deliver(Connection(), Sender("log", "tailer"), [batch]) for _ in range(2)] == [1, 1]

    assert ["'stray' in 'prod'" in each.message for each in caplog.records if each.name == "stormwatch"] == [True]


def test_using_another_senders_id_neither_skips_its_counts_nor_disconnects_it(hub, staging):
    send(hub, hub.api, IN_PROD)
    send(hub, staging, IN_STAGING, sequence=10**9, last=True).raise_for_status()

    assert [status.sender.environment for status in hub.hub.senders.here()] == ["prod"]
    assert send(hub, hub.api, IN_PROD, CHAT, sequence=2).json() == {"sequence": 2}
    assert counted(hub) == {"prod"}


def test_a_batch_counts_once_across_a_change_of_token(hub, staging):
    successor = hub.client(hub.post("/api/v1/tokens", name="next", role="agent", environments=["staging"])["token"])
    for client in (staging, successor):
        send(hub, client, IN_STAGING, STAGING_CHAT, calls=7).raise_for_status()

    assert hub.hub.monitor.totals.edges[STAGING_CHAT].counters["attempts"] == 7


def test_a_token_cannot_claim_to_enforce_a_switch_outside_its_scope(hub, staging):
    switch = hub.flip(scope={"environment": "prod", "service": "chat"})
    version = hub.get("/api/v1/policy")["version"]
    poll(hub.api, replace(IN_PROD, mode="enforce"), "older")

    assert poll(staging, replace(IN_PROD, mode="enforce"), version).status_code == 403
    assert poll(staging, replace(IN_STAGING, mode="enforce"), version).status_code == 304
    enforcers = hub.switch(switch)["enforcers"]
    assert (enforcers["enforcing"], enforcers["total"]) == (0, 1)


def test_one_teams_token_cannot_pass_for_a_gateway_of_every_service(hub):
    team = hub.client(hub.post("/api/v1/tokens", name="team", role="agent", services=["?", "team-*"])["token"])

    assert [poll(team, Sender("a", "gateway", service=name)).status_code for name in ("*", "team-a")] == [403, 200]


def test_a_proxy_in_staging_cannot_have_productions_calls_left_out(hub, staging):
    poll(staging, replace(IN_STAGING, kind="proxy", addresses=CHAT.target)).raise_for_status()
    hub.now += 2
    send(hub, hub.api, IN_PROD, CHAT, STAGING_CHAT)

    assert counted(hub) == {"prod"}


def test_a_tailer_cannot_make_another_teams_service_seem_to_be_reporting(hub, staging):
    tailer = Sender("log", "tailer", host="edge-1")
    send(hub, hub.api, tailer, CHAT, source=Source.LOG)
    for _ in range(30):
        hub.now += 20
        send(hub, staging, tailer).raise_for_status()
        hub.run(1)

    assert [entry.service for entry, _ in hub.hub.roster.stopped()] == [CHAT.owner]


def test_spans_for_another_environment_are_rejected(hub, staging):
    assert "'chat' in 'prod'" in export(staging, spans(hub, "prod")).json()["message"]
    assert export(staging, spans(hub, "prod")).status_code == 403

    partial = export(staging, spans(hub, "prod") + spans(hub, "staging")).json()["partialSuccess"]

    assert (partial["rejectedSpans"], "'chat' in 'prod'" in partial["errorMessage"]) == ("4", True)
    assert counted(hub) == {"staging"}


def test_grpc_keeps_to_the_scope_too(hub, secret):
    port = free_port()
    with (
        receiving(hub.app, replace(hub.settings, config=Config(grpc_port=port))),
        grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        call, metadata = channel.unary_unary(_EXPORT), [("authorization", f"Bearer {secret}")]
        call(traces.as_protobuf(spans(hub, "staging") + spans(hub, "prod")), metadata=metadata)
        with pytest.raises(grpc.RpcError) as refusal:
            call(traces.as_protobuf(spans(hub, "prod")), metadata=metadata)

    assert refusal.value.code() is grpc.StatusCode.PERMISSION_DENIED
    assert "may report only for" in refusal.value.details()
    assert counted(hub) == {"staging"}


def test_sending_another_teams_span_ids_first_does_not_hide_its_spans(hub, staging):
    real, [(own_resource, _, _), *_] = spans(hub, "prod"), spans(hub, "staging")
    export(staging, [(own_resource, scope, span) for _, scope, span in real]).raise_for_status()
    export(hub.api, real)

    assert counted(hub) == {"prod", "staging"}


def test_an_agent_with_another_teams_instance_id_does_not_hide_its_spans(hub, staging):
    send(hub, staging, replace(IN_STAGING, instance=UUID)).raise_for_status()
    export(hub.api, spans(hub, "prod", **{"service.instance.id": UUID}))

    assert counted(hub) == {"prod"}


def test_spans_with_another_teams_instance_id_do_not_hide_its_agents_counts(hub, staging):
    export(staging, spans(hub, "staging", **{"service.instance.id": UUID})).raise_for_status()
    rows = traffic(CHAT)(int(hub.now) - 1)
    hub.run(8)
    body = encode_delivery(replace(IN_PROD, instance=UUID), hub.now, 0, [encode_batch(1, rows)])
    hub.api.post("/api/v1/counts", content=body, headers={"content-type": "application/json"})

    assert counted(hub) == {"prod", "staging"}


def test_a_process_still_counts_once_if_its_agent_and_its_collector_have_different_scopes(hub, staging):
    send(hub, staging, replace(IN_STAGING, instance=UUID), Edge("staging", "", "chat", "db")).raise_for_status()
    export(hub.api, spans(hub, "staging", **{"service.instance.id": UUID}))
    hub.run(8)

    assert [edge["target"] for edge in hub.get("/api/v1/status")["edges"]] == ["db"]
