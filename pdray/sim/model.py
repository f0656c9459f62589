"""A model made of hashes, in which any wrong cell of KV changes what is sampled."""

from collections.abc import Sequence

from pdray.protocol.requests import Request

VOCABULARY = 64
LAUNCH_WEIGHTS = 0
REPETITIVE_SEEDS = range(1 << 31, 1 << 32)  # seven in eight of their tokens follow a short cycle, so that drafts hold

Cell = tuple[int, int]
"""One position's KV: a hash of its token and of all the KV before it, and the number of the weights that made it."""

BLANK: Cell = (0, -1)


def next_cell(before: Sequence[Cell], token: int, weights: int) -> Cell:
    # Python hashes tuples of integers alike in every process.
    return hash((before[-1] if before else BLANK, token)), weights


def routes(cells: Sequence[Cell]) -> bytes:
    """Stands for the experts that these positions chose."""
    return bytes(hash(cell) % 251 for cell in cells)


def sample(context: Sequence[Cell], weights: int, seed: int, sample_index: int) -> tuple[int, float]:
    """A token and its logprob, which has so many bits that it is never right by chance."""
    noise = hash((weights, seed, sample_index, *context)) >> 8
    is_in_cycle = seed in REPETITIVE_SEEDS and noise >> 6 & 7
    return (seed + len(context) % (1 + seed % 3) if is_in_cycle else noise) % VOCABULARY, -(noise % 2**48) / 2**48


def undisturbed(request: Request, weights: int = LAUNCH_WEIGHTS) -> list[int]:
    """The output of a cold start on these weights."""
    context: list[Cell] = []
    for token in request.prompt:
        context.append(next_cell(context, token, weights))
    output: list[int] = []
    while len(output) < request.max_new_tokens and request.sampling.stop_token_ids.isdisjoint(output[-1:]):
        output.append(sample(context, weights, request.sampling.seed, request.sample_index)[0])
        context.append(next_cell(context, output[-1], weights))
    return output
