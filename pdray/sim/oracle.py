"""Judges what a caller receives against a model that has no pages, no cache and no neighbours."""

from pdray.protocol.cluster import ClusterState
from pdray.protocol.requests import Output, Request, Span
from pdray.sim import model


class History:
    """What has been committed."""

    def __init__(self, episode_kv_versions: int = 0) -> None:
        self.weights = {0: model.LAUNCH_WEIGHTS}  # by epoch
        self.clean_epochs = {0}  # those that began with no KV anywhere
        self.unspanned_epochs: set[int] = set()  # those that were committed in a drain or abort pause
        self.episode_kv_versions = episode_kv_versions
        self.episode_epochs: dict[str, int] = {}  # when each first had a request
        self.confirmed_epoch = 0  # of the last update that returned
        self.offered: set[int] = set()  # weights whose trainers have asked for a commit, and not been refused

    def on_state(self, state: ClusterState) -> None:
        epoch = state.version.epoch
        assert epoch >= max(self.weights), "the cluster went back to older weights"
        if epoch not in self.weights:
            self.weights[epoch] = int(state.version.name)
            assert self.weights[epoch] in self.offered, f"weights {state.version.name} were committed unasked"
            if state.gate != "in_place":
                self.clean_epochs.add(epoch)
            if state.gate in ("drain", "abort"):
                self.unspanned_epochs.add(epoch)

    def confirm(self, weights: int) -> None:
        epochs = [epoch for epoch, committed in self.weights.items() if committed == weights]
        assert epochs, f"an update to weights {weights} seemed to succeed, and was never committed"
        self.confirmed_epoch = max(self.confirmed_epoch, *epochs)

    def refuse(self, weights: int) -> None:
        assert weights not in self.weights.values(), f"an update to weights {weights} was refused, and yet committed"
        self.offered.discard(weights)


class Oracle:
    """Follows one request. It keeps the KV of older weights until an output says that it was recomputed."""

    def __init__(self, request: Request, history: History) -> None:
        self._request, self._history = request, history
        self._oldest_epoch = history.confirmed_epoch
        if request.episode:
            began = history.episode_epochs.setdefault(request.episode, history.confirmed_epoch)
            self._oldest_epoch = max(began, history.confirmed_epoch - history.episode_kv_versions)
        self._tokens = list(request.prompt)
        self._kv: list[model.Cell] = []
        self._kv_epoch = -1  # the oldest in it
        self._last_epoch: int | None = None  # of its newest token

    def check(self, output: Output) -> None:
        if output.token_ids:
            self._check_tokens(output)
        produced, stops = self._tokens[len(self._request.prompt) :], self._request.sampling.stop_token_ids
        assert stops.isdisjoint(produced[:-1]), "it ran past a stop token"
        if output.finish and output.finish.type == "stop":
            assert produced[-1] in stops, "it stopped early"
        elif output.finish and output.finish.type == "length":
            assert len(produced) == self._request.max_new_tokens, "it has the wrong length"

    def _check_tokens(self, output: Output) -> None:
        epoch, history = output.version.epoch, self._history
        spanned = range(0) if self._last_epoch is None else range(self._last_epoch + 1, epoch + 1)
        assert history.unspanned_epochs.isdisjoint(spanned), f"one sample has two versions across a pause: {output}"
        self._last_epoch = epoch
        if output.kv_spans:
            assert output.kv_spans[-1].version == output.version, f"the last span is mislabelled: {output}"
            self._kv, self._kv_epoch = self._recompute(output.kv_spans), output.kv_spans[0].version.epoch
        oldest = max(self._oldest_epoch, *(clean for clean in history.clean_epochs if clean <= epoch))
        assert self._kv_epoch >= oldest, f"KV older than epoch {oldest} served {output}"

        weights, pairs = history.weights[epoch], list(zip(output.token_ids, output.logprobs, strict=True))
        first = 0 if len(self._tokens) == len(self._request.prompt) else len(self._kv)
        for token, logprob in pairs:
            assert self._sample(self._kv, weights) == (token, logprob), f"token {len(self._tokens)} is wrong: {output}"
            self._kv.append(model.next_cell(self._kv, self._tokens[-1], weights))
            self._tokens.append(token)
        start = self._request.routes_from
        assert output.routes == (b"" if start is None else model.routes(self._kv[max(first, start) :])), "wrong routes"

    def _sample(self, kv: list[model.Cell], weights: int) -> tuple[int, float]:
        context = [*kv, model.next_cell(kv, self._tokens[-1], weights)]
        return model.sample(context, weights, self._request.sampling.seed, self._request.sample_index)

    def _recompute(self, spans: list[Span]) -> list[model.Cell]:
        """The KV of every token but the last, which the step that samples computes."""
        assert spans[-1].end == len(self._tokens), f"{spans} do not cover {len(self._tokens)} tokens"
        kv: list[model.Cell] = []
        for version, end in spans:
            for token in self._tokens[len(kv) : end]:
                kv.append(model.next_cell(kv, token, self._history.weights[version.epoch]))
        return kv[:-1]
