"""The server's routes, and the check of its API key."""

import asyncio
import hmac
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxspec.frontend import Frontend
from jaxspec.protocol.body import CHAT_URL, COMPLETIONS_URL
from jaxspec.server import tokenizing
from jaxspec.server.bodies import error_response, json_response, read_body
from jaxspec.server.completions import Completions
from jaxspec.server.prometheus import EngineCollector
from jaxspec.server.settings import Settings

HEALTH_URL = "/health"


def build_app(frontend: Frontend, settings: Settings) -> Starlette:
    completions, started_at = Completions(frontend, settings), int(time.time())
    max_model_len = frontend.engine.loop.limits.max_model_len
    registry = CollectorRegistry()
    registry.register(EngineCollector(frontend, settings.model_names[0]))
    ProcessCollector(registry=registry)

    async def health(request: Request) -> Response:
        try:
            frontend.engine.check_health()
        except RuntimeError:
            raise HTTPException(503, "the engine has failed") from None  # The reason is not for callers without a key.
        return Response()

    async def models(request: Request) -> Response:
        card = {"object": "model", "created": started_at, "owned_by": "jaxspec", "max_model_len": max_model_len}
        return json_response({"object": "list", "data": [{"id": name, **card} for name in settings.model_names]})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    async def tokenize(request: Request) -> Response:
        body = await read_body(request, settings)
        content = await asyncio.to_thread(tokenizing.tokenize, frontend.tokenizer, body, settings.template_options)
        return json_response(content | {"max_model_len": max_model_len})

    async def detokenize(request: Request) -> Response:
        body = await read_body(request, settings)
        return json_response(await asyncio.to_thread(tokenizing.detokenize, frontend.tokenizer, body))

    async def tokenizer_info(request: Request) -> Response:
        return json_response(tokenizing.describe(frontend.tokenizer))

    async def package_version(request: Request) -> Response:
        return json_response({"version": version("jaxspec")})

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(error)

    routes = [
        Route(CHAT_URL, completions, methods=["POST"]),
        Route(COMPLETIONS_URL, completions, methods=["POST"]),
        Route("/v1/models", models),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
        Route("/tokenizer_info", tokenizer_info),
        Route("/version", package_version),
        Route("/metrics", metrics),
        Route(HEALTH_URL, health),
    ]
    handlers: dict[Any, Any] = dict.fromkeys((HTTPException, ValueError, Exception), on_error)
    middleware = [Middleware(RequireKey, settings.api_keys)] if settings.api_keys else []
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


class RequireKey:
    """It is plain ASGI, because Starlette's `BaseHTTPMiddleware` would hide that a client has left."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] != HEALTH_URL and not self._has_key(scope):
            app = error_response(HTTPException(401, "the API key is missing or wrong", {"www-authenticate": "Bearer"}))
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, given = Headers(scope=scope).get("authorization", "").encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and any(hmac.compare_digest(given, key) for key in self._keys)
