"""A lock on something that has no row."""

import zlib

import sqlalchemy as sa


def lock(connection: sa.Connection, name: str) -> None:
    """It is held until the transaction ends. On SQLite a writer is alone anyway."""
    if connection.dialect.name == "postgresql":
        key = zlib.crc32(f"gateway_client:{name}".encode())
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.cast(key, sa.BigInteger))))
