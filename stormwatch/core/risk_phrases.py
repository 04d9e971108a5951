"""The words for risks that the Risks page and `stormwatch risks` share."""

from collections.abc import Mapping

ORIGINS = {"configured": "as configured", "seen": "seen in a failure", "unknown": "not all could be read"}
NO_RISKS = "No calls have been seen yet. A service is listed after its first call to a target."


def levels_sentence(levels: Mapping[str, int]) -> str:
    """Sum up how many risks have each level, as in `2 high, 1 unknown and 4 low`."""
    parts = [f"{count:,} {level}" for level, count in levels.items()]
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))
