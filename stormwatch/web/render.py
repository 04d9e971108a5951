"""Renders the templates. Every value is escaped, because names come from other people's spans and logs."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from stormwatch.core import phrases, silence_phrases, switch_phrases
from stormwatch.core.keys import Edge
from stormwatch.core.page_delivery import undelivered_sentences
from stormwatch.web.assets import version_of

_CALM_EXCESS = 0.1
_MARKDOWN_PUNCTUATION = re.compile(r"[\\`*_\[\]<>|&~#!@]")


def seconds_of(iso: str) -> float:
    return datetime.fromisoformat(iso).timestamp()


def edge_query(document: Mapping[str, Any]) -> str:
    return urlencode({part: document[part] for part in Edge._fields if document.get(part)})


def command(text: str) -> Markup:
    """Return a command as HTML that wraps only between its words. A browser would also wrap after a flag's dashes."""
    words = Markup(" ").join(Markup("<span>{}</span>").format(word) for word in text.split(" "))
    return Markup('<code class="command">{}</code>').format(words)


def with_commands(sentence: str) -> Markup:
    """Return a sentence as HTML, with its parts between backticks as commands."""
    parts = re.split(r"`([^`]+)`", sentence)
    return Markup().join(command(part) if index % 2 else part for index, part in enumerate(parts))


def standing_of(storm: Mapping[str, Any]) -> str:
    """Return the state to show for a storm: critical, warning, contained, easing, unknown or resolved."""
    if storm["state"] != "active":
        return str(storm["state"])
    if storm["standing"] or storm["severity"] != "critical":
        return "warning"
    return "easing" if _signal_is_gone(storm["latest"]) else "critical"


def _signal_is_gone(evidence: Mapping[str, Any]) -> bool:
    """Whether the latest figures are calm. A storm stays open for minutes after that, in case it returns."""
    if evidence["basis"] == "flaps" or (evidence["rate_limited_share"] or 0) > _CALM_EXCESS:
        return False
    load = evidence["amplification"]
    return evidence["basis"] == "429s" if load is None else bool(load <= 1 + _CALM_EXCESS)


_FILTERS = (
    *(phrases.edge_name, phrases.explanation, phrases.headline, phrases.signal),
    *(phrases.number, phrases.percent, phrases.plural, phrases.times),
    *(switch_phrases.duration, switch_phrases.level_name, switch_phrases.scope_name, switch_phrases.state_sentence),
    *(switch_phrases.enforced_sentence, switch_phrases.is_enforced, switch_phrases.utc),
    *(silence_phrases.acknowledgement_sentence, silence_phrases.handling_sentences, silence_phrases.silence_sentence),
    *(switch_phrases.level_title, command, edge_query, seconds_of, standing_of, version_of, with_commands),
)


def _environment(**options: Any) -> Environment:
    loader = PackageLoader("stormwatch.web")
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, **options)
    environment.filters |= {function.__name__: function for function in _FILTERS}
    environment.filters["undelivered_sentences"] = undelivered_sentences
    return environment


_html = _environment(autoescape=True)
_markdown = _environment(finalize=lambda value: _MARKDOWN_PUNCTUATION.sub(r"\\\g<0>", str(value)))


def render(template: str, **values: Any) -> str:
    return (_markdown if template.endswith(".md") else _html).get_template(template).render(values)
