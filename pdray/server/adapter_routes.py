"""vLLM's and SGLang's routes that load and unload a LoRA adapter."""

from functools import partial
from typing import Any

from fastapi import APIRouter

from pdray.client.gateway_engine import GatewayEngine
from pdray.server.actions import action_route
from pdray.server.fields import Body

router = APIRouter()
_route = partial(action_route, router)


class LoadBody(Body):
    lora_name: str
    lora_path: str
    weight_version: str | int | None = None

    hints = ("load_inplace", "pinned", "lora_id")  # the one adapter is always replaced in place, and never evicted


class UnloadBody(Body):
    lora_name: str

    hints = ("lora_int_id", "lora_id")


@_route("/load_lora_adapter", "Every node has merged the adapter.")
@_route("/v1/load_lora_adapter", "Every node has merged the adapter.")
async def load_lora_adapter(engine: GatewayEngine, body: LoadBody) -> dict[str, Any]:
    await engine.load_adapter(body.lora_name, body.lora_path, body.weight_version)
    return {"loaded_adapters": {body.lora_name: body.lora_path}}


@_route("/unload_lora_adapter", "Every node serves the base again.")
@_route("/v1/unload_lora_adapter", "Every node serves the base again.")
async def unload_lora_adapter(engine: GatewayEngine, body: UnloadBody) -> dict[str, Any]:
    await engine.unload_adapter(body.lora_name)
    return {"loaded_adapters": {}}
