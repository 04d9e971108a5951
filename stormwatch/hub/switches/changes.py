"""Says who last changed a switch, for its card, the command line, and an operator whose own change came too late."""

from datetime import UTC, datetime

from stormwatch.hub.switches.switch import SwitchChange

_SENTENCES = {
    "switch_widened": "{actor} widened it at {at}.",
    "switch_kept": "{actor} decided to keep it at {at}.",
    "switch_started": "It started at {at}, as scheduled.",
    "switch_cancelled": "{actor} cancelled it at {at}, before it started.",
    "switch_missed": "It never started, because no hub could start it before its time ran out.",
    "switch_extended": "{actor} extended it at {at}.",
    "switch_released": "{actor} began to release it at {at}.",
    "switch_released_now": "{actor} turned it off at {at}.",
    "switch_returned": "The hub put it back on at {at}.",
    "switch_expired": "Its time ran out at {at}.",
    "switch_ended": "Its release finished at {at}.",
}


def change_sentence(change: SwitchChange) -> str:
    at = datetime.fromtimestamp(change.at, UTC).strftime("%H:%M:%S UTC")
    return _SENTENCES.get(change.action, "{actor} changed it at {at}.").format(actor=change.actor, at=at)
