"""CPU and delay of `stormwatch tail` when the same lines go to many files, against when they go to one.

Run from the repository's root: python -m benchmarks.tail [--files N] [--rate N] [--seconds N] [--formats NAME...]
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil

from benchmarks.pairs import machine
from stormwatch.core import sums
from stormwatch.core.wire import decode_delivery
from tests.support.logs import haproxy_line, ingress_line, written

WARM_UP_SECONDS = 10


def _ingress(now, number, retries):
    return ingress_line(now, (503,) * retries + (200,), path=f"/api/items/{number}")


def _json(now, number, retries):
    record = {"time": now, "status": 200, "path": f"/api/items/{number}", "upstream": "shop", "attempts": retries + 1}
    return json.dumps(record)


def _envoy(now, number, retries):
    return (
        f'[{written(now)}] "GET /api/items/{number} HTTP/1.1" 200 - 0 12 5 4 "-" "shop-web/4.2" "{number:x}" "shop" '
        f'"10.0.0.1:80" {retries + 1}'
    )


FORMATS = {
    "ingress-nginx": _ingress,
    "kubernetes": lambda now, *line: f"{written(now)} stdout F {_ingress(now, *line)}",
    "json": _json,
    "envoy": _envoy,
    "haproxy": lambda now, number, retries: haproxy_line(now, retries).replace("/x", f"/api/items/{number}"),
}


@contextmanager
def counting_hub():
    """The URL of a stand-in for the hub, its totals, and the time and the total of requests at each delivery."""
    totals, arrivals = Counter(), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
            batches = decode_delivery(body).batches
            for row in (row for batch in batches for row in batch.rows):
                totals.update(row.counters.sums)
            arrivals.append((time.monotonic(), totals[sums.INBOUND]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"sequence": batches[-1].sequence if batches else 0}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", totals, arrivals
        server.shutdown()


def write(paths, formats, rate, seconds, on_warm):
    """Write to the files in turn, in ten bursts a second. Returns when each line was written, and the retries."""
    times, retries, began = [], 0, time.monotonic()
    for burst in range(10 * (WARM_UP_SECONDS + seconds)):
        time.sleep(max(began + burst / 10 - time.monotonic(), 0))
        if burst == 10 * WARM_UP_SECONDS:
            on_warm()
        for number in range(len(times), (burst + 1) * rate // 10):
            retried, line = int(number % 53 == 0), FORMATS[formats[number % len(formats)]]
            with paths[number % len(paths)].open("a") as file:
                file.write(line(int(time.time()), number, retried) + "\n")
            times.append(time.monotonic())
            retries += retried
    return times, retries


def measure(files, formats, rate, seconds):
    """Returns the cores that the tailer used once it was warm."""
    with tempfile.TemporaryDirectory() as scratch, counting_hub() as (hub, totals, arrivals):
        paths = [Path(scratch) / f"server{number}.log" for number in range(files)]
        for path in paths:
            path.touch()
        options = ["--hub", hub, "--data", f"{scratch}/data", "--service", "gateway", "--timezone", "UTC"]
        command = [sys.executable, "-m", "stormwatch", "tail", f"{scratch}/*.log", *options]
        with (Path(scratch) / "errors").open("w") as errors, subprocess.Popen(command, stderr=errors) as process:
            try:
                _wait_until(lambda: arrivals)
                cpu, used = psutil.Process(process.pid).cpu_times, []
                times, retries = write(paths, formats, rate, seconds, lambda: used.append(sum(cpu()[:2])))
                cores = (sum(cpu()[:2]) - used[0]) / seconds
                _wait_until(lambda: totals[sums.INBOUND] >= len(times))
            finally:
                process.terminate()
    assert (totals[sums.INBOUND], totals[sums.CALLS], totals[sums.RETRIES]) == (len(times), len(times), retries), totals
    # The nth line has arrived once the hub has n requests.
    delays = [next(at for at, total in arrivals if total > nth) - time for nth, time in enumerate(times)]
    first, later = max(delays[: rate * WARM_UP_SECONDS]), max(delays[rate * WARM_UP_SECONDS :])
    print(f"{files:>5} files{cores:7.3f} cores, at most {later:.1f} s behind ({first:.1f} s while warming up)")
    return cores


def _wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "The tailer's counts did not arrive."
        time.sleep(0.05)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=200, help="Give a multiple of the number of formats.")
    parser.add_argument("--rate", type=int, default=200, help="Lines a second, in all files together.")
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["ingress-nginx"])
    options = parser.parse_args()
    one, many = (measure(files, options.formats, options.rate, options.seconds) for files in (1, options.files))
    print(f"{options.files} files take {many / one:.1f} times the CPU of one; {machine()}")


if __name__ == "__main__":
    main()
