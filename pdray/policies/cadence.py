"""How often a node that also decodes may spend a step on prefill."""

from dataclasses import dataclass


@dataclass
class PrefillCadence:
    """Steps that carry prefill are slow for the streams in them, so each is followed by some that carry none."""

    interval: int = 0
    chunked_only: bool = False  # hold only after a step that left a prompt unfinished
    _hold: int = 0

    def allows_prefill(self, *, has_decodes: bool) -> bool:
        return self._hold == 0 or not has_decodes

    def after_step(self, *, prefilled: bool, prompt_unfinished: bool) -> None:
        if not prefilled:
            self._hold = max(0, self._hold - 1)
        elif self.chunked_only and not prompt_unfinished:
            self._hold = 0
        else:
            self._hold = self.interval
