"""`stormwatch check`, on real commands. What the SDKs make of each fault is tried in this process, which is quicker."""

import asyncio
import json
import signal
import subprocess
import sys
from pathlib import Path

import anthropic
import openai
import psutil
import pytest

from stormwatch.lab.check.command import CheckedCommand
from stormwatch.lab.check.faults import Fault
from stormwatch.lab.check.provider import FailingProvider
from tests.support.waiting import eventually

LOOP = """
import os, sys, time, urllib.request
for number in range(int(sys.argv[1])):
    time.sleep(float(sys.argv[2]) if number else 0)
    request = urllib.request.Request(os.environ["STORMWATCH_CHECK_URL"] + "/orders?key=secret")
    request.add_header("x-retry-count", str(number % 2))
    try:
        urllib.request.urlopen(request, timeout=float(sys.argv[3])).read()
    except Exception:
        pass
"""


def loop(attempts, wait=0, timeout=600):
    return [sys.executable, "-c", LOOP, str(attempts), str(wait), str(timeout)]


@pytest.fixture
def check(stormwatch_command):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield lambda *arguments: stormwatch_command("check", "--max-attempts", 3, *arguments)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("fault", list(Fault))
@pytest.mark.parametrize(("attempts", "status"), [(3, 0), (4, 1)])
def test_the_limit_decides_under_every_fault(check, fault, attempts, status):
    result = check("--fault", fault, "--json", "--", *loop(attempts, timeout=0.1 if fault == "timeout" else 600))

    assert (result.status, json.loads(result.out)["requests"]) == (status, ["GET /orders"] * attempts)


def test_attempts_count_even_if_the_command_has_exited_before_they_are_read(check, monkeypatch):
    start = CheckedCommand.__init__

    def run_to_the_end(self, *arguments):
        start(self, *arguments)
        eventually(lambda: self.exit_status is not None)

    monkeypatch.setattr(CheckedCommand, "__init__", run_to_the_end)

    assert check("--fault", "timeout", "--json", "--", *loop(3, timeout=0.01)).json["attempts"] == 3


def test_a_client_that_waits_as_asked_obeys_retry_after(check):
    report = check("--json", "--", *loop(2, wait=1)).json

    assert report["retry_after_obeyed"] is True
    assert report["waits"][0] >= 0.95


def test_the_report_names_early_retries_and_stacked_layers(check):
    result = check("--retry-after", 600, "--", *loop(3))

    assert result.out.splitlines()[-3:] == [
        "Retry-After was not obeyed: it asked for 600 s, and 2 attempts came sooner.",
        "The SDK finished its retries and was called again, so a second retry loop is around it.",
        "Passed: the command made 3 attempts, and the limit is 3.",
    ]


def test_an_endless_loop_is_ended_with_children_that_ignore_signals_or_leave_its_session(check, tmp_path):
    script = 'trap "" TERM; sleep 600 & echo $! > "$0"; setsid sleep 600 & echo $! $$ >> "$0"; "$@"'

    result = check("--", "sh", "-c", script, tmp_path / "pids", *loop(10**9))

    assert (result.status, "the command made 4 attempts" in result.out) == (1, True)
    pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert len(pids) == 3
    eventually(lambda: all(map(is_gone, pids)))


def test_a_loop_that_outlives_its_command_is_still_counted(check):
    assert check("--retry-after", 100, "--", "sh", "-c", '"$@" &', "sh", *loop(10**9)).status == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--", "sh", "-c", "exit 7"], "exited with the status 7 before any request came"),
        (["--timeout", "0.1s", "--", "sleep", "600"], "was ended before any request came"),
        (["--", "no-such-program"], "Cannot run 'no-such-program': No such file or directory."),
    ],
)
def test_a_command_that_sends_nothing_does_not_pass(check, arguments, said):
    result = check(*arguments)

    assert (result.status, said in result.out + result.err) == (2, True), result


def test_the_command_gets_no_real_key_and_no_real_hub(check, monkeypatch, tmp_path):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_BASE", "STORMWATCH_HUB"):
        monkeypatch.setenv(name, "the-real-one")

    check("--", "sh", "-c", 'env -0 > "$0"', tmp_path / "env")

    variables = dict(line.split("=", 1) for line in (tmp_path / "env").read_text().split("\0") if line)
    url = variables["STORMWATCH_CHECK_URL"]
    assert "the-real-one" not in variables.values()
    assert (variables["OPENAI_BASE_URL"], variables["ANTHROPIC_BASE_URL"]) == (f"{url}/v1", url)


def test_a_cancelled_job_does_not_pass_and_leaves_nothing_behind(tmp_path):
    client = f"""
import os, socket, time
connection = socket.create_connection(("127.0.0.1", os.environ["STORMWATCH_CHECK_URL"].rpartition(":")[2]))
connection.sendall(b"GET / HTTP/1.1\\r\\nHost: provider\\r\\n\\r\\n")
connection.recv(1)
open({str(tmp_path / "pid")!r}, "w").write(str(os.getpid()))
os.kill(os.getppid(), {int(signal.SIGTERM)})
time.sleep(600)
"""
    command = Path(sys.executable).with_name("stormwatch")

    result = subprocess.run(
        [command, "check", "--max-attempts", "3", "--", sys.executable, "-c", client], capture_output=True, text=True
    )

    assert (result.returncode, "still running after 1 attempt" in result.stdout) == (2, True), result
    assert is_gone(int((tmp_path / "pid").read_text()))


async def openai_chat(url, stream):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="dummy") as client:
        async for _ in await client.chat.completions.create(model="m", messages=[], stream=stream):
            pass


async def openai_responses(url, stream):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="dummy") as client:
        async for _ in await client.responses.create(model="m", input="Why?", stream=stream):
            pass


async def anthropic_messages(url, stream):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="dummy") as client:
        async for _ in await client.messages.create(model="m", max_tokens=1, messages=[], stream=stream):
            pass


@pytest.mark.parametrize("ask", [openai_chat, openai_responses, anthropic_messages])
@pytest.mark.parametrize(
    ("fault", "stream", "message", "attempts"),
    [
        (Fault.THROTTLED, False, "429.*made this request fail", 3),
        (Fault.UNAVAILABLE, True, "503.*made this request fail", 3),
        (Fault.STREAM, True, "made this request fail", 1),
        (Fault.STREAM, False, "Connection", 3),
    ],
)
def test_the_sdks_understand_each_fault(ask, fault, stream, message, attempts, monkeypatch):
    for sdk in (openai, anthropic):
        monkeypatch.setattr(sdk._base_client, "INITIAL_RETRY_DELAY", 0)
    provider = FailingProvider(fault, retry_after=0, limit=10)

    async def main():
        async with provider.serving() as url:
            await ask(url, stream)

    with pytest.raises((openai.APIError, anthropic.APIError), match=message):
        asyncio.run(main())
    assert [attempt.declared_retry for attempt in provider.attempts] == list(range(attempts))
