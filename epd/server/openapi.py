"""Describe the bodies that routes read for themselves, which FastAPI does not see."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_REFERENCE = "#/components/schemas/{model}"


def takes(body: type[BaseModel]) -> dict[str, Any]:
    """For a route's `openapi_extra`."""
    schema = {"$ref": _REFERENCE.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def describe_bodies(app: FastAPI, *bodies: type[BaseModel]) -> None:
    """Call this once the routes are in."""
    _, schemas = models_json_schema([(b, "validation") for b in bodies], ref_template=_REFERENCE)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
