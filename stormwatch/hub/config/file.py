"""Loads the config from an optional TOML file and the environment. exporters/stormwatch.toml lists every key."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator

from stormwatch.core.errors import ExplainedError
from stormwatch.detect.tuning import Tuning
from stormwatch.hub.auth.oidc.config import OidcConfig
from stormwatch.hub.autopilot.config import AutopilotConfig
from stormwatch.hub.config.errors import explain
from stormwatch.hub.config.overrides import apply_override, override_names
from stormwatch.hub.config.schema import ConfigSchema, KeyPath, Table
from stormwatch.hub.ingest.prometheus.config import PrometheusConfig
from stormwatch.hub.paging.labels import check_rules
from stormwatch.hub.paging.receivers.alertmanager import Alertmanager
from stormwatch.hub.paging.receivers.pagerduty import PagerDuty
from stormwatch.hub.paging.receivers.receiver import is_web_address
from stormwatch.hub.paging.receivers.slack import Slack
from stormwatch.hub.paging.receivers.webhook import Webhook
from stormwatch.link.connection import HubAddress
from stormwatch.logs.config import LogsConfig, TailConfig


class ConfigError(ExplainedError):
    """The config cannot be used. The message is written for the user."""


class Config(Table):
    """The whole config.

    `[detect]`, `[logs]` and `[[tail]]` are plain dataclasses, which pydantic checks as strictly as a Table. So a
    command that runs with no config can use their defaults without importing the hub.
    """

    public_url: str = ""  # Where people reach the hub. Setting it means that every request needs a token.
    trace_url: str = ""  # The address of one trace in a trace viewer.
    detect: Tuning = Field(default_factory=Tuning)
    logs: LogsConfig = Field(default_factory=LogsConfig)
    autopilot: AutopilotConfig = Field(default_factory=AutopilotConfig)
    tail: list[TailConfig] = []
    prometheus: list[PrometheusConfig] = []
    # The port for OTLP over gRPC, on the host that --listen names.
    grpc_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    oidc: OidcConfig | None = None
    labels: dict[str, dict[str, str]] = {}
    receivers: list[Annotated[Alertmanager | PagerDuty | Slack | Webhook, Field(discriminator="kind")]] = []

    @field_validator("public_url")
    @classmethod
    def _without_login(cls, url: str) -> str:
        """Every page and metric repeats this address, so a login for a proxy is left out."""
        return HubAddress(url).url if is_web_address(url) else url

    def model_post_init(self, context: object) -> None:
        if self.public_url and not is_web_address(self.public_url):
            raise ValueError("public_url must be an http:// or https:// address, since pages link to it")
        if self.trace_url and not re.match(r"https?://.*\{trace_id\}", self.trace_url):
            raise ValueError("trace_url must be an http:// or https:// address with {trace_id} in it")
        if self.oidc and not self.public_url:
            raise ValueError("[oidc] needs public_url, since the identity provider sends people back to it")
        check_rules(self.labels)
        if len({receiver.name for receiver in self.receivers}) < len(self.receivers):
            raise ValueError("two receivers have the same name")


SCHEMA = ConfigSchema(Config)
_MISTAKES_SHOWN = 10


def config_path(given: Path | None) -> Path | None:
    """The config file named by --config, or else by STORMWATCH_CONFIG. It is None if neither names one."""
    named = os.environ.get("STORMWATCH_CONFIG", "").strip()
    return given or (Path(named) if named else None)


def load_config(given: Path | None) -> Config:
    """Reads the file, if there is one, and then applies the environment's overrides. Raises ConfigError."""
    file = config_path(given)
    document = _read(file) if file else {}
    overrides: dict[KeyPath, str] = {}
    for name in override_names(SCHEMA):
        try:
            overrides[apply_override(document, name, SCHEMA)] = name
        except ValueError as error:
            raise ConfigError(f"{name}: {error}") from None
    try:
        # Given JSON, strict mode makes dataclasses, tuples and enums, and still refuses `true` or "1" for a number.
        # TOML's dates become text, since no key holds a date.
        return Config.model_validate_json(json.dumps(document, default=str), context=file and file.parent)
    except ValidationError as invalid:
        mistakes = dict(explain(error, SCHEMA) for error in invalid.errors())
    lines = [f"{_source_of(path, file, overrides)}: {sentence}" for path, sentence in mistakes.items()]
    if len(lines) > _MISTAKES_SHOWN:
        lines[_MISTAKES_SHOWN:] = [f"There are {len(lines) - _MISTAKES_SHOWN:,} more mistakes."]
    raise ConfigError("\n".join(lines))


def _source_of(path: KeyPath, file: Path | None, overrides: dict[KeyPath, str]) -> str:
    """Names the variable that set the value at this path, or else everything that set a part of it."""
    if whole := [name for set_at, name in overrides.items() if path[: len(set_at)] == set_at]:
        return whole[-1]
    parts = ", ".join(name for set_at, name in overrides.items() if set_at[: len(path)] == path)
    return " with ".join(filter(None, (str(file or ""), parts))) or "The environment"


def _read(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        hint = " Look there for a no-break space or a curly quote." if re.search("[\xa0\u2018-\u201d]", text) else ""
        raise ConfigError(f"{path} is not valid TOML: {error}.{hint}") from error
