"""Reads lines by an nginx `log_format`: by splitting on its delimiters where that is safe, and otherwise by regex."""

import io
import re
import shlex
from typing import NamedTuple

import polars as pl

from stormwatch.logs.config import LogError
from stormwatch.logs.events import without
from stormwatch.logs.fields import FieldNames

_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_DIRECTIVE = re.compile(r"\s*(?:log_format\s+\S+\s+)?(?:escape=\w+\s+)?(?=')|\s*log_format\s+\S+\s+(?:escape=\w+\s+)?")
_LIST = r"[^ ,]*(?:(?:, | : )[^ ,]*)*"
_SLICE = 1 << 16
_LIST_GAP = re.compile(", ")
_PATTERNS = {"status": "[0-9]{3}|-", "time_local": "[0-9]{2}/[A-Za-z]{3}/[0-9:]{13} [+-][0-9]{4}"}
_SPACED = re.compile(r"request$|remote_user|(sent_|upstream_)?http_")


class _Word(NamedTuple):
    """One space-separated word of a log_format: a variable, with the literal text before and after it."""

    before: str
    variable: str  # The name is empty if the whole word is literal text.
    after: str


class Layout:
    """An nginx `log_format`, compiled so that it can cut lines into our fields."""

    def __init__(self, template: str, names: FieldNames) -> None:
        self._template = _unquoted(template)
        variables = _VARIABLE.findall(self._template)
        # nginx lists a call's attempts on one line, so its id is not needed, and would take time to cut out.
        self._field_of = {
            variable: field for field, variable in names.among(variables).items() if field != "request_id"
        }
        if "status" not in self._field_of.values():
            raise LogError("A log_format needs $status. In a shell, put it in single quotes.")
        self._regex = self._as_regex()
        self._words = _words(self._template)

    def fields(self, lines: pl.DataFrame) -> list[pl.DataFrame]:
        """Return the fields of the lines that fit. Any text after the layout goes in the column `rest`."""
        # nginx escapes quotes in values, so a line that can be split has exactly as many quotes as the layout.
        plain = lines.filter(pl.col("line").str.count_matches('"', literal=True) == self._template.count('"'))
        table = self.by_splitting(plain["line"].str.join("\n").item())
        # If the row count differs, the rows cannot be matched with their line numbers.
        if table.height != plain.height:
            return [named_groups(lines, self._regex)]
        split = table.with_columns(n=plain["n"]).filter("fits").drop("fits")
        return [split] if split.height == lines.height else [split, named_groups(without(lines, split), self._regex)]

    def by_splitting(self, text: str) -> pl.DataFrame:
        """Parse the lines as a CSV with spaces between its columns, which is several times faster than a regex.

        The result has a row for each line, and its column `fits` says whether the line has exactly this layout. There
        are fewer rows if a stray quote has joined some lines, and none if the text cannot be split.
        """
        nothing = pl.DataFrame(schema={"fits": pl.Boolean})
        if not self._words or not text:
            return nothing
        # The CSV's columns are named "0", "1" and so on. For each word of the layout, build the conditions that its
        # column must meet (`fits`) and the expression that gives its field (`values`).
        width, fits, values = 0, [], {}
        for before, variable, after in self._words:
            word = pl.col(str(width))
            # This time has a space before its zone, so it takes two columns.
            if variable == "time_local":
                width += 1
                word = pl.concat_str(word, str(width), separator=" ")
            width += 1
            if not variable:
                fits.append(word.fill_null("") == before)
            elif before or after:
                fits += [word.str.starts_with(before), word.str.ends_with(after)]
                word = word.str.slice(len(before))
                word = word.str.head(-len(after)) if after else word
            if variable in self._field_of:
                values[self._field_of[variable]] = word.fill_null("")
        # The line has the right number of words if the last column is filled and the spare one after it is empty.
        fits += [pl.col(str(width - 1)).is_not_null(), pl.col(str(width)).is_null()]
        schema = {str(position): pl.String for position in range(width + 1)}
        csv = _as_csv(" ".join(schema), text)
        try:
            table = pl.scan_csv(csv, separator=" ", schema=schema, truncate_ragged_lines=True)
            return table.select(fits=pl.all_horizontal(fits).fill_null(False), **values).collect()
        except pl.exceptions.ComputeError:
            return nothing

    def _as_regex(self) -> str:
        """Return a regex for the layout, with a named group for each variable that we read."""
        literal, *parts = _VARIABLE.split(self._template)
        regex = "(?:^| )" + pl.escape_regex(literal)
        fields = dict(self._field_of)
        for variable, following in zip(parts[::2], parts[1::2], strict=True):
            pattern = _pattern(variable, literal, following)
            field = fields.pop(variable, None)
            regex += (f"(?P<{field}>{pattern})" if field else f"(?:{pattern})") + pl.escape_regex(following)
            literal = following
        return regex + "(?: (?P<rest>.*))?$"


def named_groups(lines: pl.DataFrame, regex: str) -> pl.DataFrame:
    """Return the lines that match, with a column of text for each named group of the regex."""
    groups = lines.select("n", pl.col("line").str.extract_groups(regex)).unnest("line")
    # Every group is null in a line that did not match.
    return groups.filter(pl.any_horizontal(pl.exclude("n").is_not_null()))


def _as_csv(header: str, text: str) -> bytes:
    """Return the header and the text, with each ", " made into "," so that one of nginx's lists is a single word.

    The work is done in slices because they stay in the CPU's cache, and copies of the whole text would not.
    """
    csv, start = io.BytesIO(), 0
    csv.write(f"{header}\n".encode())
    while start < len(text):
        end = text.find("\n", start + _SLICE) + 1 or len(text)
        csv.write(_LIST_GAP.sub(",", text[start:end]).encode())
        start = end
    return csv.getvalue()


def _unquoted(template: str) -> str:
    """Return the format string alone, since people often paste the whole `log_format` directive with its quotes."""
    if not (directive := _DIRECTIVE.match(template)):
        return template
    try:
        return "".join(shlex.split(template[directive.end() :].rstrip("; \n")))
    except ValueError as error:
        raise LogError(f"The log_format cannot be read: {error}.") from error


def _is_list(variable: str) -> bool:
    return variable.startswith("upstream_") or variable.endswith("forwarded_for")


def _pattern(variable: str, before: str, after: str) -> str:
    """Return a regex for a variable's value, given the literal text on each side of it."""
    if variable in _PATTERNS:
        return _PATTERNS[variable]
    if before.endswith('"') and after.startswith('"'):
        return ".*?" if variable in ("request", "http_user_agent") else r'(?:[^"\\]|\\.)*'
    if _is_list(variable) and after[:1] in ("", " "):
        return _LIST
    if _is_list(variable) or _SPACED.match(variable):
        return ".*?" if after else ".*"
    return f"[^{pl.escape_regex(after[:1] or ' ')}]*"


def _words(template: str) -> list[_Word]:
    """Split a layout at its spaces. Return nothing if a word holds two variables, or quotes hold two words."""
    words = template.split(" ")
    split = [_VARIABLE.split(word[1:-1] if word[:1] == word[-1:] == '"' else word) for word in words]
    if any(word.count('"') % 2 for word in words) or any(len(parts) > 3 for parts in split):
        return []
    return [_Word(*parts) if len(parts) == 3 else _Word(parts[0], "", "") for parts in split]
