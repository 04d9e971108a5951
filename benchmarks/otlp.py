"""CPU for a span taken over OTLP, retry matching included, beside decoding the protobuf and walking its attributes.

    python -m benchmarks.otlp

The spans are the captures in tests/captures/spans, under new trace ids, in batches of 512 as an SDK sends them.
"""

import gc
import random
import statistics
import time

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from stormwatch.hub.server.process import tune_interpreter
from stormwatch.otlp.assembler import TraceAssembler
from stormwatch.otlp.from_protobuf import decode_protobuf
from tests.support import traces

BATCH = 512
ROUNDS = 15


def batches(copies: int) -> tuple[list[bytes], int]:
    captured = [
        ExportTraceServiceRequest.FromString(traces.as_protobuf(traces.spans_of(name))) for name in traces.NAMES
    ]
    bodies, spans = [], 0
    for copy in range(copies):
        for capture in captured:
            for start in range(0, len(capture.resource_spans), BATCH):
                request, scopes = ExportTraceServiceRequest(), {}
                for each in capture.resource_spans[start : start + BATCH]:
                    [scope] = each.scope_spans
                    key = each.resource.SerializeToString(), scope.scope.name
                    if key not in scopes:
                        scopes[key] = request.resource_spans.add(resource=each.resource).scope_spans.add(
                            scope=scope.scope
                        )
                    scopes[key].spans.extend(scope.spans)
                    scopes[key].spans[-1].trace_id = copy.to_bytes(2) + scope.spans[0].trace_id[2:]
                    spans += 1
                bodies.append(request.SerializeToString())
    return bodies, spans


def walk(bodies: list[bytes]) -> None:
    for body in bodies:
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            for scope in resource.scope_spans:
                for span in scope.spans:
                    {pair.key: getattr(value := pair.value, value.WhichOneof("value")) for pair in span.attributes}


def ingest(bodies: list[bytes]) -> TraceAssembler:
    assembler = TraceAssembler()
    for second, body in enumerate(bodies):
        assembler.add(decode_protobuf(body).spans, second / 20)
        if second % 20 == 0:
            assembler.release(second / 20)
    assert assembler.finish()
    return assembler


def cpu(work, bodies: list[bytes]) -> float:
    gc.collect()
    started = time.process_time()
    kept = work(bodies)
    gc.collect(0)  # A short run would otherwise leave this to be paid for later, while a long one pays for it itself.
    seconds = time.process_time() - started
    del kept
    return seconds


def main() -> None:
    chance = random.Random(1)
    loads = [batches(copies) for copies in (2, 20)]
    tune_interpreter()
    runs = [(work, size) for work in (walk, ingest) for size in range(len(loads))]
    rounds = [
        {(work, size): cpu(work, loads[size][0]) for work, size in chance.sample(runs, len(runs))}
        for _ in range(ROUNDS)
    ]
    for size, (_, spans) in enumerate(loads):
        ours, peer = (statistics.median(each[work, size] for each in rounds) / spans for work in (ingest, walk))
        ratio = statistics.median(each[walk, size] / each[ingest, size] for each in rounds)
        print(
            f"{spans:>7,} spans: {1e6 * ours:.1f} µs a span ({1 / ours:,.0f} a second), "
            f"peer {1e6 * peer:.1f} µs: {ratio:.2f} of its rate"
        )
    growth = statistics.median(each[ingest, 1] / each[ingest, 0] for each in rounds)
    print(f"Ten times the spans cost {growth:.1f} times the CPU.")


if __name__ == "__main__":
    main()
