"""Describes the autopilot for the API, the CLI and the UI. Scripts read these keys, so never rename one."""

from stormwatch.core.phrases import plural
from stormwatch.core.switch_phrases import duration
from stormwatch.detect.report import Document, iso_time
from stormwatch.hub.autopilot.config import AutopilotConfig, AutopilotMode
from stormwatch.hub.hub import Hub

_MODES = {
    AutopilotMode.OFF: "It is off.",
    AutopilotMode.SHADOW: "It is in the mode shadow, so it only notes on each storm what it would have done.",
    AutopilotMode.ACT: "It cuts the retries of a storm that is left unhandled for {wait}, or that has collapsed.",
}


def autopilot_report(hub: Hub) -> Document:
    config, pause = hub.autopilot.config, hub.autopilot.pause.entry
    switches = sorted(switch.id for switch in hub.switch_manager.live.values() if switch.is_autopilots)
    if pause:
        text = f"{pause.actor} paused it, so it sets no switch and renews none."
        text += " Each of its switches stays on until it expires, unless you release it." if switches else ""
    elif hub.autopilot.has_failed:
        text = "It has failed, and is doing nothing. The hub's log says why."
    else:
        text = _what_it_does(config)
    return {
        "mode": config.mode.value,
        "may_act": AutopilotMode.ACT in config.modes,
        "wait_seconds": config.wait_seconds,
        "max_switches": config.max_switches,
        "paused": pause and {"actor": pause.actor, "at": iso_time(pause.at), "reason": pause.reason},
        "failed": hub.autopilot.has_failed,
        "switches": switches,
        "text": text,
    }


def _what_it_does(config: AutopilotConfig) -> str:
    text = _MODES[config.mode].format(wait=duration(config.wait_seconds))
    return f"{text} Its config has {plural(len(config.rules), 'rule')} with exceptions." if config.rules else text
