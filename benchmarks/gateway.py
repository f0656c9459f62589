"""What the HTTP gateway costs on the batch workload: 32 prompts of 256 tokens, 64 new tokens each."""

import asyncio
import statistics

import httpx

import pdray
from benchmarks.measuring import SMOL, Figures, main, prompts, sampled, seconds
from pdray.bench.http_server import reach
from pdray.bench.workloads import WORKLOADS


def gateway() -> Figures:
    """Output tokens a second. Over HTTP each prompt is a request of its own. The forms take turns."""
    with pdray.launch(SMOL, prefill=0, device="cpu", port=0) as engine:

        async def generate() -> None:
            body = {"sampling_params": {"max_new_tokens": 64, "ignore_eos": True}, "return_logprob": True}
            async with httpx.AsyncClient(base_url=str(engine.url), timeout=600) as client:
                posts = [client.post("/generate", json=body | {"input_ids": prompt}) for prompt in prompts(32, 256)]
                for reply in await asyncio.gather(*posts):
                    reply.raise_for_status()

        async def streamed_completions() -> None:
            async with reach(str(engine.url), model=SMOL, timeout=600) as server:
                await WORKLOADS["batch"].repeat(server, warm_ups=0, repeats=1)

        forms = {
            "python": lambda: engine.generate(prompts(32, 256), sampled(64)),
            "generate": lambda: asyncio.run(generate()),
            "streamed_completions": lambda: asyncio.run(streamed_completions()),
        }
        forms["python"]()
        rounds = [{name: seconds(run) for name, run in forms.items()} for _ in range(3)]
    rates = {name: 32 * 64 / statistics.median(times[name] for times in rounds) for name in forms}
    return {name: {"tokens_per_second": rate, "share": rate / rates["python"]} for name, rate in rates.items()}


if __name__ == "__main__":
    main(__doc__, {"gateway": gateway})
