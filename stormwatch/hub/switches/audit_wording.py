"""Puts the entries of the audit log into words."""

from stormwatch.core.switch_phrases import level_name, level_title
from stormwatch.detect.report import Document
from stormwatch.hub.store.audit import AuditEntry
from stormwatch.hub.switches.report import entry_report

_ACTIONS = {
    "switch_set": "Turned on {switch}",
    "switch_tried": "Began a trial of {switch}",
    "switch_widened": "Widened {switch}",
    "switch_kept": "Kept {switch}",
    "switch_extended": "Extended {switch}",
    "switch_released": "Began to release {switch}",
    "switch_released_now": "Released {switch} at once",
    "switch_returned": "Put {switch} back on",
    "switch_expired": "Began to release {switch}, because it expired",
    "switch_ended": "Ended {switch}",
    "autopilot_paused": "Paused the autopilot",
    "autopilot_resumed": "Resumed the autopilot",
    "switch_scheduled": "Scheduled {switch}",
    "switch_started": "Turned on {switch}, as scheduled",
    "switch_cancelled": "Cancelled {switch} before it began",
    "switch_missed": "Did not turn on {switch}, because no hub could do so in its time",
    "silence_added": "Added the silence {subject}",
    "silence_ended": "Ended the silence {subject}",
    "storm_acknowledged": "Acknowledged the storm {subject}",
    "token_created": "Created the {role} token {subject}",
    "token_revoked": "Revoked the {role} token {subject}",
    "sessions_ended": "Signed out {subject}",
    "service_forgotten": "Forgot the retired service {subject}",
}


def worded_entry(entry_id: int, stored: AuditEntry) -> Document:
    """Return an audit entry with `what` added, which says in words what was done."""
    entry = entry_report(entry_id, stored)
    detail = entry["detail"]
    switch = f"“{level_title(detail)}” ({level_name(detail)}, {entry['subject']})" if "level" in detail else ""
    wording = _ACTIONS.get(entry["action"]) or str(entry["action"])
    return entry | {"what": wording.format(switch=switch, role=detail.get("role"), subject=entry["subject"])}
