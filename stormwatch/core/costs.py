"""What failed attempts have wasted, and the prices at which that is turned into dollars."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Waste:
    """Attempts that gave the app nothing, and what they led to."""

    attempts: float = 0  # Those that failed, and the retries of an answer such as 400.
    billed: float = 0  # Those among them that the provider probably billed.
    failovers: float = 0  # Calls that another edge took over.

    def __add__(self, other: "Waste") -> "Waste":
        return Waste(self.attempts + other.attempts, self.billed + other.billed, self.failovers + other.failovers)


@dataclass(frozen=True, slots=True)
class Price:
    """An amount of dollars for one call."""

    dollars: float
    is_list_price: bool = False  # It was worked out from tokens and a list of prices, and not given in the config.


@dataclass(frozen=True, slots=True)
class StormCost:
    """What one storm has wasted so far. It is stored with the storm. A price that is None is unknown."""

    waste: Waste = Waste()
    call_price: Price | None = None
    failover_price: Price | None = None  # How much more a call costs at the fallback.
    # This is the part of `waste` from before a certain second. The rest is added up afresh each time, so that late
    # counts are included, and counts that are read again after a restart are not included twice.
    settled: Waste = Waste()
    settled_until: int = 0
