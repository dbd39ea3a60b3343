"""Logs a warning only the first time that it applies."""

import functools
import logging
from collections.abc import Callable, Hashable

logger = logging.getLogger("jaxspec")


def new_warn_once() -> Callable[..., None]:
    """Each result remembers its own messages. With another `subject`, a message is logged again."""

    @functools.lru_cache(maxsize=128)
    def warn_once(message: str, subject: Hashable = None) -> None:
        logger.warning(message)

    return warn_once
