"""A storm played through a hub, Prometheus and Alertmanager, with the config that stormwatch ships for them."""

import asyncio
import threading
import time
from contextlib import ExitStack, contextmanager

import yaml
from starlette.responses import Response

from stormwatch.cli.export import export
from stormwatch.core import sums
from stormwatch.core.keys import Edge
from stormwatch.core.semantics.quotas import QuotaReading
from stormwatch.core.wire import Sender
from tests.support.clocked_hub import CHAT, traffic
from tests.support.paging import ROUTING_KEY, SLACK_PATH, breaker, paging_hub, receiver
from tests.support.prometheus import running_alertmanager, running_prometheus, served
from tests.support.upstream import Reply, running_upstream
from tests.support.waiting import eventually

WINDOW_SECONDS = 3
_PODS = [
    {"namespace": "monitoring", "service": "stormwatch", "endpoint": "http", "container": "hub", "environment": "ops"}
    | {"pod": f"stormwatch-{number}", "instance": f"stormwatch-{number}:9310"}
    for number in range(2)
]


def _fallback(second):
    attempts, _, caused = traffic(Edge("prod", "", "chat", "backup:443", "claude"), calls=5, failovers=5)(second)
    attempts.counters.quotas = (QuotaReading("1a2b", "requests", 1000, 700, 20, 5),)
    return [attempts, caused]


def _chat(**counts):
    def rows(second):
        attempts, inbound, caused = traffic(**counts)(second)
        inbound.counters.add(sums.CLIENT_RETRIES, 1)
        return [attempts, inbound, caused]

    return rows


_OTHERS = (
    _fallback,
    breaker(CHAT),
    traffic(CHAT._replace(environment="staging"), calls=10),
    traffic(Edge("prod", "eu", "search", "db:5432"), calls=50),
)
CALM = (_chat(), *_OTHERS)
STORMY = (_chat(retries=40, errors=0.04, timeouts=10, **{sums.HTTP_429: 6, sums.REFUSED_CALLS: 2}), *_OTHERS)


def shipped_alertmanager(files, receivers):
    """The shipped route, with its receivers on loopback and no wait between notifications."""
    folder = files / "exporters" / "alertmanager"
    config = yaml.safe_load((folder / "alertmanager.yml").read_text().replace("/etc/alertmanager", str(folder)))
    config["global"] = {"pagerduty_url": f"{receivers.url}/pagerduty"}
    config["route"]["routes"][0]["group_interval"] = "500ms"
    (folder / "pagerduty-key").write_text(ROUTING_KEY)
    (folder / "slack-url").write_text(receivers.url + SLACK_PATH)
    return running_alertmanager(folder / "test.yml", config)


def _shipped_prometheus(files, hub_url, token, alertmanager):
    """The shipped job and rules, run more often. One hub is scraped as two pods."""
    rules_path, folder = files / "alerts" / "rules.yml", files / "exporters" / "prometheus"
    groups = yaml.safe_load(rules_path.read_text())["groups"]
    for rule in (rule for group in groups for rule in group["rules"] if "for" in rule):
        rule["for"] = "1h"  # By the hub's clock the switch is months old, so a story that took a minute would alert.
    rules_path.write_text(yaml.safe_dump({"groups": [group | {"interval": "500ms"} for group in groups]}))
    config = yaml.safe_load((folder / "prometheus.yml").read_text())
    targets = [{"targets": [hub_url.removeprefix("http://")], "labels": labels} for labels in _PODS]
    config["scrape_configs"][0] |= {"scrape_interval": "500ms", "static_configs": targets}
    config["alerting"]["alertmanagers"][0]["static_configs"] = [{"targets": [alertmanager.target]}]
    (folder / "stormwatch-token").write_text(token + "\n")
    return running_prometheus(folder / "test.yml", config)


def running_receivers():
    return running_upstream(lambda request: Reply(body=b"ok", headers={"content-type": "text/plain"}))


