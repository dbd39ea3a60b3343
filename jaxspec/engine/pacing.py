"""Limits how many updates the streams of an event loop get."""

from jaxspec.engine.request import Request

# An event loop shares the GIL with the engine's thread, and needs about 0.1 ms to send one update to a client. An
# update for each of hundreds of streams at every step would leave the device waiting for that.
UPDATES_PER_SECOND = 2000


class Pacer:
    """Gives streams evenly spaced turns, so that under load each update holds the tokens of several steps."""

    def __init__(self) -> None:
        self._last_turn_at = 0.0

    def take_turn(self, request: Request, now: float) -> bool:
        """Returns whether the request gets an update now. Its first and its last never wait."""
        if request.finished or not request.takes_turns:
            return True
        if now < request.next_turn_at:
            return False
        request.next_turn_at = self._last_turn_at = max(self._last_turn_at, now) + 1 / UPDATES_PER_SECOND
        return True
