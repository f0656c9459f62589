"""SGLang's `/weights_checker`, by which a trainer proves that an update replaces every weight."""

from typing import Any

from fastapi import APIRouter

from pdray.client.gateway_engine import GatewayEngine
from pdray.protocol.errors import InvalidRequestError, PdrayError
from pdray.server.actions import action_route
from pdray.server.control_requests import CheckBody

router = APIRouter()


@action_route(router, "/weights_checker", "The action succeeded.")
async def weights_checker(engine: GatewayEngine, body: CheckBody) -> dict[str, Any] | None:
    if body.action == "reset_tensors":
        await engine.drop_weights()  # SGLang fills them with noise, which it would then serve
        return None
    checksums = await engine.weights_checksums()
    if len(set(checksums.values())) != 1:
        raise PdrayError(f"the nodes do not hold one set of weights: {checksums}")
    checksum = next(iter(checksums.values()))
    if body.action == "snapshot":
        await engine.keep_checksum(checksum)
    elif body.action == "compare":
        await _compare(engine, checksum, body)
    rank = {"parallelism_info": [{"rank": 0}], "checksums": {"model": checksum}}  # the shape that miles reads
    return {"checksum": checksum, "checksums": checksums, "ranks": [rank]}


async def _compare(engine: GatewayEngine, checksum: str, body: CheckBody) -> None:
    if (kept := await engine.kept_checksum()) is None:
        raise InvalidRequestError("there is nothing to compare with; send the action 'snapshot' first")
    if checksum != kept:
        problem = f"the weights differ from the snapshot: their checksum is {checksum}, and it was {kept}"
        if body.allow_quant_error and engine.deployment.spec.quantization:
            problem += "; allow_quant_error is not supported, as a snapshot keeps only a checksum"
        raise PdrayError(problem)
