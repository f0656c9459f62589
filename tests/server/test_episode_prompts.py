"""Which tokens an agent's next call is given. The routes, the template and the store are real; replies are scripted."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from pdray.actors.episodes import EpisodeActor
from pdray.client.aborts import Mark
from pdray.client.call import GenerateCall
from pdray.client.episodes.calls import EpisodeClient
from pdray.client.prompts import PromptReader
from pdray.model.tokenizer_files import read_tokenizer
from pdray.protocol.cluster import View
from pdray.protocol.errors import EngineUnavailableError
from pdray.protocol.requests import FinishReason, Output, RequestKey, Version
from pdray.protocol.settings import Settings
from tests.model.driver import model_spec
from tests.server.route_table import gateway
from tests.tools import CONTENT_ONLY, REWRITING, TOOLS
from tests.trained_tokenizers import KINDS, save_tokenizer

END = 4  # <|im_end|>
HELLO = [{"role": "user", "content": "Say yes"}]
CALL = '<tool_call>{"arguments":{"count":1.0,"code":"\\u00e9"},"name":"run"}</tool_call>'  # as no template writes it
THOUGHT = "<think>\nSo far.\n</think>\n\n"
each_template = pytest.mark.parametrize("template", [REWRITING, CONTENT_ONLY], ids=["rewriting", "content only"])


class LocalEpisodes(EpisodeClient):
    def __init__(self):
        self._actor = EpisodeActor(ttl=60)

    async def call(self, method, *arguments):
        return await getattr(self._actor, method.__name__)(*arguments)


class ScriptedEngine:
    """It spells each reply a character at a time, as encoding its text never would."""

    last_abort, view = Mark(), View()

    def __init__(self, folder, kind, template):
        settings, spec = Settings(model="m"), model_spec(context_length=1 << 16, eos_token_ids=(2, END))
        self.deployment = SimpleNamespace(settings=settings, spec=spec, served_name="m")
        tokenizer = read_tokenizer(save_tokenizer(folder, kind, chat_template=template), "llama")[0]
        self.reader = PromptReader(SimpleNamespace(deployment=self.deployment, pool_tokens=1 << 16), tokenizer)
        self.limits, self.episodes, self.prompts, self.replies = self.reader.limits, LocalEpisodes(), [], []
        self.get_trajectory, self.requests = self.episodes.trajectory, []

    def will_say(self, text, ending):
        self.replies.append([token for each in text for token in self.reader.vocabulary.encode_ending(each)] + ending)

    async def prepare(self, prompts, params, options, **_):
        return self.reader.read(prompts, params, options, stream=False)

    async def results(self, samples):
        (sample,), tokens = samples, self.replies[-1]
        self.prompts.append(sample.request.prompt)
        self.requests.append(sample.request)
        sample.node = "d1"
        finish = FinishReason("stop" if tokens[-1] in (2, END) else "length")
        return [sample.piece_for(Output(RequestKey("", 0), Version(), tokens, [-1.0] * len(tokens), finish=finish))]

    @contextlib.contextmanager
    def running(self, samples):
        """A stream fails after its first token."""
        call = GenerateCall(samples)
        call.put([samples[0].piece_for(Output(RequestKey("", 0), Version(), [100], [-1.0]))])
        call.put(EngineUnavailableError("no node is left"))
        yield call


class Agent:
    def __init__(self, folder, template, kind="byte_level"):
        self.engine, self.client = ScriptedEngine(folder, kind, template), gateway()
        self.client.app.state.engine = self.engine
        self.episode = self.client.post("/episodes").json()

    def call(self, path, reply, ending, **body):
        self.engine.will_say(reply, list(ending))
        headers = {"Authorization": f"Bearer {self.episode['api_key']}"}
        answer = self.client.post(self.episode["base_url"] + path, json=body, headers=headers)
        assert answer.status_code == 200, answer.text
        return answer.json()["choices"][0]

    def chat(self, messages, reply, ending=(END,), **more):
        choice = self.call("/chat/completions", reply, ending, messages=messages, **{"tools": TOOLS} | more)
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "7"}
            for call in choice["message"].get("tool_calls", ())
        ]
        return [*messages, choice["message"], *results]

    def shown(self):
        return self.engine.reader.vocabulary.decode(self.engine.prompts[-1])

    def turns_by_segment(self):
        """The numbers of the calls. It checks that each stands once, after exactly the prompt that it had."""
        calls = [(prompt, reply) for prompt, reply in zip(self.engine.prompts, self.engine.replies, strict=True)]
        found = []
        for segment in self.client.get(f"/episodes/{self.episode['id']}").json()["segments"]:
            tokens, spans = segment["token_ids"], [(turn["start"], turn["end"]) for turn in segment["turns"]]
            found.append([calls.index((tokens[:start], tokens[start:end])) for start, end in spans])
            assert segment["mask"] == [any(start <= at < end for start, end in spans) for at in range(len(tokens))]
            assert segment["logprobs"] == [-each for each in segment["mask"]]
        assert sorted(call for turns in found for call in turns) == list(range(len(calls)))
        return found


def user(text):
    return {"role": "user", "content": text}


@each_template
@pytest.mark.parametrize("kind", KINDS)
def test_a_tool_loop_is_one_segment_however_the_model_spells_its_calls(tmp_path, template, kind):
    agent = Agent(tmp_path, template, kind)
    messages = agent.chat(HELLO, f"<think>So far.</think>Wait. {CALL} {CALL}\n")
    messages = agent.chat(json.loads(json.dumps(messages)), THOUGHT + CALL, ending=[2])
    messages = agent.chat(messages, " no further ", ending=[])
    agent.chat(messages, "yes")
    assert agent.turns_by_segment() == [[0, 1, 2, 3]]
    text = agent.shown().replace("|> ", "|>").replace("s> ", "s>")  # SentencePiece's space after a special token
    assert f"{CALL}\n<|im_end|>\n<|im_start|>tool\n7" in text
    assert text.endswith(
        f"{CALL}</s>\n<|im_start|>tool\n7<|im_end|>\n<|im_start|>assistant\n"
        " no further <|im_end|>\n<|im_start|>assistant\n"
    )


@each_template
@pytest.mark.parametrize(
    ("edit", "seen"),
    [
        (lambda reply: reply.update(content="Wait. More."), "More."),
        (lambda reply: reply.update(content="Wa it."), "Wa it."),
        (lambda reply: reply.pop("reasoning_content"), "assistant\nWait."),
        (lambda reply: reply["tool_calls"][0]["function"].update(arguments='{"code": "x"}'), '{"code": "x"}'),
    ],
    ids=["longer", "spaced", "no reasoning", "other arguments"],
)
def test_an_edited_reply_is_shown_as_edited_and_begins_a_segment(tmp_path, template, edit, seen):
    agent = Agent(tmp_path, template)
    messages = agent.chat(agent.chat(HELLO, CALL), f"{THOUGHT}Wait.{CALL}")
    edit(messages[-2])
    messages = agent.chat(messages, CALL)
    assert seen in agent.shown()
    first = agent.engine.prompts[0] + agent.engine.replies[0]
    assert agent.engine.prompts[-1][: len(first)] == first
    agent.chat(messages, "yes")
    assert agent.turns_by_segment() == [[0, 1], [2, 3]]


@each_template
@pytest.mark.parametrize(
    ("reply", "more"),
    [
        (CALL.replace("u00e9", "n</think>"), {}),
        (CALL, {"stop": "</tool_call>", "ending": []}),
        (f"<|im_start|>{CALL}", {}),  # a special token, which the agent does not get
        (f"<think>\n\n</think>\n\n{CALL}", {}),
    ],
    ids=["a tag in an argument", "a stop string", "a hidden token", "empty reasoning"],
)
def test_a_call_is_shown_again_exactly_as_it_was_sampled(tmp_path, template, reply, more):
    agent = Agent(tmp_path, template)
    agent.chat(agent.chat(agent.chat(HELLO, reply, **more), reply, **more), "yes")
    assert agent.shown().count(f"assistant\n{reply}<|im_end|>") == 2
    assert agent.turns_by_segment() == [[0, 1, 2]]


@each_template
@pytest.mark.parametrize("chosen", [0, 1])
def test_of_replies_that_differ_in_whitespace_the_one_that_was_sent_back_goes_on(tmp_path, template, chosen):
    agent = Agent(tmp_path, template)
    histories = [agent.chat(HELLO, reply, tools=None) for reply in ("yes", "\n\nyes\n\n")]
    agent.chat([*histories[chosen], user("on")], "no", tools=None)
    assert [chosen, 2] in agent.turns_by_segment()


def test_a_call_that_is_refused_or_fails_leaves_nothing(tmp_path):
    agent = Agent(tmp_path, CONTENT_ONLY)
    url, headers = f"{agent.episode['base_url']}/completions", {"Authorization": f"Bearer {agent.episode['api_key']}"}
    for body, error in [
        ({"prompt": ["a", "b"]}, "must be one prompt"),
        ({"prompt": [[[10, 11], [20]]]}, "must be one prompt"),
        ({"prompt": [10] * 5000, "n": 1024}, "past its limits"),
        ({"prompt": "a", "stream": True}, "no node is left"),
    ]:
        assert error in agent.client.post(url, json=body, headers=headers).text
    assert agent.turns_by_segment() == []
    agent.chat([*HELLO, {"role": "assistant", "tool_calls": [{"name": "f", "function": None}]}], "yes")
    assert '{"name": "f", "arguments": {}}' in agent.shown()


def test_a_turn_says_what_shaped_its_logprobs_and_the_next_returns_to_its_node(tmp_path):
    agent = Agent(tmp_path, CONTENT_ONLY)
    agent.engine.deployment.settings = Settings(model="m", return_sampling_mask=True)
    agent.chat(agent.chat(HELLO, CALL, top_p=0.5, temperature=0.7), "yes", presence_penalty=1)
    (segment,) = agent.client.get(f"/episodes/{agent.episode['id']}").json()["segments"]
    said = [(turn["temperature"], turn["is_truncated"], turn["is_adjusted"]) for turn in segment["turns"]]
    assert said == [(0.7, True, False), (1, False, True)]
    assert [(each.sampling.logprob_spec, each.node_hint) for each in agent.engine.requests] == [
        (None, ""),
        (None, "d1"),
    ]


def test_a_template_that_drops_old_reasoning_begins_a_segment(tmp_path):
    agent = Agent(tmp_path, REWRITING)
    messages = agent.chat(agent.chat(HELLO, THOUGHT + CALL), THOUGHT + "yes")
    messages = agent.chat([*messages, user("again")], THOUGHT + CALL)
    assert "<think>" not in agent.shown()
    agent.chat(messages, "no")
    assert agent.turns_by_segment() == [[0, 1], [2, 3]]


def test_forks_retries_and_dropped_history_each_have_their_segment(tmp_path):
    agent = Agent(tmp_path, REWRITING)
    messages = agent.chat(HELLO, "yes", tools=None)
    left = agent.chat([*messages, user("left")], "no", tools=None)
    agent.chat([*messages, user("left")], "nobody", tools=None)
    right = agent.chat([*messages, user("right")], "so", tools=None)
    agent.chat([*left, user("on")], "a", tools=None)
    agent.chat([*right, user("on")], "b", tools=None)
    agent.chat([*right[2:], user("on")], "c", tools=None)
    assert agent.turns_by_segment() == [[0, 1, 4], [2], [3, 5], [6]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_completion_goes_on_from_the_tokens_only_if_its_text_holds_them_all(tmp_path, kind):
    agent = Agent(tmp_path, REWRITING, kind)
    assert agent.call("/completions", " no so:", [], prompt="Say", stop="so:")["text"] == " no "
    agent.call("/completions", " far", [2], prompt="Say no so:7 and")
    assert agent.shown().removeprefix("<s> ") == "Say no so:7 and"
    agent.call("/completions", "!", [], prompt=["Say no so:7 and far away"])  # without the end token
    assert agent.shown().removeprefix("<s> ") == "Say no so:7 and far away"
    agent.call("/completions", "?", [], prompt=[*agent.engine.prompts[-1], *agent.engine.replies[-1], 9])
    assert agent.turns_by_segment() == [[0, 1], [2, 3]]


def test_a_reply_has_openais_shape_and_its_true_finish_reason(tmp_path):
    agent = Agent(tmp_path, REWRITING)

    def answer(reply, ending=(END,), **body):
        choice = agent.call("/chat/completions", reply, ending, messages=HELLO, **body)
        message = choice["message"]
        return (
            choice["finish_reason"],
            message.get("reasoning_content"),
            message["content"],
            len(message.get("tool_calls", ())),
        )

    assert answer(THOUGHT + CALL, tools=TOOLS) == ("tool_calls", "So far.", None, 1)
    assert answer(CALL + CALL[:30], [], tools=TOOLS) == ("length", None, CALL[:30], 1)
    assert answer(THOUGHT + CALL, tools=TOOLS, tool_choice="none") == ("stop", "So far.", CALL, 0)
    assert answer(THOUGHT + CALL) == ("stop", None, THOUGHT + CALL, 0)
    agent.engine.deployment.settings = Settings(model="m", separate_reasoning=True)
    assert answer(THOUGHT + CALL) == ("stop", "So far.", CALL, 0)
    begun = {"messages": [*HELLO, {"role": "assistant", "content": "<think>So"}], "continue_final_message": True}
    assert agent.call("/chat/completions", " far</think>no", [END], **begun)["message"]["reasoning_content"] == "far"
