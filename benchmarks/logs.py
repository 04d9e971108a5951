"""CPU and peak memory of `stormwatch analyze`: against mtail on the same log, and with many routes against few.

Run from the repository's root: python -m benchmarks.logs [--only mtail|routes] [--scale X] [--runs N] [--keep DIR]
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from itertools import islice, product
from pathlib import Path

from benchmarks.pairs import machine
from tests.support.logs import START, written

RATE = 1000  # Lines in each second of the log.
# Both of mtail's programs keep two plain counters. The first checks a line's layout, as a reader of logs must.
_COUNTING = """ {
  inbound++
  $status >= 500 {
    inbound_errors++
  }
}
"""
_PATTERNS = {
    "mtail, whole line": (
        r'/^\S+ - \S+ \[[^\]]+\] "[^"]*" (?P<status>\d{3}) \d+ "[^"]*" "[^"]*" \d+ \S+ \[[^\]]*\] \[[^\]]*\] .*/'
    ),
    "mtail, status alone": r'/" (?P<status>\d{3}) /',
}
ROUTES = (
    ("GET /api/items/{id}", "shop-items-8080"),
    ("GET /api/search?q=w{id}", "shop-search-8080"),
    ("GET /api/cart", "shop-cart-8080"),
    ("POST /api/orders", "shop-orders-8080"),
    ("GET /static/{id}.js", "shop-web-80"),
    ("GET /healthz", "-"),
)
MANY_ROUTES = tuple(
    (f"GET /api/{''.join(letters)}/{{id}}", ROUTES[nth % 5][1])
    for nth, letters in enumerate(islice(product("abcdefghij", repeat=3), 400))
)
AGENTS = (
    *(f"Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101 Firefox/{version}.0" for version in range(100, 141)),
    *("okhttp/4.12.0", "shop-web/4.2", "python-httpx/0.28.1") * 10,
)


def write_log(path, lines, routes):
    """Calm, but for a masked storm on one pool in the middle tenth. Returns what it holds."""
    chance, truth = random.Random(1), Counter(inbound=lines)
    with path.open("w") as file:
        for number in range(lines):
            if number % RATE == 0:
                time = written(START + number // RATE, "%d/%b/%Y:%H:%M:%S %z")
            request, pool = routes[int(len(routes) * chance.random() ** 1.5)]
            failing = 0.6 if pool == ROUTES[0][1] and 0.45 < number / lines < 0.55 else 0.015
            statuses = [503] * (chance.random() < failing) * chance.randint(1, 2) + [200]
            if len(statuses) == 2 and chance.random() < 0.1:
                statuses[0] = 429
            statuses = [500] if chance.random() < 0.002 else statuses
            seconds = [f"{chance.expovariate(25):.3f}" for _ in statuses]
            upstream = "- - - -"
            if pool != "-":
                servers = [f"10.0.{len(pool)}.{chance.randint(1, 9)}:8080" for _ in statuses]
                upstream = " ".join(", ".join(map(str, each)) for each in (servers, statuses, seconds, statuses))
                truth.update(calls=1, retries=len(statuses) - 1, http_429=statuses[0] == 429)
            truth["inbound_errors"] += statuses[-1] >= 500
            file.write(
                f"198.18.{chance.getrandbits(8)}.{chance.getrandbits(8)} - - [{time}] "
                f'"{request.format(id=chance.getrandbits(16))} HTTP/1.1" {statuses[-1]} {chance.getrandbits(12)} "-" '
                f'"{chance.choice(AGENTS)}" 142 {seconds[-1]} [{pool}] [] {upstream} {chance.getrandbits(128):032x}\n'
            )
    return dict(truth)


def measured(command):
    """The output, CPU seconds, and peak memory in MB."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # As after an install, imports are compiled once.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=environment
    ) as process:
        output = process.stdout.read()
        _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, command
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def stormwatch(log):
    output, *cost = measured([sys.executable, "-m", "stormwatch", "analyze", log, "--json"])
    report = json.loads(output)
    assert [storm["target"] for storm in report["storms"]] == [ROUTES[0][1]], report["storms"]
    totals = report["totals"]
    return totals | {"http_429": sum(totals["http_429_by_model"].values())}, *cost


def mtail(pattern, log):
    program = log.with_name("ingress.mtail")
    program.write_text(f"counter inbound\ncounter inbound_errors\n{pattern}{_COUNTING}")
    options = ["--one_shot", "--one_shot_format=prometheus", "--logtostderr", "--address=127.0.0.1", "--port=0"]
    output, *cost = measured(["mtail", *options, "--progs", program, "--logs", log])
    totals = Counter()
    for name, value in re.findall(r"^(\w+)\{.*\} (\S+)", output, re.MULTILINE):
        totals[name] += round(float(value))
    return totals, *cost


def compare(arms, runs):
    """Each arm is a tool, a log and its totals. The arms take turns. Returns the least CPU seconds of each."""
    costs = {name: [] for name in arms}
    for _ in range(runs):
        for name, (tool, log, truth) in arms.items():
            totals, *cost = tool(log)
            assert {key: totals[key] for key in truth} == truth, (name, totals, truth)
            costs[name].append(cost)
    for name, (_, _, truth) in arms.items():
        (seconds, memory), lines = min(costs[name]), truth["inbound"]
        print(f"{name:<24}{lines:>11,} lines{seconds:7.1f} CPU s{lines / seconds:>11,.0f} a CPU s{memory:6.0f} MB")
    return [min(each)[0] for each in costs.values()]


def log_in(folder, lines, routes):
    """The path of a log with this many lines, and its totals. It is written if it is not there."""
    log = folder / f"{lines:.0f}-lines-{len(routes)}-routes.log"
    saved = log.with_suffix(".json")
    if not saved.exists():
        saved.write_text(json.dumps(write_log(log, round(lines), routes)))
    return log, json.loads(saved.read_text())


def against_mtail(folder, scale, runs):
    if not shutil.which("mtail"):
        sys.exit("mtail is missing: sudo apt-get install mtail")
    log, truth = log_in(folder, 1_500_000 * scale, ROUTES)
    counted = {name: truth[name] for name in ("inbound", "inbound_errors")}
    peers = {name: (partial(mtail, pattern), log, counted) for name, pattern in _PATTERNS.items()}
    ours, *theirs = compare({"stormwatch": (stormwatch, log, truth), **peers}, runs)
    for name, seconds in zip(peers, theirs, strict=True):
        print(f"  stormwatch is {seconds / ours:.1f} times as fast as {name}", flush=True)


def against_few_routes(folder, scale, runs):
    logs = {
        f"stormwatch, {len(each)} routes": log_in(folder, 2_000_000 * scale, each) for each in (ROUTES, MANY_ROUTES)
    }
    few, many = compare({name: (stormwatch, *log) for name, log in logs.items()}, runs)
    print(f"  Many routes take {many / few:.2f} times the CPU of few", flush=True)


def main():
    parts = {"mtail": against_mtail, "routes": against_few_routes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--scale", type=float, default=1, help="Multiply the number of lines by this.")
    parser.add_argument("--runs", type=int, default=1, help="The best is shown.")
    parser.add_argument("--keep", type=Path, help="Keep the logs here, and use those that are.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in [options.only] if options.only else parts:
            parts[name](options.keep or Path(scratch), options.scale, options.runs)
    print(machine())


if __name__ == "__main__":
    main()
