"""Other engines' weight routes that pdray will not serve. Each says why, and reads no body."""

from fastapi import APIRouter, HTTPException

router = APIRouter()

WAYS_TO_UPDATE = (
    "engine.update_weights in Python, pdray.integrations.trl, rollout.name=pdray in verl, or an update from disk "
    "(/update_weights with weight_dir, or /update_weights_from_disk)"
)
_VLLM_TRANSFER = f"belongs to vLLM's raw NCCL group and pickled IPC handles, which pdray lacks; use {WAYS_TO_UPDATE}"
_LOAD_AN_ADAPTER = "use /load_lora_adapter with a folder, or pass the PEFT model to engine.update_weights in Python"
_REASONS = {
    "/init_weight_transfer_engine": _VLLM_TRANSFER,
    "/start_weight_update": _VLLM_TRANSFER,
    "/finish_weight_update": _VLLM_TRANSFER,
    "/shutdown_weight_transfer_engine": _VLLM_TRANSFER,
    "/init_broadcaster": f"joins prime-rl's own NCCL or NIXL transfer, which pdray lacks; use {WAYS_TO_UPDATE}",
    "/collective_rpc": f"calls a method of vLLM's workers, which pdray lacks; for weights, use {WAYS_TO_UPDATE}",
    "/load_lora_adapter_from_tensors": f"takes a pickle, which would let any caller run code; {_LOAD_AN_ADAPTER}",
    "/load_lora_adapter_from_distributed": f"broadcasts an adapter, which pdray cannot receive; {_LOAD_AN_ADAPTER}",
    "/update_weights_from_tensor": (
        f"takes a pickle, which would let any caller run code; use /update_weights_from_distributed, {WAYS_TO_UPDATE}"
    ),
}


def _add(path: str, reason: str) -> None:
    @router.post(path, name=path.removeprefix("/"), status_code=501, description=f"This route {reason}.")
    async def refuse() -> None:
        raise HTTPException(501, f"{path} {reason}")


for _refused in _REASONS.items():
    _add(*_refused)
