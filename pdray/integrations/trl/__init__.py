"""TRL's GRPO trainers, with pdray in vLLM's place."""

from pdray.integrations.trl import version as _version

_version.require_supported()

from pdray.integrations.trl.async_grpo import AsyncGRPOTrainer  # noqa: E402
from pdray.integrations.trl.grpo import GRPOTrainer  # noqa: E402
from pdray.integrations.trl.rollout_loop import AsyncRolloutLoop  # noqa: E402

__all__ = ["AsyncGRPOTrainer", "AsyncRolloutLoop", "GRPOTrainer"]
