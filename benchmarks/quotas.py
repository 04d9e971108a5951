"""Measures the warning about quotas on recorded arrival rates: does it stay quiet, and how early does it come?

    python -m benchmarks.quotas --traffic DIR

Each CSV file in DIR has the columns `second,requests`, with a row for every second. A simulated provider has a quota
for each minute, and its headers go through the same reader and the same rule as a real one's.
"""

import argparse
import csv
import math
from collections import deque
from pathlib import Path
from statistics import median

from stormwatch.core.semantics.quotas import read_quotas
from stormwatch.detect.quotas.headroom import QuotaSeries

WINDOW = 60
SCALE = 10  # The rates are multiplied, so that rounding to whole requests does not decide the result.
STARTS = 40
# Each says how many times the recorded demand there is, some seconds after the growth began.
GROWTHS = {
    "doubles in 10 minutes": lambda seconds: 2 ** (seconds / 600),
    "doubles in 1 minute": lambda seconds: 2 ** (seconds / 60),
    "jumps tenfold": lambda seconds: 10,
}
LONGEST = 3600


class TokenBucket:
    """It refills steadily, as the quotas of OpenAI and Anthropic do."""

    def __init__(self, limit):
        self.limit = self.left = limit

    def take(self, second, wanted):
        """Return what is left after this second's requests, which is negative if some got 429, and the reset."""
        left = self.left = min(self.left + self.limit / WINDOW, self.limit) - wanted
        return left, (self.limit - left) / self.limit * WINDOW


class FixedWindow:
    """It is whole again at the start of each window, as GitHub's quota is."""

    def __init__(self, limit):
        self.limit = self.left = limit

    def take(self, second, wanted):
        self.left = (self.limit if second % WINDOW == 0 else self.left) - wanted
        return self.left, WINDOW - second % WINDOW


class SlidingWindow:
    """It counts the requests of the last minute."""

    def __init__(self, limit):
        self.limit, self.recent = limit, deque(maxlen=WINDOW)

    def take(self, second, wanted):
        self.recent.append(wanted)
        return self.limit - sum(self.recent), WINDOW


PROVIDERS = (TokenBucket, FixedWindow, SlidingWindow)


def play(provider, demand):
    """Return the seconds in which the warning was on, and the second of the first 429, if there was one."""
    series, warned = None, []
    for second, wanted in enumerate(demand):
        left, reset = provider.take(second, wanted)
        if left < 0:
            return warned, second
        if wanted:  # With no request there is no reply to read.
            headers = {
                "x-ratelimit-limit-requests": provider.limit,
                "x-ratelimit-remaining-requests": math.floor(left),
                "x-ratelimit-reset-requests": f"{reset:.3f}s",
            }
            [reading] = read_quotas(headers.items(), "", second)
            series = series or QuotaSeries(second, reading)
            series.add(second, reading)
        if series and series.is_low(second):
            warned.append(second)
    return warned, None


def peak_minute(rates):
    return max(sum(rates[start : start + WINDOW]) for start in range(len(rates)))


def lead(provider, rates, start, growth):
    """For how many seconds the warning had been on without a break when the first 429 came. Growth begins at 60 s."""
    demand = (
        round(rates[(start + second) % len(rates)] * (growth(second - WINDOW) if second >= WINDOW else 1))
        for second in range(LONGEST)
    )
    warned, first_429 = play(provider, demand)
    if first_429 is None:
        return None
    on = set(warned)
    return next(seconds for seconds in range(first_429 + 1) if first_429 - 1 - seconds not in on)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--traffic", type=Path, required=True, help="a folder of CSV files of arrival rates")
    files = sorted(parser.parse_args().traffic.glob("*.csv"))
    if not files:
        parser.error("the folder has no CSV files")
    for file in files:
        with file.open(newline="", encoding="utf-8") as lines:
            rates = [SCALE * int(row["requests"]) for row in csv.DictReader(lines)]
        peak = peak_minute(rates)
        print(f"{file.name}: {len(rates):,} s, and {peak:,} requests in the busiest minute")
        for kind in PROVIDERS:
            quiet = {times: len(play(kind(round(times * peak)), rates)[0]) for times in (2, 1.5, 1.25)}
            print(f"  {kind.__name__}: seconds of warning, by the quota as a multiple of the peak: {quiet}")
            for name, growth in GROWTHS.items():
                starts = range(0, len(rates), math.ceil(len(rates) / STARTS))
                leads = [each for start in starts if (each := lead(kind(2 * peak), rates, start, growth)) is not None]
                warned = sum(map(bool, leads))
                print(f"    {name}: warned first in {warned} of {len(leads)}, by a median of {median(leads):.0f} s")


if __name__ == "__main__":
    main()
