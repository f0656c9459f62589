"""pdray's throughput over vLLM's, from the JSON that `pdray bench single batch groups` wrote for each."""

import argparse
from pathlib import Path

import msgspec

from benchmarks.measuring import at_least, show
from pdray.bench.report import BenchReport

TARGETS = {"single": 1.25, "batch": 1.0, "groups": 1.5}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pdray", type=Path)
    parser.add_argument("vllm", type=Path)
    parsed = parser.parse_args()
    try:
        ours, theirs = (
            msgspec.json.decode(path.read_bytes(), type=BenchReport).workloads for path in vars(parsed).values()
        )
    except (OSError, msgspec.DecodeError) as error:
        parser.error(f"cannot read a report: {error}")
    for name in TARGETS:
        if name not in ours or name not in theirs or ours[name].sizes != theirs[name].sizes:
            parser.error(f"both reports must have {name}, at the same sizes")
    for name, target in TARGETS.items():
        rates = {"pdray": ours[name].tokens_per_second, "vllm": theirs[name].tokens_per_second}
        show(name, rates | {"ratio": at_least(target, rates["pdray"] / rates["vllm"])})


if __name__ == "__main__":
    main()
