"""Says once why a caller is still waiting."""

import logging
import time

logger = logging.getLogger(__name__)

LONG_WAIT = 5.0


class LongWait:
    def __init__(self) -> None:
        self._since: float | None = None
        self._has_logged = False

    def note(self, reason: str | None) -> None:
        """Call it now and then. None says that the wait is over."""
        if reason is None:
            self._since, self._has_logged = None, False
        elif self._since is None:
            self._since = time.monotonic()
        elif not self._has_logged and time.monotonic() - self._since > LONG_WAIT:
            self._has_logged = True
            logger.warning("pdray has waited %g s for %s", LONG_WAIT, reason)
