"""The names that the manual shows are promised to keep working. public_surface.txt lists them.

The manual is the README, docs/, the shipped examples, dashboards and alerts, and each command's `--help`.
`python -m tests.test_public_surface` prints every name that exists, in the form that the list uses.
The wire format has its own test, in core/test_wire_format.py.
"""

import inspect
import re
import tempfile
from pathlib import Path

import typer

import stormwatch
import stormwatch.testing
from stormwatch.cli.main import app
from stormwatch.core.storms import StormKind
from stormwatch.detect.diagnosis.findings import CODES
from stormwatch.hub.config.file import SCHEMA
from stormwatch.hub.config.schema import format_path
from tests.support.clocked_hub import clocked_hub, traffic

ROOT = Path(__file__).parent.parent
LISTED = ROOT / "tests" / "public_surface.txt"


def python_names():
    for module in (stormwatch, stormwatch.testing):
        for name in module.__all__:
            yield f"python {module.__name__}.{name}"
            value = getattr(module, name)
            for parameter in inspect.signature(value).parameters.values() if callable(value) else ():
                required = " required" if parameter.default is parameter.empty else ""
                yield f"python {module.__name__}.{name}({parameter.name}) {parameter.kind.name.lower()}{required}"


def command_names(command, path):
    yield path
    for parameter in command.params:
        yield f"{path} {parameter.opts[0] if parameter.param_type_name == 'option' else parameter.name.upper()}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_names(subcommand, f"{path} {name}")


def json_keys(document, path):
    for item in document if isinstance(document, list) else ():
        yield from json_keys(item, f"{path}[]")
    for key, value in document.items() if isinstance(document, dict) else ():
        yield f"{path}.{key}"
        yield from json_keys(value, f"{path}.{key}")


def hub_names():
    with tempfile.TemporaryDirectory() as folder, clocked_hub(Path(folder)) as hub:
        hub.run(20, traffic(retries=40))
        hub.flip()
        hub.post("/api/v1/silences", seconds=600, reason="test")
        hub.run(20, traffic())
        for path, methods in hub.app.openapi()["paths"].items():
            yield from (f"route {method.upper()} {path}" for method in methods)
        for route in hub.app.routes:  # A plain Starlette route is not in the schema.
            yield from (f"route {method} {route.path}" for method in getattr(route, "methods", None) or ())
        lists = ("/models", "/risks", "/history", "/maintenance", "/audit", "/sources")
        for path in ("/", *lists, "/connect", "/edge?service=chat", "/sign-in", "/runbooks/StormwatchDown"):
            yield f"page {path} {hub.api.get(path).status_code}"
        for name in ("status", "risks", "switches", "silences", "policy", "audit", "tokens"):
            yield from json_keys(hub.get(f"/api/v1/{name}"), f"json {name}")
        yield from json_keys(hub.post("/api/v1/switches/preview", level="tight"), "json preview")
        metrics = hub.api.get("/metrics").text
        yield from (f"metric {name}" for name in re.findall(r"^# TYPE (\w+)", metrics, re.MULTILINE))


def surface():
    rules = "".join(path.read_text() for path in (ROOT / "alerts").glob("*.y*ml"))
    source = "".join(path.read_text() for path in (ROOT / "stormwatch").rglob("*.py"))
    return {
        *python_names(),
        *command_names(typer.main.get_command(app), "command stormwatch"),
        *(f"config {format_path(path)}" for path in SCHEMA.paths()),
        *(f"receiver {kind}" for kind in SCHEMA.at(("receivers", 0, "kind"))["enum"]),
        *hub_names(),
        *(f"{kind} {name}" for kind, name in re.findall(r"- (alert|record): (\S+)", rules)),
        *(f"variable {name}" for name in re.findall(r'"(STORMWATCH_[A-Z]+(?:_[A-Z]+)*)"', source)),
        *(f"finding {code}" for code in CODES),
        *(f"storm {kind}" for kind in StormKind),
    }


def test_every_promised_name_still_exists():
    promised = set(LISTED.read_text().splitlines())

    assert sorted(promised - surface()) == [], "The manual shows these names, so they must keep working."


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
