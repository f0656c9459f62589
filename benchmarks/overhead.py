"""The engine's own cost for a token, on a model so small that computing takes next to none of it.

With --against, another checkout takes turns with this one, so that a change in the machine's speed falls on both.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

from benchmarks import overhead_paths
from benchmarks.measuring import Figures, at_least, at_most, show

_VOCAB_SIZE = 128


def save_model(folder: str) -> None:
    set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=_VOCAB_SIZE, **sizes)).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({f"Ġw{token}": token for token in range(_VOCAB_SIZE)}, "Ġw0"))
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


@contextlib.contextmanager
def contender(checkout: Path, model: str) -> Iterator[Callable[[str], Figures]]:
    """An engine from this checkout, in a process that measures the paths that it is told."""
    with subprocess.Popen(
        [sys.executable, "-P", overhead_paths.__file__, model],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def measure(path: str) -> Figures:
            print(path, file=process.stdin, flush=True)
            for line in process.stdout:
                if line.startswith("{"):
                    return json.loads(line)
            raise SystemExit(f"the engine of {checkout} failed")

        yield measure


def race(checkouts: dict[str, Path], paths: list[str], rounds: int) -> dict[str, Figures]:
    """Each figure's median, by path and then by checkout."""
    with tempfile.TemporaryDirectory() as model, contextlib.ExitStack() as stack:
        save_model(model)
        measures = {name: stack.enter_context(contender(checkout, model)) for name, checkout in checkouts.items()}
        for measure in measures.values():
            measure("warm_up")
        runs = [{(path, name): measures[name](path) for path in paths for name in measures} for _ in range(rounds)]

    def medians(path: str, name: str) -> Figures:
        return {figure: statistics.median(run[path, name][figure] for run in runs) for figure in runs[0][path, name]}

    return {path: {name: medians(path, name) for name in checkouts} for path in paths}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="a checkout of commit 5c2fe3e, which the targets are set by")
    parser.add_argument("--paths", nargs="+", choices=overhead_paths.PATHS, default=list(overhead_paths.PATHS))
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.against and not (arguments.against / "pdray").is_dir():
        parser.error(f"{arguments.against} is not a checkout of pdray")
    checkouts = {"this": Path(__file__).parents[1]} | (
        {"other": arguments.against.resolve()} if arguments.against else {}
    )
    for path, figures in race(checkouts, arguments.paths, arguments.rounds).items():
        this, other = figures["this"], figures.get("other")
        if other and path == "stream":
            figures["speed_ratio"] = at_least(2, this["tokens_per_second"] / other["tokens_per_second"])
        if other and path == "streamed_completions":
            figures["gateway_cost_ratio"] = at_most(1 / 3, this["gateway_cpu_us"] / other["gateway_cpu_us"])
        show(path, figures)


if __name__ == "__main__":
    main()
