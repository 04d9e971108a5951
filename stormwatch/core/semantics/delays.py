"""Decides when a second is complete, which means that all of its counts have reached the hub.

Each kind of source has one delay, and every wait in the hub is derived from those delays. All times are in seconds.
"""

from typing import Final

from stormwatch.core.counts import Source

_REPORT_INTERVAL = 1  # Agents, tailers and the hub's own OTLP receiver hand over their counts this often.
_EXPORT_INTERVAL = 5  # By default, an OpenTelemetry SDK exports its spans this often.

CALM_INTERVAL: Final = 7
"""A busy hub asks the agents and proxies of calm services to report only this often.

When one process fails, the others' successes are missing from the latest seconds, so the share of failures looks too
high. This must not be longer than the detector's blip, which is the run of worst seconds that it always leaves out.
"""

SPAN_REORDER_WAIT: Final = 2
"""The hub holds every span this long, because one batch of spans can overtake another."""

SPAN_PARENT_WAIT: Final = _EXPORT_INTERVAL + 1
"""The hub holds a span this long if its parent is missing, because the parent may be in the next export."""

_DELAYS = dict.fromkeys(Source, _REPORT_INTERVAL) | dict.fromkeys(
    (Source.OTLP, Source.OTLP_SEPARATE), _EXPORT_INTERVAL + SPAN_PARENT_WAIT + _REPORT_INTERVAL
)

COMPLETE_AFTER: Final = {source: 1 + delay for source, delay in _DELAYS.items()}
"""For each source, how long after a second begins its counts are complete: the second itself, and then the delay."""

SHORTEST_WAIT: Final = min(COMPLETE_AFTER.values())
CALM_WAIT: Final = 1 + CALM_INTERVAL
LONGEST_WAIT: Final = max(COMPLETE_AFTER.values())

JUDGE_AFTER: Final = 1
"""The detector judges a second as soon as it ends. Waiting would delay pages, and late counts are judged later."""

SILENT_AFTER: Final = LONGEST_WAIT + 2
"""A source that has sent nothing for this long has stopped, and is not merely slow."""

FINAL_AFTER: Final = 2 * SILENT_AFTER
"""Work that cannot be redone, such as saving a chart or learning a baseline, waits this long for late counts."""
