"""Nested client spans count once, whether they are linked as they start or put together from exports."""

from hypothesis import given
from hypothesis import strategies as st

from stormwatch.agent.tracing.span_tree import SpanNode, SpanTree
from stormwatch.core import sums
from stormwatch.core.counts import total
from stormwatch.otlp.assembler import TraceAssembler
from stormwatch.spans.span import SpanKind
from tests.support.made_spans import Counted, sent, served, span

WRAPPERS = st.lists(st.sampled_from([SpanKind.CLIENT, SpanKind.INTERNAL]), max_size=3)
STATUSES = st.lists(st.sampled_from([200, 429, 503]), min_size=1, max_size=4)


def trace_of(calls):
    """Parents first. Each call is its attempts, under a span that names the model and any other wrappers."""
    spans = [served(0, end=100, span_id=1)]
    for number, (wrappers, statuses) in enumerate(calls):
        start, parent = 1 + 10 * number, 1
        for depth, kind in enumerate([SpanKind.CLIENT, *wrappers]):
            attributes = {} if depth else {"gen_ai.request.model": "gpt-4o"}
            ids = {"span_id": len(spans) + 1, "parent_id": parent}
            spans.append(span(kind, start + depth / 10, start + 9 - depth / 10, attributes, **ids))
            parent = len(spans)
        for later, status in enumerate(statuses, 1):
            spans.append(sent(start + later, status, span_id=len(spans) + 1, parent_id=parent))
    return spans


def in_process(spans):
    result, nodes = Counted(), {}
    tree = SpanTree(result.matcher)
    for each in spans:
        nodes[each.span_id] = SpanNode(each.kind, each.attributes, nodes.get(each.parent_id))
        tree.add(each.span_id, nodes[each.span_id])
    for each in sorted(spans, key=lambda each: each.end):
        if node := tree.take(each.span_id, each.error):
            tree.end(node, each)
    return result


@given(st.lists(st.tuples(WRAPPERS, STATUSES), max_size=4), st.randoms(use_true_random=False))
def test_only_the_innermost_count_and_they_get_the_model(calls, draw):
    spans, statuses = trace_of(calls), [status for _, each in calls for status in each]
    result = in_process(spans)
    counted = result.total(model="gpt-4o")
    assert (counted[sums.ATTEMPTS], counted[sums.HTTP_429]) == (len(statuses), statuses.count(429))
    assert counted[sums.RETRIES] == sum(status != 200 for status in statuses[:-1])

    assembler = TraceAssembler()
    assembler.add(draw.sample(spans * 2, 2 * len(spans)))
    assert total(row.counters for row in assembler.finish()).sums == result.total().sums
