"""What one call may cost in all, since the limits on its parts multiply."""

from typing import NamedTuple

from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.requests import Request

_NAMES = ("prompts times n", "prompt tokens times n", "prompt logprobs, logit biases and stop tokens times n")


class Budget(NamedTuple):
    samples: int
    prompt_tokens: int
    entries: int

    def plus(self, siblings: list[Request]) -> "Budget":
        """Adds the samples of one prompt."""
        n, sampling, scoring = len(siblings), siblings[0].sampling, siblings[0].scoring
        entries = len(sampling.logit_bias) + len(sampling.stop_token_ids)
        if scoring:
            entries += len(scoring.targets) * (1 + scoring.ranking.top + len(scoring.ranking.token_ids))
        return Budget(self.samples + n, self.prompt_tokens + n * len(siblings[0].prompt), self.entries + n * entries)

    def require(self, spent: "Budget") -> None:
        for name, limit, count in zip(_NAMES, self, spent, strict=True):
            if count > limit:
                raise InvalidRequestError(f"{name} is over {limit:,}, the limit for one call")
