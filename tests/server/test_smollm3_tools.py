"""A model that was trained to call tools, with its own template. It needs 16 GB of memory."""

import json

import numpy as np
import openai
import pytest
from safetensors import safe_open

from pdray.model.description import describe
from tests.agents import logprobs_of_turn, tool_loop
from tests.engines import TOLERANCE, launch
from tests.models import Oracle
from tests.tools import tool

CHANGED = "model.layers.20.self_attn.o_proj.weight"
MESSAGES = [{"role": "system", "content": "/no_think"}, {"role": "user", "content": "How warm is it in Oslo now?"}]
TOOLS = [tool("get_temperature", ["city"], city={"type": "string"})]


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_its_tool_loop_across_an_update_is_one_segment_with_the_logprobs_of_transformers(shared_ray):
    folder = describe("HuggingFaceTB/SmolLM3-3B").folder
    shard = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][CHANGED]
    with safe_open(folder / shard, "pt") as file:
        changed = file.get_tensor(CHANGED).float() / 2

    with launch(folder, prefill=0, port=0, kv_tokens=1024, max_running_requests=2, chunk_tokens=256) as engine:

        def get_temperature(city):
            engine.update_weights({CHANGED: changed}, "halved", partial=True)
            return f"{city}: 17 degrees"

        episode = engine.create_episode()
        client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)
        messages = tool_loop(
            client, MESSAGES, TOOLS, {"get_temperature": get_temperature}, temperature=0.7, seed=0, max_tokens=48
        )
        (segment,) = engine.get_trajectory(episode).segments
    assert "17" in messages[-1]["content"]
    assert [span.version for span in segment.weight_versions] == ["default", "halved"]

    model = Oracle(folder).model  # only now, as the two do not fit together
    for turn in segment.turns:
        expected = logprobs_of_turn(segment, turn, {turn.weight_versions[0].version: model})
        assert np.abs(expected - segment.logprobs[turn.start : turn.end]).max() < TOLERANCE
        model.get_parameter(CHANGED).data = changed
