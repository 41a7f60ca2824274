"""The tools as an MCP client sees them, and their results as a model should get them."""

import json
import mimetypes
from collections.abc import Awaitable, Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from pydantic import BaseModel

from gateway_client.contract.errors import ExecServiceError
from gateway_client.contract.tools import TOOLS, Tool

OFFERED: dict[str, Tool[Any, Any]] = {tool.name: tool for tool in TOOLS if tool.in_mcp}

_INSTRUCTIONS = (
    "These tools work in your own Linux sandbox, which starts on first use. Keep results in"
    " /workspace: destroy_environment stores them and ends the sandbox, as does its time limit."
    " Use start_command for anything that takes more than a minute."
)
_IMAGE_FIELDS = {"png_base64": "image/png", "jpeg_base64": "image/jpeg"}

Perform = Callable[[str, dict[str, Any]], Awaitable[types.CallToolResult]]


def make_server(perform: Perform) -> Server[Any]:
    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=_listing())

    async def call_tool(_: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        return await perform(call.name, call.arguments or {})

    return Server(
        "exec-service",
        version=version("k8s-exec-service-mcp"),
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def success(request: BaseModel, response: BaseModel, added: dict[str, Any]) -> types.CallToolResult:
    """Images leave the JSON, where they would only cost tokens, and follow it."""
    fields = response.model_dump(mode="json", exclude_none=True)
    images = [
        types.ImageContent(data=result.pop(name), mime_type=kind)
        for result in fields.get("results", ())
        for name, kind in _IMAGE_FIELDS.items()
        if name in result
    ]
    kind = mimetypes.guess_type(getattr(request, "remote_path", ""))[0]
    if kind and kind in _IMAGE_FIELDS.values() and "content_base64" in fields:
        images.append(types.ImageContent(data=fields.pop("content_base64"), mime_type=kind))
    fields |= added
    text = types.TextContent(text=json.dumps(fields, ensure_ascii=False))
    return types.CallToolResult(content=[text, *images], structured_content=fields)


def failure(error: ExecServiceError) -> types.CallToolResult:
    message = error.message.encode(errors="backslashreplace").decode()
    return types.CallToolResult(
        content=[types.TextContent(text=f"{error.code}: {message}")],
        structured_content={"error": message, "code": error.code},
        is_error=True,
    )


@cache
def _listing() -> list[types.Tool]:
    return [
        types.Tool(name=name, description=tool.description, input_schema=_input_schema(tool))
        for name, tool in OFFERED.items()
    ]


def _input_schema(tool: Tool[Any, Any]) -> dict[str, Any]:
    """A model has no use for an environment's id or a key, though a program may give them."""
    schema = tool.request.model_json_schema()
    hidden = ("environment_id", "idempotency_key")
    properties = {
        name: {key: value for key, value in field.items() if key != "title"}
        for name, field in schema["properties"].items()
        if name not in hidden
    }
    required = [name for name in schema["required"] if name not in hidden]
    return {"type": "object", "properties": properties, "required": required}
