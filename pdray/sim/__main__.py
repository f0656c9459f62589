"""`python -m pdray.sim --seeds N [--first S]`."""

import argparse
import sys

from pdray.sim.chaos import run_seed


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m pdray.sim", description="Runs simulated clusters under random faults.")
    parser.add_argument("--seeds", type=int, default=100, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    arguments = parser.parse_args(argv)
    for seed in range(arguments.first, arguments.first + arguments.seeds):
        try:
            run_seed(seed)
        except Exception:
            print(f"seed {seed} failed; replay it with: {parser.prog} --first {seed} --seeds 1", file=sys.stderr)
            raise
    print(f"{arguments.seeds} seeds kept every promise")


if __name__ == "__main__":
    main()
