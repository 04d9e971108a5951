import resource
import subprocess
import threading
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.support import logs
from tests.support.gateways import running_nginx
from tests.support.hub import STORMWATCH, run_cli, running_hub
from tests.support.programs import require
from tests.support.upstream import running_upstream
from tests.support.waiting import eventually, free_port

pytestmark = pytest.mark.slow


@contextmanager
def tailing(hub, *arguments, through=()):
    """Ends with kill -9."""
    command = [*through, *STORMWATCH, "tail", *map(str, arguments), "--hub", hub.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Following" in line for line in process.stderr)
            yield process
        finally:
            process.kill()


@contextmanager
def steady_requests(url):
    statuses, stop = [], threading.Event()

    def run():
        with httpx.Client(base_url=url, timeout=60) as client:
            while not stop.wait(0.02):
                statuses.append(client.get(f"/api/items/{len(statuses)}").status_code)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield statuses
    finally:
        stop.set()
        thread.join()


def test_a_real_nginx_is_paged_while_green_through_a_rotation_and_a_kill(tmp_path, hub_process, upstream):
    folder = tmp_path / "nginx"
    folder.mkdir(mode=0o755)
    with (
        running_upstream() as first,
        running_upstream() as second,
        running_nginx(folder, [first, second, upstream]) as nginx,
    ):
        arguments = (nginx.logs[0], "--service", "gateway", "--data", tmp_path / "positions")
        rules = tmp_path / "logrotate.conf"
        # Until nginx writes to the new file, it may yet write to the one that is about to be compressed.
        reopen = f"kill -USR1 {nginx.process.pid}; until [ -s {nginx.logs[0]} ]; do sleep 0.02; done"
        rules.write_text(f"{nginx.logs[0]} {{\nrotate 3\ncreate\ncompress\npostrotate\n{reopen}\nendscript\n}}")
        rules.chmod(0o644)
        rotate = [require("logrotate"), "--force", "--state", tmp_path / "logrotate.state", rules]

        with tailing(hub_process, *arguments) as tailer, steady_requests(nginx.url) as statuses:
            eventually(lambda: hub_process.status()["totals"]["inbound"])
            first.script = second.script = lambda request: 503
            eventually(lambda: hub_process.status()["totals"]["retries"] > 100)
            subprocess.run(rotate, check=True)
            [storm] = eventually(lambda: [storm for storm in hub_process.status()["storms"] if storm["paged_at"]])

            tailer.kill()
            subprocess.run(rotate, check=True)
        with tailing(hub_process, *arguments):
            eventually(lambda: hub_process.status()["totals"]["inbound"] >= len(statuses))
            time.sleep(1.2)  # One more round, in which a repeat would show.

    attempts = sum(len(server.received) for server in (first, second, upstream))
    assert set(statuses) == {200}
    assert (storm["kind"], storm["service"], storm["target"]) == ("amplification", "gateway", "shop")
    assert storm["green_when_paged"] is True
    assert (folder / "access.log.2.gz").exists()
    assert logs.totals(hub_process.status()) == (len(statuses), attempts, len(statuses), attempts - len(statuses))


def test_serve_follows_the_files_in_its_config_and_takes_a_pipe(tmp_path):
    log, config = tmp_path / "access.log", tmp_path / "config.toml"
    log.write_text(logs.text_of("nginx-ingress-edges"))
    config.write_text(f"[[tail]]\nfiles = ['{tmp_path}/acc*.log']\nservice = 'front'\nsite = 'eu'\nfrom_start = true\n")

    with running_hub(tmp_path, "--config", config) as hub:
        piped = hub.cli("tail", "-", input=logs.text_of("haproxy-edges"), env={"STORMWATCH_ENVIRONMENT": "prod"})
        eventually(lambda: hub.status()["totals"]["inbound"] == 26 + 19)
        services = [(each["environment"], each["site"], each["service"]) for each in hub.status()["services"]]

    assert piped.returncode == 0
    assert services == [("", "eu", "front"), ("prod", "", "haproxy")]


def test_a_pipe_that_cannot_be_delivered_is_an_error():
    result = run_cli("tail", "-", "--hub", f"http://127.0.0.1:{free_port()}", input=logs.ingress_line())

    assert result.returncode == 2
    assert "Cannot reach the hub" in result.stderr


def test_serve_names_a_wrong_entry(tmp_path):
    (tmp_path / "config.toml").write_text("[[tail]]\nfiles = ['a.log']\nformat = 'iis'\n")

    result = run_cli("serve", "--listen", "127.0.0.1:0", "--data", tmp_path, "--config", tmp_path / "config.toml")

    assert result.returncode == 2
    assert "[[tail]] number 1: There is no format 'iis'" in result.stderr


def append(path, lines):
    with path.open("a") as file:
        file.writelines(logs.ingress_line(time.time(), path=f"/{time.time_ns()}") + "\n" for _ in range(lines))


def test_it_counts_on_when_nothing_can_be_written_and_then_saves_everything(tmp_path, hub_process):
    log = tmp_path / "access.log"
    log.touch()
    arguments = (log, "--data", tmp_path / "positions")
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)

    def counted(lines):
        return eventually(lambda: (seen := hub_process.status()["totals"]["inbound"]) >= lines and seen)

    with tailing(hub_process, *arguments) as tailer:
        resource.prlimit(tailer.pid, resource.RLIMIT_FSIZE, (0, unlimited[1]))
        append(log, 30)
        assert "is full" in tailer.stderr.readline()
        assert counted(30) == 30
        resource.prlimit(tailer.pid, resource.RLIMIT_FSIZE, unlimited)
        assert any("has room again" in line for line in tailer.stderr)
    append(log, 5)
    with tailing(hub_process, *arguments):
        assert counted(35) == 35


def test_more_files_than_descriptors_are_all_read_through_a_rotation(tmp_path, hub_process):
    files = [tmp_path / f"site{number}x.log" for number in range(150)]
    for path in files:
        path.touch()
    limited = ("sh", "-c", 'ulimit -n 100 && exec "$@"', "sh")

    with tailing(hub_process, tmp_path / "site*.log", "--data", tmp_path / "positions", through=limited):
        for path in files:
            append(path, 1)
        eventually(lambda: hub_process.status()["totals"]["inbound"] == 150, 90)
        for path in files:
            append(path, 1)
            path.rename(f"{path}.1")
            append(path, 1)
        eventually(lambda: hub_process.status()["totals"]["inbound"] == 450, 90)
