"""Takes tokens and billing codes from the spans that LLM SDKs make for whole calls.

Such a span is seldom counted itself, because the requests under it are, and it may not name its target. So what it says
waits here for a row of counts with the same service and model.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from stormwatch.core import sums
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.counts import CounterSet, Row
from stormwatch.core.keys import Edge, Service, clean_name
from stormwatch.core.semantics.billing import billing_sums
from stormwatch.spans.outbound import model_of
from stormwatch.spans.span import Attributes, first, integer

# Each has the current name, the former one, and OpenInference's.
_TOKENS = {
    sums.INPUT_TOKENS: ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    sums.OUTPUT_TOKENS: ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    sums.CACHED_TOKENS: (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "llm.token_count.prompt_details.cache_read",
    ),
}
_MAX_TOKENS = 10**8
_MAX_WAITING = 4096
_MAX_REFUSED = 256
_RELEASE_DATE = r"-\d{4}-?\d\d-?\d\d$"  # OpenInference names the release that answered, and not the model asked for.


def names_model(attributes: Attributes) -> bool:
    return "gen_ai.request.model" in attributes or "llm.model_name" in attributes


class ModelSpanReader:
    """What the spans of model calls have said, until it is added to rows. The caller does the locking."""

    def __init__(self) -> None:
        self._tokens: BoundedDict[tuple[Service, str], Counter[str]] = BoundedDict(_MAX_WAITING)
        self._billing: BoundedDict[tuple[Service, str, int], tuple[str, ...]] = BoundedDict(_MAX_WAITING)
        self._refused: BoundedDict[tuple[Service, str, int], Row] = BoundedDict(_MAX_REFUSED)

    def read(self, service: Service, second: int, attributes: Attributes, error_text: str) -> None:
        """Read a span for which `names_model` holds, and which ended in this second."""
        if (model := model_of(attributes)) is None:
            model = clean_name(attributes.get("llm.model_name"))
        if error_text or "error.type" in attributes:
            for text in (error_text, str(attributes.get("error.type"))):
                if names := billing_sums(0, text, calls_model=True):
                    self._billing.put((service, model, second), names)
            return  # A call that failed reports only some of its tokens.
        tokens = {name: integer(first(attributes, *spellings)) or 0 for name, spellings in _TOKENS.items()}
        if model and tokens[sums.INPUT_TOKENS] and all(0 <= amount < _MAX_TOKENS for amount in tokens.values()):
            waiting = self._tokens.get((service, model)) or self._tokens.put((service, model), Counter())
            for name, amount in tokens.items():
                waiting[name] += amount
            waiting[sums.METERED_CALLS] += 1

    def add_to(self, rows: list[Row]) -> list[Row]:
        """Add what is waiting to the rows of its edges, and return the rows."""
        of_models = [(row.key, row) for row in rows if isinstance(row.key, Edge) and row.key.model]
        if self._tokens:
            self._add_tokens(of_models)
        return [*rows, *self._billing_rows(of_models)]

    def _add_tokens(self, rows: Iterable[tuple[Edge, Row]]) -> None:
        """A service may call one model at several targets. Each gets the tokens, since only their mean is used."""
        first_rows: dict[tuple[Service, str], dict[Edge, Row]] = {}
        for edge, row in rows:
            first_rows.setdefault((edge.owner, edge.model), {}).setdefault(edge, row)
        for service, model in list(self._tokens) if first_rows else ():
            found = first_rows.get((service, model)) or first_rows.get((service, re.sub(_RELEASE_DATE, "", model)))
            if found:
                tokens = +self._tokens.pop((service, model))
                for row in found.values():
                    row.counters.add_all(tokens)

    def _billing_rows(self, rows: Iterable[tuple[Edge, Row]]) -> Iterator[Row]:
        """Match each code with a refusal that ended just before its span did. Either of the two may be read first."""
        for edge, row in rows:
            if row.counters[sums.FAILURES] or row.counters[sums.REJECTIONS]:
                self._refused.put((edge.owner, edge.model, row.second), row)
        for service, model, second in list(self._billing):
            found = self._refused.get((service, model, second)) or self._refused.get((service, model, second - 1))
            if found:
                names = self._billing.pop((service, model, second))
                if not found.counters[sums.BILLING_ERRORS]:  # The guard may have read the code already.
                    yield found._replace(counters=CounterSet(dict.fromkeys(names, 1)))