class Story:
    """The hub's clock runs faster than Prometheus's, by a factor that `speed` measures."""

    def __init__(self, hub, receivers):
        self.hub = hub
        self._receivers = receivers
        self._between_scrapes = threading.Lock()
        self._is_away = False

    def received(self, path):
        return [request.json for request in self._receivers.received if request.path == path]

    async def around(self, app, *request):
        await asyncio.to_thread(self._between_scrapes.acquire)
        try:
            await (Response(status_code=503) if self._is_away else app)(*request)
        finally:
            self._between_scrapes.release()

    def play(self, prometheus):
        self.prometheus = prometheus
        with self._between_scrapes:
            self.hub.run(200, *CALM)  # Baselines are learnt while Prometheus finds its targets.
        self._run_until(lambda: sum(float(each["value"][1]) for each in prometheus.query("up")) == 2, CALM)
        self.told_when_calm = list(self._receivers.received)

        with self._between_scrapes:
            self.hub.run(34, *STORMY)
            self.hub.run(1, *STORMY, breaker(CHAT, sums.BREAKER_OPENS))
            self.switch = self.hub.flip(seconds=7200, scope={"service": "chat", "environment": "prod"})
        enforcer = Sender("app", environment="prod", service="chat", mode="enforce")
        with self.hub.hub.senders.polling(enforcer, self.hub.hub.switch_manager.policy.version):
            self._run_until(lambda: self.received("/pagerduty"), STORMY)
            self._hold_steady()
        [self.storm] = self.hub.get("/api/v1/storms")

        with self._between_scrapes:
            self._is_away = True
            self.hub.restart()
        eventually(lambda: not prometheus.query("stormwatch_hub_info"))
        time.sleep(2)  # Time for the alert to resolve, if it wrongly would.
        self._is_away = False
        self._run_until(lambda: prometheus.query("stormwatch_page_active"), STORMY)
        self.told_before_the_end = self.received("/pagerduty")

        with self._between_scrapes:
            self.hub.skim(340, *CALM)
        eventually(lambda: len(self.received("/pagerduty")) > 1 and len(self.received(SLACK_PATH)) > 1)

    def _hold_steady(self):
        """Until the last window is all storm, and has enough scrapes even on a busy machine."""
        began = time.time()
        reference = f'stormwatch_attempts_total{{service_name="search"}}[{WINDOW_SECONDS}s]'

        def is_steady():
            [latest] = self.prometheus.query("min(timestamp(up))")
            self.at = float(latest["value"][1])  # Any scrape begun by then has been stored.
            scrapes = self.prometheus.query(f"count_over_time({reference}) >= 4", time=self.at)
            ups = self.prometheus.query(f"min_over_time(up[{WINDOW_SECONDS}s]) == 1", time=self.at)
            return self.at - began > WINDOW_SECONDS + 1 and len(scrapes) == len(ups) == 2

        self._run_until(is_steady, STORMY)
        [rate] = self.prometheus.query(f"max(rate({reference}))", time=self.at)
        self.speed = float(rate["value"][1]) / 50

    def _run_until(self, condition, traffics):
        def step():
            with self._between_scrapes:
                self.hub.run(1, *traffics)
            time.sleep(0.15)
            return condition()

        eventually(step, timeout=60)


@contextmanager
def played_story(folder):
    export(folder / "files")
    with ExitStack() as stack:
        receivers = stack.enter_context(running_receivers())
        config = '[labels.chat]\nteam = "ml"\n[detect.prices]\n"gpt-4o" = 0.01'
        hub = stack.enter_context(paging_hub(folder, config, receiver("webhook", receivers)))
        story = Story(hub, receivers)
        token = hub.post("/api/v1/tokens", name="prometheus", role="viewer")["token"]
        hub_url = stack.enter_context(served(hub, story.around))
        alertmanager = stack.enter_context(shipped_alertmanager(folder / "files", receivers))
        prometheus = stack.enter_context(_shipped_prometheus(folder / "files", hub_url, token, alertmanager))
        story.play(prometheus)
        yield story
