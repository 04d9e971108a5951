"""Works out when each event ended, from times in any of the usual formats, with or without a zone or a date."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import polars as pl

from stormwatch.logs.config import LogError
from stormwatch.logs.events import Memory, column

_PATTERNS = (
    "%d/%b/%Y:%H:%M:%S%.f %z",
    "%Y-%m-%d %H:%M:%S%.f%#z",
    "%Y-%m-%d %H:%M:%S%.f",
    "%d %b %Y %H:%M:%S%.f",
    "%d %b %Y %H:%M:%S%.f%#z",
    "%d.%m.%Y %H:%M:%S%.f",
    "%a %b %e %H:%M:%S%.f %Y",
    "%b %d, %Y @ %H:%M:%S%.f",  # Kibana exports times like this.
)
# These replacements turn common variants into the spelling that `_PATTERNS` expects.
_RESPELT = (
    (r"^([0-9]{4})[-/]([0-9]{2})[-/]([0-9]{2})[T ]", "${1}-${2}-${3} "),
    (r"^([0-9]{1,2})[-/]([A-Za-z]{3})[-/]([0-9]{4})[: ]", "${1} ${2} ${3} "),
    (r"(:[0-9]{2}),([0-9])", "${1}.${2}"),
    (r"(:[0-9]{2}:[0-9]{2}):([0-9]{3})\b", "${1}.${2}"),  # OpenTelemetry's Java agent writes milliseconds like this.
    (r"(?: ?[+-]0000)? ?(?:Z|UTC|GMT)$", "+0000"),
    (r"^[A-Z][a-z]{2}, ", ""),
)
_OFFSET = re.compile(r"(?:UTC)?([+-])([01]?\d):?([0-5]\d)?")
_DAY = 86_400_000
_EARLIEST, _LATEST = 100_000_000_000, 4_102_444_800_000  # A time must be between 1973 and 2100.
# The kinds of time, by what they leave out. Of two times for one line, the lower kind is used.
_ZONED, _NO_ZONE, _NO_YEAR, _NO_DATE = range(4)
_MONTH = "[A-Z][a-z]{2}"
_CLOCK = r"[0-9]{1,2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]+|:[0-9]{3})?(?: [AP]M)?"
_ZONE = "(?:Z| ?[+-][0-9]{2}:?[0-9]{2}| UTC)"
# These match anything that looks like a time. `TimeParser` decides whether it can be read.
_DATED = (
    rf"[0-9]{{1,4}}[-/. ](?:[0-9]{{1,2}}|{_MONTH})[-/. ][0-9]{{1,4}}[T :]{_CLOCK}{_ZONE}?"
    rf"|{_MONTH} {_MONTH} [ 0-9][0-9] {_CLOCK} [0-9]{{4}}"
)
_DATELESS = rf"^(?:.{{0,20}}?[ \[])??({_CLOCK}|1[0-9]{{9}}\.[0-9]+)\b"
_KEYED = rf"""^\w+=.* (?:timestamp|time|ts)=["']?({_DATED})"""  # structlog puts the time after the message.


def time_in(line: pl.Expr) -> pl.Expr:
    """Return the text of the time that a logger's own format has added to a line, if it has one."""
    prefix = line.str.head(100)
    # Prefer a `time=` field, then a date and time near the start of the line, then a time of day or an epoch there.
    return pl.coalesce(line.str.extract(_KEYED), prefix.str.extract(_DATED, 0), prefix.str.extract(_DATELESS))


def zone_named(name: str) -> tzinfo:
    """Return the zone for a name such as Europe/Berlin, or for an offset such as +05:30."""
    if offset := _OFFSET.fullmatch(name):
        sign, hours, minutes = offset.groups()
        return timezone(int(f"{sign}1") * timedelta(hours=int(hours), minutes=int(minutes or 0)))
    try:
        return UTC if name.upper() in ("UTC", "Z") else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise LogError(
            f"--timezone takes a name such as Europe/Berlin, or an offset such as +05:30, not {name!r}."
        ) from error


class TimeParser:
    """Reads the times of one file. Times with no zone are read in `zone`, or in this machine's if that is None."""

    def __init__(self, zone: tzinfo | None, pattern: str, memory: Memory) -> None:
        self.zone = zone
        self._pattern = pattern
        self._memory = memory
        self.assumed: set[str] = set()  # What some time left out: "zone", "year" or "date".
        self.incomplete = pl.Series("n", [], pl.Int64)  # The lines of the last batch whose times left out any of those.
        self.latest_zoneless: int | None = None  # The last time that had no zone, in epoch seconds as if it were UTC.
        try:
            _parsed(pl.Series(["0"]), pattern or "%Y")
        except pl.exceptions.PolarsError as error:
            raise LogError(f"time_format {pattern!r} cannot be used: {str(error).splitlines()[0]}") from error

    @property
    def has_times(self) -> bool:
        return "last_time" in self._memory

    def add_times(self, events: pl.DataFrame, written: float, *, live: bool) -> pl.DataFrame:
        """Add the column `at`, which is null for a line with no time, and -1 for one whose time cannot be read.

        `written` is when the file was last written, so no line is later. `live` says that these lines were written just
        now.
        """
        # A line may have its own `time`, and a `stamp` from a wrapper such as a container runtime.
        parts = [self._read(events[name]) for name in ("time", "stamp") if name in events]
        if not parts:
            return events.with_columns(at=pl.lit(None, pl.Int64))
        if "began" in events:
            took = (parts[0]["ms"] - self._read(events["began"])["ms"]) / 1000
            events = events.with_columns(column(events, "seconds").fill_null(pl.when(took >= 0).then(took)))
        duration = (column(events, "seconds") * 1000).cast(pl.Int64).fill_null(0)
        # Where a log gives the start of a request, add its duration to get the end.
        if "time" in events and "time_is_start" in events:
            late = events.select(pl.when(pl.col("time_is_start")).then(duration).otherwise(0)).to_series()
            parts[0] = parts[0].with_columns(pl.col("ms") + late)
        times = parts[0]
        # For each line, use its own time unless the wrapper's is more complete.
        if len(parts) == 2:
            own = (times["kind"] <= parts[1]["kind"].fill_null(_NO_DATE)).fill_null(False)
            times = pl.DataFrame({name: times[name].zip_with(own, parts[1][name]) for name in times.columns})
        self.incomplete = events["n"].filter(times["kind"] > _ZONED)
        at = self._completed(times, written, live) if self.incomplete.len() else times["ms"]
        if at.null_count() < at.len():
            self._memory["last_time"] = at.drop_nulls()[-1]
        # Mark with -1 the lines that have the text of a time but got no value from it.
        if at.null_count() and "time" in events:
            at = at.zip_with(at.is_not_null() | (events["time"].fill_null("") == ""), pl.Series([-1]))
        return events.with_columns(at=at)

    def _read(self, texts: pl.Series) -> pl.DataFrame:
        """Return the columns `ms`, which reads a missing zone as UTC, and `kind`, which says what a time left out."""
        # Neighbouring lines mostly share a time. So number the runs of equal texts, parse the first of each run, and
        # copy its result to the rest.
        runs = texts.rle_id()
        packed = self._packed(texts.filter(runs.diff().fill_null(1) != 0)).gather(runs)
        return pl.DataFrame({"ms": packed // 4, "kind": packed % 4})

    def _packed(self, texts: pl.Series) -> pl.Series:
        """Parse each text to `milliseconds * 4 + kind`, or to null. One number lets `fill_null` set both at once.

        Each pattern fills in only what the earlier ones left null, and the search stops once every text is parsed.
        """
        texts = texts.str.strip_chars(" \t[]")
        found = pl.repeat(None, texts.len(), dtype=pl.Int64, eager=True)
        if self._pattern:
            found = _parsed(texts, self._pattern) * 4 + _kind(self._pattern)
        found = found.fill_null(_from_epoch(texts) * 4)
        respelt = texts
        for index, pattern in enumerate(_PATTERNS):
            if found.null_count() == texts.null_count():
                return found
            # The first pattern is nginx's, which is the most common and needs no respelling.
            for spelling, replacement in _RESPELT if index == 1 else ():
                respelt = respelt.str.replace(spelling, replacement)
            found = found.fill_null(_parsed(respelt, pattern) * 4 + _kind(pattern))
        # A missing year or date gets a stand-in, which `_completed` replaces. 2000 has a 29 February.
        no_year = _parsed("2000 " + respelt.str.replace("  ", " "), "%Y %b %d %H:%M:%S%.f")
        no_date = _parsed("2000-01-01 " + respelt, "%Y-%m-%d %H:%M:%S%.f") % _DAY
        return found.fill_null(no_year * 4 + _NO_YEAR).fill_null(no_date * 4 + _NO_DATE)

    def _completed(self, times: pl.DataFrame, written: float, live: bool) -> pl.Series:
        """Return the times in epoch milliseconds, with any missing zone, year or date filled in.

        Lines are taken in order, since only that tells apart the two passes through the hour when clocks go back.
        """
        last = written * 1000 if live else self._memory.get("last_time")
        # Collapse each run of lines with the same second and kind into one row, so that the Python loop is short.
        runs = times.select(pl.struct(pl.col("ms") // 1000, "kind").rle()).to_series().struct.unnest()
        shifts = []
        for run in runs["value"].to_list():
            shift = 0
            if run["kind"]:
                moment = self._epoch_second(run["ms"], run["kind"], last and last / 1000, written)
                shift = (moment - run["ms"]) * 1000
            if run["kind"] is not None:
                last = run["ms"] * 1000 + shift
            shifts.append(shift)
        # Repeat each run's correction once for each of its lines, and add it to their times.
        return times["ms"] + runs.select(pl.lit(pl.Series(shifts)).repeat_by("len").explode()).to_series()

    def _epoch_second(self, second: int, kind: int, last: float | None, written: float) -> int:
        """Return the epoch second that an incomplete time most likely means.

        That is the candidate nearest to `last`, the previous line's time. For a first line, it is the earlier of two
        ambiguous hours, or the latest year or day that is not after the file was written.
        """
        wall = datetime.fromtimestamp(second, UTC).replace(tzinfo=self.zone)
        self.assumed.add("zone")
        if kind == _NO_ZONE:
            candidates = [wall]
        else:
            self.assumed.add("year" if kind == _NO_YEAR else "date")
            near = datetime.fromtimestamp(last or written, self.zone)
            if kind == _NO_DATE:
                candidates = [datetime.combine(near + timedelta(days), wall.timetz()) for days in (-1, 0, 1)]
            else:
                years, leap_day = range(near.year - 4, near.year + 2), (wall.month, wall.day) == (2, 29)
                candidates = [wall.replace(year=year) for year in years if year % 4 == 0 or not leap_day]
        moments = sorted({int(candidate.replace(fold=fold).timestamp()) for candidate in candidates for fold in (0, 1)})
        if last:
            chosen = min(moments, key=lambda moment: abs(moment - last))
        elif kind == _NO_ZONE:
            chosen = moments[0]
        else:
            chosen = max([moments[0], *(moment for moment in moments if moment <= written + 60)])
        # A time with no year or date is put on the day that is nearest to the time of writing.
        self.latest_zoneless = second if kind == _NO_ZONE else second + round((written - second) / 86_400) * 86_400
        return chosen


def _kind(pattern: str) -> int:
    """Return the kind of time that a strptime pattern gives."""
    return _ZONED if re.search("%[#:]*[zs+]", pattern) else _NO_ZONE


def _parsed(texts: pl.Series, pattern: str) -> pl.Series:
    """Parse texts to epoch milliseconds. A text that does not fit, or gives an implausible date, becomes null."""
    ms = texts.str.to_datetime(pattern, time_unit="ms", strict=False, cache=False).dt.epoch("ms")
    return ms.to_frame().select(_plausible(pl.first())).to_series()


def _from_epoch(texts: pl.Series) -> pl.Series:
    """Parse numbers of seconds, milliseconds, microseconds or nanoseconds to epoch milliseconds.

    Each unit is tried, and at most one of them gives a date in our range.
    """
    number = pl.first().cast(pl.Float64, strict=False)
    plausible = [_plausible(number * scale) for scale in (1e3, 1, 1e-3, 1e-6)]
    return texts.to_frame().select(pl.coalesce(plausible).round().cast(pl.Int64)).to_series()


def _plausible(ms: pl.Expr) -> pl.Expr:
    return pl.when(ms.is_between(_EARLIEST, _LATEST)).then(ms)
