"""The manual's examples work, and its links lead somewhere. docs/retries.md has tests of its own."""

import json
import re
import shlex
import subprocess
import sys
import textwrap
from itertools import takewhile
from pathlib import Path

import pytest
import typer

from stormwatch.cli.main import app
from stormwatch.core.policy import Policy
from stormwatch.hub.config.file import load_config
from tests.support.waiting import eventually

ROOT = Path(__file__).parent.parent
PAGES = sorted(page for pattern in ("*.md", "docs/*.md", "packaging/**/README.md") for page in ROOT.glob(pattern))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return list(map(textwrap.dedent, re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)))


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    found = (shlex.split(line, comments=True) for line in lines if line.startswith("stormwatch ") and "[--" not in line)
    return [list(takewhile(lambda word: word not in ("|", ">", "&"), words[1:])) for words in found]


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@each_page
def test_commands_are_understood(page):
    for arguments in commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands") and not arguments[0].startswith("-"):
            command, arguments = command.commands[arguments[0]], arguments[1:]
        command.make_context("stormwatch", arguments)


@each_page
def test_configs_load(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "config.toml").write_text(block)
        load_config(tmp_path / "config.toml")


def test_the_first_look_at_a_file_finds_its_storm(stormwatch_command, monkeypatch):
    monkeypatch.chdir(ROOT)
    log, spans = (stormwatch_command(*each) for each in commands("docs/getting-started.md") if each[0] == "analyze")

    assert log.out.startswith("1 retry storm")
    assert spans.json["totals"]["retries"] == 37


def test_the_switch_and_token_examples_run(hub_process, stormwatch_command, monkeypatch):
    monkeypatch.setenv("STORMWATCH_HUB", hub_process.url)
    tokens = [each for each in commands("docs/operating.md") if each[0] == "token"]
    for arguments in (*commands("docs/switch.md"), *tokens):
        switches = hub_process.get("/api/v1/switches").json()
        result = stormwatch_command(*(switches[0]["id"] if each == "ID" else each for each in arguments))
        assert result.status == 0, result.err

    assert len(hub_process.get("/api/v1/audit").json()) == 8


def test_the_readmes_line_of_python_reports_to_a_hub(hub_process, upstream, monkeypatch):
    monkeypatch.setenv("STORMWATCH_HUB", hub_process.url)
    [example] = blocks("README.md", "python")

    subprocess.run([sys.executable, "-c", f"{example}\nimport httpx\nhttpx.get({upstream.url!r})"], check=True)

    assert [edge["target"] for edge in eventually(lambda: hub_process.status()["edges"])] == [upstream.target]


def test_the_protocol_examples_are_what_the_hub_speaks(hub):
    policy, counts = map(json.loads, blocks("docs/protocol.md", "json"))
    [request] = blocks("docs/protocol.md", "http")
    start, *headers = request.splitlines()
    switch = hub.flip("shed", share=0.3, seconds=3540.2, scope={"environment": "prod", "service": "chat"})

    served = hub.anonymous.get(start.split()[1], headers=dict(header.split(": ", 1) for header in headers)).json()

    assert served["switches"] == [policy["switches"][0] | {"id": switch["id"]}]
    assert Policy.from_document(policy, 0).rules[0].share == 0.3
    assert hub.switch(switch)["enforcers"]["total"] == 1
    assert hub.anonymous.post("/api/v1/counts", json=counts).json() == {"sequence": 1}
    assert hub.get("/api/v1/status")["edges"][0]["amplification"] == 1.5
