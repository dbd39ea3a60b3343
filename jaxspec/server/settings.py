"""The server's own options, checked before the model loads."""

import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxspec import checks
from jaxspec.sampling_params import MAX_SAMPLES


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_names: Sequence[str]  # A request may use any of them. Responses use the first.
    api_keys: Sequence[str] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)  # A request's own options override these.
    max_body_bytes: int = 32 << 20
    max_open_requests: int = 4096  # Running and waiting together. Each sample of each prompt counts as one.
    max_n: int = 128
    shutdown_timeout: int = 300
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    log_level: str = "info"
    logs_requests: bool = True

    def __post_init__(self) -> None:
        if "" in self.api_keys:  # A shell gives this for a variable that is not set.
            raise ValueError("--api-key must not be empty")
        for name in ("max_body_bytes", "max_open_requests", "shutdown_timeout"):
            checks.integer(f"--{name.replace('_', '-')}", getattr(self, name), 1)
        checks.integer("--max-n", self.max_n, 1, MAX_SAMPLES)
        checks.choice("--uvicorn-log-level", self.log_level, ("critical", "error", "warning", "info", "debug"))
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        if self.ssl_certfile:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.ssl_certfile, self.ssl_keyfile)
            except OSError as error:
                raise ValueError(f"--ssl-certfile and --ssl-keyfile cannot be loaded: {error}") from None
