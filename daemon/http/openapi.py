"""The OpenAPI document, derived from the contract's tables of tools and routes."""

from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel, create_model
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from gateway_client.contract.admin import READY, ROUTES, Route
from gateway_client.contract.auth import ADMIN_TOKEN_HEADER, AuthContext
from gateway_client.contract.fields import ErrorResponse
from gateway_client.contract.tools import TOOLS

_DISTRIBUTION = "k8s-exec-service-mcp"


@cache
def openapi_document() -> dict[str, Any]:
    signed = {
        tool.name: create_model(
            f"Signed{tool.name.title().replace('_', '')}",
            __base__=tool.request,
            auth_context=(AuthContext, ...),
        )
        for tool in TOOLS
    }
    requests = [*signed.values(), *(route.request for route in ROUTES)]
    responses: list[type[BaseModel]] = [ErrorResponse, *(tool.response for tool in TOOLS)]
    responses += [route.response for route in ROUTES]
    wanted: list[tuple[type[BaseModel], JsonSchemaMode]] = [
        *((model, "validation") for model in requests),
        *((model, "serialization") for model in responses),
    ]
    references, definitions = models_json_schema(
        wanted, ref_template="#/components/schemas/{model}"
    )
    schemas = definitions["$defs"]

    def content(model: type[BaseModel], mode: JsonSchemaMode) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": references[model, mode]}}}

    def operation(name: str, summary: str, response: type[BaseModel]) -> dict[str, Any]:
        answers = {
            "200": {"description": "Done.", **content(response, "serialization")},
            "default": {"description": "Refused.", **content(ErrorResponse, "serialization")},
        }
        return {"operationId": name, "summary": summary, "responses": answers}

    def route_operation(route: Route[Any, Any]) -> dict[str, Any]:
        name = route.path[1:].replace("/", "_").replace("-", "_")
        described = operation(name, route.description, route.response)
        if route is READY:
            unready = content(route.response, "serialization")
            described["responses"]["503"] = {"description": "Not ready.", **unready}
        if route.needs_token:
            described["security"] = [{"adminToken": []}]
        if route.method == "POST":
            return described | {"requestBody": content(route.request, "validation")}
        fields = schemas[route.request.__name__]["properties"].items()
        query = [{"name": key, "in": "query", "schema": schema} for key, schema in fields]
        return described | {"parameters": query}

    paths: dict[str, Any] = {
        tool.path: {
            "post": operation(tool.name, tool.description, tool.response)
            | {"requestBody": {"required": True, **content(signed[tool.name], "validation")}}
        }
        for tool in TOOLS
    }
    paths |= {route.path: {route.method.lower(): route_operation(route)} for route in ROUTES}
    paths["/openapi.json"] = {
        "get": {"operationId": "openapi", "responses": {"200": {"description": "This document."}}}
    }
    token = {"type": "apiKey", "in": "header", "name": ADMIN_TOKEN_HEADER}
    return {
        "openapi": "3.1.0",
        "info": {"title": _DISTRIBUTION, "version": version(_DISTRIBUTION)},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"adminToken": token}},
    }
