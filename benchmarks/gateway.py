"""What the HTTP gateway costs on the batch workload: 32 prompts of 256 tokens, 64 new tokens each."""

import asyncio
import statistics
from collections.abc import Callable

import httpx

import pdray
from benchmarks.measuring import SMOL, Figures, main, prompts, sampled, seconds


def gateway() -> Figures:
    """Output tokens a second. Over HTTP each prompt is a request of its own. The forms take turns."""
    with pdray.launch(SMOL, prefill=0, device="cpu", port=0) as engine:

        async def over_http(path: str, body_for: Callable[[list[int]], dict[str, object]]) -> None:
            async with httpx.AsyncClient(base_url=str(engine.url), timeout=600) as client:
                for reply in await asyncio.gather(*(client.post(path, json=body_for(p)) for p in prompts(32, 256))):
                    reply.raise_for_status()

        sglang = {"sampling_params": {"max_new_tokens": 64, "ignore_eos": True}, "return_logprob": True}
        openai = {"max_tokens": 64, "ignore_eos": True, "stream": True}
        forms = {
            "python": lambda: engine.generate(prompts(32, 256), sampled(64)),
            "generate": lambda: asyncio.run(over_http("/generate", lambda p: sglang | {"input_ids": p})),
            "streamed_completions": lambda: asyncio.run(over_http("/v1/completions", lambda p: openai | {"prompt": p})),
        }
        forms["python"]()
        rounds = [{name: seconds(run) for name, run in forms.items()} for _ in range(3)]
    rates = {name: 32 * 64 / statistics.median(times[name] for times in rounds) for name in forms}
    return {name: {"tokens_per_second": rate, "share": rate / rates["python"]} for name, rate in rates.items()}


if __name__ == "__main__":
    main(__doc__, {"gateway": gateway})
