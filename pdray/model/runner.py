"""One rank's device: its weights, its KV pool, and the steps that run on them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pdray.model.backend import Backend, backend_for
from pdray.model.config import RunnerConfig
from pdray.model.host_tier import HostTier
from pdray.model.kernels.native_library import invariant_tables
from pdray.model.kv_cache import KVCache
from pdray.model.linear import limit_kernel_caches
from pdray.model.ranks import RankGroup
from pdray.model.sizing import has_room_to_stage, size_pool
from pdray.model.stepper import Stepper
from pdray.model.weights import Weights
from pdray.protocol.plan import StepPlan, StepResult
from pdray.protocol.weight_layout import WeightLayout

__all__ = ["Runner", "RunnerConfig"]


class Runner:
    """Use it only from the thread that built it. One that is built `asleep` holds no memory until it is allocated."""

    def __init__(
        self,
        config: RunnerConfig,
        backend: Backend | None = None,
        group: RankGroup | None = None,
        *,
        asleep: bool = False,
    ) -> None:
        """The ranks of a group must be prepared at the same time, and then launch the same number of plans."""
        assert (group.size if group else 1) == config.shard.num_ranks
        self.config, self.geometry = config, size_pool(config)
        self._backend, self._group = backend, group
        torch.set_num_threads(config.threads)
        if config.device == "cuda":
            # UCX cannot share expandable segments between processes, and silently takes a far slower path.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        else:
            limit_kernel_caches()
            if config.deterministic:
                invariant_tables()  # so that even a node that starts asleep is refused now, if it has no compiler
        layout, dtype = WeightLayout(config.spec, config.shard), getattr(torch, config.dtype)
        self.weights = Weights(
            layout,
            dtype,
            torch.device(config.device),
            has_room_to_stage(config, self.geometry),
            asleep=asleep,
            plain_head=config.has_float32_head,
            all_plain=config.deterministic,
        )
        self._cache: KVCache | None = None
        self._host_tier: HostTier | None = None
        self._stepper: Stepper | None = None
        self._is_warm = False
        if not asleep:
            self.allocate_pool()
            self.prepare()

    @property
    def cache(self) -> KVCache:
        assert self._cache is not None
        return self._cache

    @property
    def kv(self) -> Tensor:
        return self.cache.pool

    @property
    def num_marks_passed(self) -> int:
        """Changes while a GPU gets through a step, for whoever watches from another thread."""
        return stepper.num_marks_passed if (stepper := self._stepper) else 0

    def allocate_pool(self) -> None:
        cache = KVCache(self.config, self.geometry)
        if self.geometry.num_host_pages and self._host_tier is None:
            self._host_tier = HostTier(cache, self.geometry)
        self._cache = cache

    def release_pool(self) -> None:
        """The host tier stays."""
        self._cache = self._stepper = None

    def release_graphs(self) -> None:
        """Every slot must then be set up again."""
        self._stepper = None

    def prepare(self) -> Stepper:
        """The first time, this compiles kernels and captures every graph. Later each is captured when it is needed."""
        assert self._cache is not None
        if self._stepper is None or self._stepper.tensors is not self.weights.tensors:
            # Freed graphs' memory pool cannot be used again.
            backend = self._backend or backend_for(self.config.device, self.config.deterministic)
            self._stepper = Stepper(
                self.config, self.weights.tensors, self._cache, self._host_tier, backend, self._group
            )
        if not self._is_warm:
            self._is_warm, self.weights.starts_at_zero = True, False
            self._stepper.warm_up()
        return self._stepper

    def launch(self, plan: StepPlan) -> None:
        """Starts a step. On a GPU this only queues work, and waits for none of it."""
        self.prepare().launch(plan)

    def sample(self, masks: Mapping[int, bytes]) -> None:
        """Ends the launch of a plan that has `matchers`. Each mask has a bit for each token that its entry may draw."""
        assert self._stepper is not None
        self._stepper.sample(masks)

    def collect(self) -> StepResult:
        """Waits for the oldest step that has been launched. Its KV and its page copies are then complete."""
        assert self._stepper is not None
        return self._stepper.collect()
