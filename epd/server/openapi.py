"""Add request bodies to the OpenAPI document. Routes parse their own, so FastAPI cannot."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_REFERENCE = "#/components/schemas/{model}"


def takes(body: type[BaseModel]) -> dict[str, Any]:
    """The `openapi_extra` of a route that takes this body."""
    schema = {"$ref": _REFERENCE.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def describe_bodies(app: FastAPI, *bodies: type[BaseModel]) -> None:
    """Add the bodies' schemas. Call this after the last route: FastAPI caches the document."""
    _, schemas = models_json_schema([(b, "validation") for b in bodies], ref_template=_REFERENCE)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
