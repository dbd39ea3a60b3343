"""Listens for requests until a signal arrives or the engine fails."""

import gc
import socket
import sys
import time

import uvicorn

from jaxspec.frontend import Frontend
from jaxspec.server.app import build_app
from jaxspec.server.settings import Settings

# After the engine has failed, `/health` says so for this long before the server stops.
FAILURE_NOTICE_SECONDS = 3.0
# A client's pool may reuse a connection just as the server closes it, so this outlasts the usual pools' idle time.
KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """Takes the address without listening yet, so that a port in use is reported before the model loads."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise ValueError(f"cannot listen on {host} at port {port}: {error.strerror}") from None
    return listener


def tune_interpreter() -> None:
    """Keeps Python from holding up the engine's thread. Call it once the model has loaded."""
    gc.freeze()  # A full collection would otherwise visit all of JAX's objects.
    sys.setswitchinterval(0.001)  # A step takes the GIL several times, and a busy event loop would keep it for 5 ms.


class Server(uvicorn.Server):
    """Once `should_exit` is set, as by SIGTERM, it takes no new requests and finishes those that are open."""

    def __init__(self, frontend: Frontend, settings: Settings) -> None:
        config = uvicorn.Config(
            build_app(frontend, settings),
            lifespan="off",
            ws="none",
            log_level=settings.log_level,
            access_log=settings.logs_requests,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.shutdown_timeout,
            ssl_keyfile=settings.ssl_keyfile,
            ssl_certfile=settings.ssl_certfile,
        )
        super().__init__(config)
        self._engine = frontend.engine
        self._failure: tuple[RuntimeError, float] | None = None  # With the time at which it was noticed.

    def run_on(self, listener: socket.socket) -> None:
        """Raises the engine's failure, if that is why it stopped."""
        self.run([listener])
        if self._failure is not None:
            raise self._failure[0]

    async def on_tick(self, counter: int) -> bool:
        try:
            self._engine.check_health()
        except RuntimeError as error:
            self._failure = self._failure or (error, time.monotonic())
        if self._failure is not None and time.monotonic() - self._failure[1] > FAILURE_NOTICE_SECONDS:
            return True
        return await super().on_tick(counter)
