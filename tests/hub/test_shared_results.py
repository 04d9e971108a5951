"""Viewers of a large fleet share slow figures, and those of a small one always get fresh ones."""

import itertools
import threading

import pytest

from stormwatch.core.keys import Edge
from stormwatch.core.policy import Scope
from stormwatch.hub.state.edge_index import EdgeIndex
from stormwatch.hub.state.shared_results import EDGES_A_SECOND, SharedResults
from tests.support.waiting import eventually

LARGE = 5 * EDGES_A_SECOND


class Shared:
    def __init__(self):
        self.now, self.runs = 1000.0, itertools.count(1)
        self.results = SharedResults(lambda: self.now)

    def get(self, edges=LARGE, work=None):
        return self.results.get("figures", edges, work or self.runs.__next__)


def test_a_small_fleets_figures_are_never_kept():
    shared = Shared()
    assert [shared.get(EDGES_A_SECOND - 1) for _ in range(3)] == [1, 2, 3]


def test_a_viewer_gets_the_last_figures_while_the_next_are_worked_out():
    shared, let_go = Shared(), threading.Event()
    assert shared.get() == 1
    shared.now += 4
    assert shared.get() == 1
    shared.now += 1
    assert [shared.get(work=lambda: let_go.wait(60) and "next") for _ in range(2)] == [1, 1]
    let_go.set()
    eventually(lambda: shared.get() == "next")


def test_figures_that_are_too_old_are_never_shown():
    shared = Shared()
    shared.get()
    shared.now += 10
    assert shared.get() == 2


EDGES = [
    Edge(environment, "", service, target, model)
    for environment, service in itertools.product(("prod", "test"), ("chat", "search"))
    for target, model in itertools.product(
        ("API.example.com:443", "api.example.com:80", "[::1]:80", "queue"), ("", "m")
    )
]


@pytest.mark.parametrize("target", ["*", "api.EXAMPLE.com", "api.example.com:443", "[::1]", "queue", "", "none"])
def test_the_index_finds_exactly_the_edges_that_a_scope_covers(target):
    index = EdgeIndex(EDGES)
    for environment, service, model in itertools.product(("*", "prod"), ("*", "chat", "none"), ("*", "m")):
        scope = Scope(environment, service=service, target=target, model=model)
        assert list(index.within(scope)) == list(filter(scope.covers, EDGES))
