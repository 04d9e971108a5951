"""Store a database with every kind of record in tests/faults/schemas/, where later migrations are tried on it.

Run `python -m scripts.store_schema` after each migration. Never make again the file of a released schema.
"""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from stormwatch.core.policy import Scope
from stormwatch.core.storms import StormAcknowledgement
from stormwatch.hub.auth.tokens import _hashed
from stormwatch.hub.silences.silence import Silence
from stormwatch.hub.store import schema, silences
from tests.support import paging
from tests.support.clocked_hub import traffic
from tests.support.upstream import running_upstream

SCHEMAS = Path(__file__).parents[1] / "tests" / "faults" / "schemas"


def live_through_everything(hub):
    hub.run(130, paging.CALM)
    ended = hub.storm(paging.ORDERS)
    hub.skim(340, paging.CALM, traffic(paging.ORDERS))
    assert hub.get(f"/api/v1/storms/{ended['id']}")["state"] == "resolved"
    storms = (paging.STORM, paging.RATE_LIMITED, paging.client_loop)
    hub.run(40, *storms)
    hub.run(1, *storms, paging.FLAP)

    hub.post(f"/api/v1/switches/{hub.flip(reason='Ünïcode → kept')['id']}/extend", seconds=600)
    hub.post(f"/api/v1/switches/{hub.flip('tight')['id']}/release", now=True)
    hub.flip("shed", share=0.3, status=429, scope={"service": "gateway", "route": "GET /sync"})
    hub.flip("tight", seconds=15, scope={"service": "orders"})
    hub.run(22, *storms)
    hub.post(f"/api/v1/switches/{hub.flip(scope={'service': 'search'})['id']}/release")
    hub.post("/api/v1/notify/test")

    for role in ("agent", "viewer", "operator"):
        hub.post("/api/v1/tokens", name=f"some-{role}", role=role)
    hub.post("/api/v1/tokens", name="some-team", role="operator", services=["orders-*"], seconds=86_400)
    hub.api.delete("/api/v1/tokens/some-operator").raise_for_status()
    viewer = _hashed("dummy-viewer-token")
    with hub.hub.database.writing() as connection:
        connection.execute(schema.tokens.update().where(schema.tokens.c.role == "viewer").values(id=viewer))
        connection.execute(schema.sessions.insert().values((_hashed("dummy-session"), viewer, hub.now + 3600)))
        silence = Silence("5e1ec7ed", Scope(service="billing"), "Upgrade", "ana", hub.now, hub.now, hub.now + 3600)
        silences.save(connection, silence)
        silences.save_acknowledgement(connection, [ended["id"]], StormAcknowledgement("ana", hub.now, "Looking"))
        # Only hubs on PostgreSQL write these two.
        connection.execute(schema.lease.insert().values((1, "a-hub", hub.now)))
        connection.execute(schema.hubs.insert().values(("a-hub", hub.now, hub.hub.senders.packed())))
        connection.execute(schema.journal.delete().where(schema.journal.c.at < hub.now - 30))  # To keep it small.


def main():
    with tempfile.TemporaryDirectory() as folder, running_upstream() as receiver:
        with paging.paging_hub(Path(folder), paging.receiver("webhook", receiver)) as hub:
            live_through_everything(hub)
        with closing(sqlite3.connect(hub.settings.data / "stormwatch.db")) as connection:
            [version] = connection.execute("SELECT version_num FROM alembic_version").fetchone()
            SCHEMAS.mkdir(exist_ok=True)
            (SCHEMAS / f"{version}.sql").write_text("\n".join(connection.iterdump()) + "\n", encoding="utf-8")
    print(SCHEMAS / f"{version}.sql")


if __name__ == "__main__":
    main()
