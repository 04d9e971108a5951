"""Adds the tables of silences and acknowledgements."""

from alembic import op
from sqlalchemy import JSON, Column, Double, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "silences",
        Column("id", Text, primary_key=True),
        Column("ends_at", Double, nullable=False, index=True),
        Column("document", JSON, nullable=False),
    )
    op.create_table(
        "acknowledgements",
        Column("id", Text, primary_key=True),
        Column("at", Double, nullable=False, index=True),
        Column("document", JSON, nullable=False),
    )
