"""Who ordered what. A row is written in the transaction that carries the order out."""

from datetime import datetime

from pydantic import BaseModel

from supervisor.store.database import Transaction


class Actor(BaseModel):
    name: str
    request_id: str


def record(
    transaction: Transaction,
    actor: Actor,
    operation: str,
    target: tuple[str, str | None],
    payload: dict[str, object],
    now: datetime,
) -> None:
    columns = {
        "request_id": actor.request_id,
        "operation": operation,
        "target_type": target[0],
        "target_id": target[1],
        "actor": actor.name,
        "payload_json": payload,
        "status": "success",
        "created_at": now,
    }
    transaction.insert("exec_admin_audit_log", columns)
