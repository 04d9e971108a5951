"""Adds the scope, expiry and last use of tokens, and the sessions of people who sign in through OpenID Connect."""

import unicodedata

from alembic import op
from sqlalchemy import JSON, Column, Double, Text, column, select, table

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    # An existing token gets null in each column, so it has no scope and never expires.
    op.add_column("tokens", Column("scope", JSON))
    op.add_column("tokens", Column("expires_at", Double))
    op.add_column("tokens", Column("last_used_at", Double))
    op.add_column("sessions", Column("person", JSON))
    # A token with this name would pass for the autopilot in the audit log. No other token has brackets in its name.
    tokens = table("tokens", column("name", Text))
    for name in op.get_bind().scalars(select(tokens.c.name)).all():
        if unicodedata.normalize("NFKC", name).casefold() == "autopilot":
            op.execute(tokens.update().where(tokens.c.name == name).values(name=f"{name} (token)"))
