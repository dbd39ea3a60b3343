"""Reads a request's JSON body, and writes JSON responses and errors."""

import asyncio
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from jaxspec import checks
from jaxspec.protocol.json_text import parse_json
from jaxspec.server.settings import Settings

SMALL_BODY_BYTES = 1 << 16  # A larger body is parsed on a thread, so that other streams go on meanwhile.


async def read_body(request: Request, settings: Settings) -> dict[str, Any]:
    """Also checks the model that the body names."""
    too_large = HTTPException(413, f"the body is larger than the limit of {settings.max_body_bytes} bytes")
    if int(request.headers.get("content-length", 0)) > settings.max_body_bytes:
        raise too_large
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            if len(data) > settings.max_body_bytes:
                raise too_large
    except ClientDisconnect:
        raise ValueError("the body is incomplete") from None
    body = _parse(data) if len(data) <= SMALL_BODY_BYTES else await asyncio.to_thread(_parse, data)
    if body.get("model") not in (None, "") and checks.text("model", body["model"]) not in settings.model_names:
        served = ", ".join(map(repr, settings.model_names))
        raise HTTPException(404, f"the model {body['model'][:200]!r} does not exist; this server has {served}")
    return body


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_content(error: Exception) -> dict[str, Any]:
    """A ValueError is the client's mistake. As in vLLM, `code` is the HTTP status."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = 400 if isinstance(error, ValueError) else 500, str(error)
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def error_response(error: Exception) -> Response:
    content = error_content(error)
    return json_response(content, content["error"]["code"], error.headers if isinstance(error, HTTPException) else None)


def _parse(data: bytearray) -> dict[str, Any]:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise ValueError("the body is not valid UTF-8") from None
    if not isinstance(body := parse_json(text, "the body"), dict):
        checks.refuse("the body", "a JSON object", body)
    return body
