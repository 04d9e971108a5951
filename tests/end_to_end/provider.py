"""An LLM provider with a limited capacity, and its own record of every request. It knows nothing of stormwatch."""

import json
import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from tests.support.upstream import Reply

_WORK_SECONDS = 1.2
_COST_OF_REJECTING = 0.2  # As a share of the cost of answering. This is how retries can crowd out every answer.
_BURST = 2


def _event(document):
    return f"data: {json.dumps(document)}\n\n".encode()


_EVENTS = {"content-type": "text/event-stream"}
_ANSWER = b"".join(_event({"choices": [{"delta": {"content": word}}]}) for word in ("hel", "lo")) + b"data: [DONE]\n\n"
_OVERLOADED = _event({"error": {"type": "server_error", "message": "The server is overloaded."}})


class Entry(NamedTuple):
    at: float
    service: str  # Each service uses its name as its API key.
    prompt: str  # Each call has a prompt of its own.
    is_first: bool
    answered: bool


@dataclass
class Record:
    """The requests that the provider received in a window of time."""

    entries: list[Entry]
    seconds: float

    def of(self, service):
        return Record([entry for entry in self.entries if entry.service == service], self.seconds)

    @property
    def counts(self):
        calls = sum(entry.is_first for entry in self.entries)
        return {"attempts": len(self.entries), "calls": calls, "retries": len(self.entries) - calls}

    @property
    def rate(self):
        return len(self.entries) / self.seconds

    @property
    def first_attempts_failing(self):
        return sum(entry.is_first and not entry.answered for entry in self.entries) / self.counts["calls"]

    @property
    def calls_failing(self):
        return 1 - sum(entry.answered for entry in self.entries) / self.counts["calls"]

    @property
    def requests_per_call(self):
        """The numbers of requests that were seen for the calls that began in the window."""
        requests = Counter(entry.prompt for entry in self.entries)
        return {requests[entry.prompt] for entry in self.entries if entry.is_first}


class Provider:
    """A script for `Upstream`. `capacity` is how many answers it can give in a second, or None for any number."""

    def __init__(self, refusal=503):
        self.capacity = None
        self._refusal = refusal
        self._entries, self._prompts = [], set()
        self._began = self._refilled_at = time.time()
        self._tokens = 0.0

    def __call__(self, request):
        now, prompt = time.time(), request.json["messages"][0]["content"]
        service, answered = request.headers["authorization"].removeprefix("Bearer "), self._admits(now)
        self._entries.append(Entry(now, service, prompt, prompt not in self._prompts, answered))
        self._prompts.add(prompt)
        delay = _WORK_SECONDS if answered else 0
        if request.json.get("stream"):  # A stream gets its 200 at once, and only then learns that there is no room.
            return Reply(200, _ANSWER if answered else _OVERLOADED, _EVENTS, delay, chunked=True)
        return Reply(200 if answered else self._refusal, headers={}, delay=delay)

    def record(self, since=None, until=None):
        since, until = since or self._began, until or time.time()
        return Record([entry for entry in self._entries if since <= entry.at < until], until - since)

    def _admits(self, now):
        elapsed, self._refilled_at = now - self._refilled_at, now
        if self.capacity is None:
            return True
        self._tokens = min(self._tokens + elapsed * self.capacity, _BURST)
        admitted = self._tokens >= 1
        self._tokens = max(self._tokens - (1 if admitted else _COST_OF_REJECTING), -_BURST)
        return admitted
