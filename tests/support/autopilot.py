"""A service and its target that respond to a clocked hub's policy, and ways to ask what the autopilot did."""

from stormwatch.core import sums
from tests.support.clocked_hub import CHAT, traffic

CALLS = 40
ATTEMPTS = 4


class ModelEdge:
    """Each call is tried up to four times. The target fails a share of attempts, and all that are over its quota.

    An attempt that is over the quota uses up `refusal_cost` of it, which is how retries can crowd out the answers.
    """

    def __init__(self, clocked, edge=CHAT, *, failing=0.0, quota=None, refusal_cost=0.0, latency=0.1, **more):
        self.clocked, self.edge, self.more = clocked, edge, more
        self.failing, self.quota, self.refusal_cost, self.latency = failing, quota, refusal_cost, latency
        self.answered = CALLS

    @property
    def cut(self):
        """The share of calls whose retries an enforcer would refuse now."""
        rules, now = self.clocked.hub.switch_manager.policy.rules, self.clocked.now
        return max((1 - rule.released(now) for rule in rules if rule.scope.covers(self.edge)), default=0)

    def __call__(self, second):
        cut, failing = self.cut, 0.0
        for _ in range(60):  # The load and the failures depend on each other, so they are found by iteration.
            attempts = CALLS * (cut + (1 - cut) * sum(failing**nth for nth in range(ATTEMPTS)))
            room = (
                attempts
                if self.quota is None
                else (self.quota - self.refusal_cost * attempts) / (1 - self.refusal_cost)
            )
            failing = 1 - (1 - self.failing) * min(max(room, 0) / attempts, 1)
        retries, failures = round(attempts - CALLS), round(attempts * failing)
        self.answered = CALLS + retries - failures
        counted = {sums.REFUSED_RETRIES: round(CALLS * cut * failing), sums.LATENCY_SECONDS: self.latency * CALLS}
        return traffic(self.edge, calls=CALLS, retries=retries, failures=failures, **counted | self.more)(second)


def collapsed(clocked, edge=CHAT, **more):
    """With its retries nothing is answered. Without them, nearly three quarters of the calls are."""
    return ModelEdge(clocked, edge, quota=32, refusal_cost=0.25, **more)


def notes(clocked):
    found = {(note["at"], note["text"]): note for storm in clocked.get("/api/v1/storms") for note in storm["autopilot"]}
    return sorted(found.values(), key=lambda note: note["at"])


def actions(clocked):
    return [note["action"] for note in notes(clocked)]


def switches(clocked):
    """Every switch there has been, oldest first."""
    return clocked.get("/api/v1/switches", ended=True)[::-1]


def run_until(clocked, done, most, *edges):
    """Return the seconds that it took."""
    for second in range(1, most + 1):
        clocked.run(1, *edges)
        if done():
            return second
    raise AssertionError(f"It did not happen in {most} s: {notes(clocked)}")


def until_held(clocked, *edges):
    def is_held():
        return any(
            each.is_autopilots and not each.autopilot.on_trial for each in clocked.hub.switch_manager.live.values()
        )

    return run_until(clocked, is_held, 90, *edges)
