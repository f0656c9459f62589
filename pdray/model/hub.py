"""Downloads models from the Hugging Face Hub, at one commit on every host."""

import glob
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_token, snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from msgspec import Struct

from pdray.protocol.errors import LaunchError, quote

HUB_KEY = "hub"
_LOG_IN = "set HF_TOKEN, or run `hf auth login`, where you launch the engine"


class HubSource(Struct, frozen=True):
    """What other hosts need to download the launcher's model. Its token is why it is no part of the deployment."""

    model: str
    commit: str
    token: str | None

    @classmethod
    def with_own_token(cls, model: str, commit: str) -> "HubSource":
        return cls(model, commit, None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token())


class NotCachedError(LaunchError):
    """The Hub is out of reach, and the cache lacks some of the files."""


class _DownloadBar(tqdm):
    """Shows only on a terminal, and not for files that are in the cache."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(disable=None, delay=1)
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]


def download(model: str, revision: str | None, names: Iterable[str], token: str | None = None) -> Path:
    """Fetches those of the files that the model has. The folder that it returns is named after the commit."""
    patterns = [glob.escape(name) for name in names]
    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=patterns, token=token, tqdm_class=_DownloadBar)
        )
    except Exception as error:  # the Hub's client raises from several unrelated hierarchies
        raise _explained(error, model, revision) from None


def _explained(error: BaseException, model: str, revision: str | None) -> LaunchError:
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, errors.HfHubHTTPError):
        error = error.__cause__
    subject, reason = f"model {quote(model)}", str(error).strip().partition("\n")[0]
    match error:
        case errors.HFValidationError():
            return LaunchError(f"{subject} is not a folder, nor a name such as 'Qwen/Qwen3-8B' on the Hugging Face Hub")
        case errors.GatedRepoError():
            return LaunchError(f"{subject} is gated: ask for access on its page on the Hugging Face Hub, and {_LOG_IN}")
        case errors.RevisionNotFoundError():
            return LaunchError(f"{subject} has no branch, tag or commit {quote(revision)}; check the setting revision")
        case errors.RepositoryNotFoundError():
            return LaunchError(
                f"{subject} is not a folder, and the Hugging Face Hub shows no such model: check its spelling, "
                f"or if it is private, {_LOG_IN}"
            )
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            return LaunchError(f"the Hugging Face Hub refused the token for {subject}: with a valid one, {_LOG_IN}")
        case errors.LocalEntryNotFoundError() | errors.OfflineModeIsEnabled():
            return NotCachedError(
                f"{subject} is not a folder or wholly in this host's cache, and the Hugging Face Hub is out of reach; "
                f"check the network, HF_HUB_OFFLINE, HF_ENDPOINT and HF_HOME ({reason})"
            )
    return LaunchError(f"cannot download {subject} from the Hugging Face Hub: {reason}")
