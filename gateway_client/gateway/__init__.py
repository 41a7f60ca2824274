"""Files, billing and compute put together: one object for a process, one block for a turn."""

from gateway_client.gateway.admin_routes import AdminRoutes
from gateway_client.gateway.importer import ImportReport
from gateway_client.gateway.lifespan import Gateway
from gateway_client.gateway.settings import GatewaySettings
from gateway_client.gateway.turns.turn import AgentRun, Turn, TurnResult

__all__ = [
    "AdminRoutes",
    "AgentRun",
    "Gateway",
    "GatewaySettings",
    "ImportReport",
    "Turn",
    "TurnResult",
]
