"""Keeps unfinished samples out of training."""

from pdray.protocol.errors import EngineUnavailableError
from pdray.protocol.results import Result


def require_finished(results: list[Result]) -> list[Result]:
    """TRL would reward an aborted sample as if the model had chosen to end there."""
    for result in results:
        if result.finish_reason and result.finish_reason.type == "abort":
            raise EngineUnavailableError(f"a rollout was aborted: {result.finish_reason.message}")
    return results
