"""Holds a process's counts and sends them to a hub. Every span processor and guard for that hub shares one reporter."""

import atexit
import itertools
import logging
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import ClassVar, Protocol

from opentelemetry.sdk import resources
from opentelemetry.sdk.resources import Resource

from stormwatch.agent.layers.recorder import LayerRecorder
from stormwatch.agent.tracing.counting_queue import CountingQueue
from stormwatch.agent.tracing.exits import ExitHooks
from stormwatch.agent.tracing.span_tree import SpanNode, SpanTree
from stormwatch.core import forks
from stormwatch.core.attempts import NANOSECONDS
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.counts import CountsBuffer, Row, Source
from stormwatch.core.keys import Process, Service, clean_name
from stormwatch.core.version import __version__
from stormwatch.core.wire import Sender
from stormwatch.guard.patches.imports import when_imported
from stormwatch.link.connection import HubAddress
from stormwatch.link.counts_exporter import CountsExporter
from stormwatch.spans.matcher import RetryMatcher
from stormwatch.spans.model_spans import ModelSpanReader
from stormwatch.spans.span import process_of, service_of

logger = logging.getLogger("stormwatch")
EXIT_TIMEOUT = 2.0
_ABRUPT_EXIT_TIMEOUT = 1.0
END_OF_TIME = 1 << 63
MAX_UNCOLLECTED_ROWS = 50_000
_MAX_RESOURCES = 64
Names = tuple[str | None, str | None, str | None]  # These are the environment, the site and the service.
NO_NAMES: Names = (None, None, None)
_NOT_IDENTIFIED = (None, NO_NAMES, Service("", "", ""))
_faults_logged: set[str] = set()
_serials = itertools.count()


def log_fault(where: str) -> None:
    """Log the exception that is being handled, once for each place.

    A bug of ours must not reach the app or flood its log.
    """
    if where not in _faults_logged:
        _faults_logged.add(where)
        kind, _, stack = sys.exc_info()  # The message is left out, because it may quote a request.
        frames = "".join(traceback.format_tb(stack))
        logger.error("stormwatch: a fault in %s was ignored; counts may be low.\n%s%s", where, frames, kind)


@contextmanager
def ignoring_faults(where: str) -> Iterator[None]:
    """Log an error that the block raises, and carry on. Hot paths use `try` and `log_fault`, which cost less."""
    try:
        yield
    except Exception:
        log_fault(where)


class ReporterHooks(Protocol):
    """What a reporter needs from the installed guard."""

    def describe(self, sender: Sender) -> Sender:
        """Add the guard's mode and abilities to what the hub is told about this process."""

    def announce(self) -> None:
        """Tell the hub at once that the process's details have changed."""

    def count_pending(self, now: int) -> None:
        """Count what has been held back, because the counts are about to be collected."""

    def after_fork(self) -> None: ...


