"""Which requests have their retry layers read."""

from types import SimpleNamespace

from stormwatch.agent.layers import call_sites, recorder
from stormwatch.core.keys import Edge

BUSY, NEW = Edge("", "", "chat", "llm:443"), Edge("", "", "chat", "db:5432")


def test_a_busy_app_is_seldom_read_and_its_new_edges_and_places_are_still_found(monkeypatch):
    now, read = [0.0], []
    monkeypatch.setattr(recorder, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(
        call_sites.CallSiteStore,
        "read",
        lambda _, edge, frame: read.append((edge, frame.f_back.f_back.f_code.co_name)) or 2,
    )
    layers = recorder.LayerRecorder()
    layers._random.seed(1)

    def send(edge):
        now[0] += 0.001
        layers.request_ended(edge)

    def usual(edge=BUSY):
        send(edge)

    def rare():
        send(BUSY)

    for _ in range(5000):
        usual()
    assert len(read) < 50
    usual(NEW)
    assert read[-1] == (NEW, "usual")
    for _ in range(100):
        usual()
        rare()
    assert (BUSY, "rare") in read
