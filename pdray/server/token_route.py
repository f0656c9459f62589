"""vLLM's `POST /inference/v1/generate`, which takes token ids and returns token ids."""

from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import UNSET

from pdray.client.gateway_engine import GatewayEngine
from pdray.client.sample import Sample
from pdray.protocol.results import Result
from pdray.server.choice_answering import answer_with, new_reply, samples_for, serving
from pdray.server.fields import read_body
from pdray.server.http import documented
from pdray.server.json_parts import LazyArray
from pdray.server.mask_fields import as_lists, is_cut
from pdray.server.openai_replies import Choice, Choices, by_id, output_score, ranked
from pdray.server.openai_requests import Completion
from pdray.server.token_request import TokenRequest

router = APIRouter()


@router.post("/inference/v1/generate", openapi_extra=documented(TokenRequest, token_ids=[1, 2, 3]))
async def generate_tokens(request: Request) -> Response:
    body = (await read_body(request, TokenRequest)).as_completion()
    engine = await serving(request, body)
    params = body.sampling_params(engine.limits.max_tokens)
    by_default = body.return_sampling_mask is None and engine.deployment.settings.return_sampling_mask
    body.return_sampling_mask = bool(body.return_sampling_mask or by_default) and is_cut(params, engine.limits)
    samples = await samples_for(request, body.prompt, body, "tokens", params, input_ids="token_ids")
    head = new_reply(engine, body, request_id=samples[0].request.rid, output_mode="tokens")
    return await answer_with(request, body, samples, TokenChoices(body, samples, engine), head)


class TokenChoice(Choice):
    sampling_mask: LazyArray[list[int]] | None = None


class TokenChoices(Choices):
    def __init__(self, body: Completion, samples: list[Sample], engine: GatewayEngine) -> None:
        super().__init__(body, samples, engine.reader.vocabulary)
        self._with_logprobs = body.logprobs is not None
        self._eos_token_ids = () if body.ignore_eos else engine.limits.eos_token_ids

    def write(self, index: int, piece: Result) -> Choice:
        choice = super().write(index, piece)
        choice.token_ids, choice.prompt_token_ids = piece.token_ids, UNSET
        if choice.stop_reason in self._eos_token_ids:  # vLLM names only a stop that the caller gave
            choice.stop_reason = None
        return choice

    def _with_content(self, index: int, piece: Result, first: bool) -> Choice:
        mask = None if piece.sampling_mask is None else as_lists(piece.sampling_mask)
        if not self._with_logprobs:
            return TokenChoice(index, sampling_mask=mask)

        def position(index: int) -> dict[str, Any]:
            top = [_entry(token, *rest) for token, rest in ranked(output_score(piece, index), None).items()]
            return top[0] | {"top_logprobs": top}

        content = LazyArray(range(len(piece.token_ids)), position, 4 * (1 + piece.output_scores.width))
        return TokenChoice(index, logprobs={"content": content}, sampling_mask=mask)


def _entry(token: int, logprob: float, rank: int | None) -> dict[str, Any]:
    """TRL reads `token_id`, and prime-rl `token`. vLLM gives no logprob below -9999."""
    return {"token_id": token, "token": by_id(token), "logprob": max(logprob, -9999.0), "rank": rank}