class Reporter:
    """The counts that this process has for one hub, with the matcher that makes them and the thread that sends them.

    Hold `lock` around any use of `counts`, `matcher` or `model_spans`, and around `tree.end`. Work that is given to
    `queue` is done with the lock held.
    """

    _shared: ClassVar[dict[HubAddress, "Reporter"]] = {}

    def __init__(self, address: HubAddress) -> None:
        self.address = address
        self.service = Service("", "", "")  # This is the service that the process is known as so far.
        self.node_attribute = f"_stormwatch_node_{next(_serials)}"
        self._given_names = NO_NAMES
        self._resource: Resource | None = None  # This is the resource of the tracer provider, once there is one.
        self._process = Process(self.service)
        self._services = BoundedDict[tuple[int, Names], tuple[Service, Resource]](_MAX_RESOURCES)
        self._last_identified: tuple[Resource | None, Names, Service] = _NOT_IDENTIFIED
        self.enforcer: ReporterHooks | None = None
        self.layers = LayerRecorder()
        self._users = 0
        self._start()

    @classmethod
    def acquire(cls, address: HubAddress) -> "Reporter":
        """Get the shared reporter for a hub. It runs until everything that acquired it has called `release`."""
        reporter = cls._shared.get(address) or cls._shared.setdefault(address, cls(address))
        reporter._users += 1
        return reporter

    @classmethod
    def running(cls) -> list["Reporter"]:
        return list(cls._shared.values())

    def release(self, timeout: float = EXIT_TIMEOUT) -> None:
        self._users -= 1
        if self._users > 0:
            self.flush(timeout)
        else:
            self._close(timeout)

    def node_of(self, span: object) -> SpanNode | None:
        """The node of a span, even of one that has ended, because work may still start under it."""
        return getattr(span, self.node_attribute, None)

    def give_names(self, names: Names) -> None:
        """Set the names that were given to `install()`. They override a resource's, but not a processor's own."""
        with self.lock:
            self._given_names, self._last_identified = names, _NOT_IDENTIFIED
            self._services.clear()
        self.identify(self._resource or _default_resource(), traced=self._resource is not None)

    def identify(self, resource: Resource, own: Names = NO_NAMES, traced: bool = True) -> Service:
        """The service that a resource names. The caller need not hold the lock.

        `own` holds the names that a processor was given. The process as a whole is known by the service of its newest
        resource. `traced` is False if the resource comes from the environment and not from a tracer provider.
        """
        last_resource, last_own, service = self._last_identified
        if resource is last_resource and own is last_own:
            return service
        with self.lock:
            known = self._services.get((id(resource), own))
            service = known[0] if known else self._add_resource(resource, own, traced)
            self._last_identified = (resource, own, service)
        return service

    def _add_resource(self, resource: Resource, own: Names, traced: bool) -> Service:
        choices = zip(own, self._given_names, service_of(resource.attributes), strict=True)
        service = Service(*(clean_name(first or given or found) for first, given, found in choices))
        self._services.put((id(resource), own), (service, resource))
        self._resource, self._process = resource if traced else None, process_of(resource.attributes)
        before, self.service = self.service, service
        if service != before and (enforcer := self.enforcer):
            enforcer.announce()
        return service

    def protect_counts(self) -> None:
        """Call this as soon as there is something to count, so that it is sent however the process ends."""
        if not _exit_hooks.armed and self._shared:
            with ignoring_faults("the hooks for the end of the process"):
                _exit_hooks.arm()

    def _bound_backlog(self) -> None:
        """Drop the counts if too many have piled up.

        That happens if the thread that collects them is stuck, or was lost in a fork that Python was not told of.
        """
        if len(self.counts) > MAX_UNCOLLECTED_ROWS:
            self._exporter.dropped(len(self.counts.drain()))

    def flush(self, timeout: float) -> None:
        self._exporter.flush(timeout)

    def sender(self) -> Sender:
        _, instance, host, pid, _ = self._process
        sender = Sender(self._sender_id, "agent", host or socket.gethostname(), __version__, *self.service)
        sender = replace(sender, instance=instance, pid=pid or str(os.getpid()), sees_spans=self._resource is not None)
        return enforcer.describe(sender) if (enforcer := self.enforcer) else sender

    def _start(self) -> None:
        """Start with no counts.

        This also runs in a forked child, which must not use its parent's counts, lock or id.
        """
        # The lock is reentrant, because the garbage collector can end a span on a thread that is already counting one.
        self.lock = threading.RLock()
        self.queue = CountingQueue(self.lock, log_fault, self._bound_backlog)
        self.counts = CountsBuffer(Source.AGENT)
        self.matcher = RetryMatcher(self.counts)
        self.model_spans = ModelSpanReader()
        self.tree = SpanTree(self.matcher)
        self._sender_id = os.urandom(12).hex()
        collect_due = partial(self._collect, whole_seconds=True)
        self._exporter = CountsExporter(self.address, self.sender, self._collect, collect_due, self.layers.encoded)
        if self.enforcer:
            self.enforcer.after_fork()

    def _collect(self, *, whole_seconds: bool = False) -> list[Row]:
        """Take the counts.

        `whole_seconds` leaves the current second, which would cost twice as much if sent in two parts.
        """
        with self.lock:
            self._count_pending(now := time.time_ns())
            return self.model_spans.add_to(self.counts.drain(but_for=now // NANOSECONDS if whole_seconds else None))

    def _count_pending(self, now: int) -> None:
        self.queue.catch_up()
        self.matcher.release_held(now)
        if enforcer := self.enforcer:
            enforcer.count_pending(now)

    def _close(self, timeout: float = EXIT_TIMEOUT) -> None:
        if self._shared.get(self.address) is self:
            with self.lock:
                self._count_pending(END_OF_TIME)
            self._exporter.close(timeout)
            # It stays listed until now, so that a signal which arrives meanwhile waits for the last counts too.
            self._shared.pop(self.address, None)
            if not self._shared:
                _exit_hooks.disarm()

    def _finish(self) -> None:
        """Send everything, because the process is about to end without running its `atexit` hooks."""
        if self.lock.acquire(timeout=_ABRUPT_EXIT_TIMEOUT):
            try:
                self._count_pending(END_OF_TIME)
            finally:
                self.lock.release()
            self._exporter.flush(_ABRUPT_EXIT_TIMEOUT, last=True)


def _default_resource() -> Resource:
    """The resource that a provider would have, without the app's own detectors, which may wait on the network."""
    resource = resources.OTELResourceDetector().detect()
    instance_detector = getattr(resources, "ServiceInstanceIdResourceDetector", None)  # Older SDKs have none.
    return resource if instance_detector is None else Resource(instance_detector().detect().attributes).merge(resource)


def _for_each_reporter(action: Callable[[Reporter], None]) -> None:
    for reporter in Reporter.running():
        with ignoring_faults("the link to the hub"):
            action(reporter)


def _holds_a_lock() -> bool:
    """Whether the calling thread holds the lock of any reporter."""
    for reporter in Reporter.running():
        with suppress(RuntimeError):  # A condition raises this unless the calling thread holds its lock.
            threading.Condition(reporter.lock).notify()
            return True
    return False


def _restart_in_child() -> None:
    _for_each_reporter(Reporter._start)
    # This cannot wait for the first count, because `os._exit(work())` looks the function up before it runs `work`.
    if Reporter._shared:
        _exit_hooks.wrap_endings()


_exit_hooks = ExitHooks(partial(_for_each_reporter, Reporter._finish), _holds_a_lock)
atexit.register(_for_each_reporter, Reporter._close)
forks.after_fork(_restart_in_child)
if forks.follow_uwsgi_workers():
    when_imported("uwsgidecorators", lambda _: forks.follow_uwsgi_workers())
