"""Downloads models from the Hugging Face Hub, at one commit on every host."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_token, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm
from msgspec import Struct

from pdray.protocol.errors import LaunchError, quote

HUB_KEY = "hub"
_FILES_AT_ONCE = 8
_LOG_IN = "set HF_TOKEN, or run `hf auth login`, where you launch the engine"


class HubSource(Struct, frozen=True):
    """What other hosts need to download the launcher's model. Its token is why it is no part of the deployment."""

    model: str
    commit: str
    token: str | None

    @classmethod
    def with_own_token(cls, model: str, commit: str) -> "HubSource":
        return cls(model, commit, None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token())


class _AbsentFileError(LaunchError):
    """The model lacks the file, or the cache does while the Hub is out of reach."""


class _DownloadBar(tqdm):
    """Shows only on a terminal, and not for files that are in the cache."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(disable=None, delay=1)
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]


def download(
    model: str, revision: str | None, names: Sequence[str], token: str | None = None, optional: Sequence[str] = ()
) -> Path:
    """Fetches files by name, as transformers does. The folder that it returns is named after the commit.

    An optional file is left out if the model lacks it, or if the Hub is out of reach and the cache lacks it.
    """

    def fetch(name: str) -> str:
        try:
            return hf_hub_download(model, name, revision=revision, token=token, tqdm_class=_DownloadBar)
        except Exception as error:  # the Hub's client raises from several unrelated hierarchies
            raise _explained(error, model, revision, name) from None

    def fetch_if_present(name: str) -> None:
        if try_to_load_from_cache(model, name, revision=revision) is None:  # the cache also knows of absent files
            with suppress(_AbsentFileError):
                fetch(name)

    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        others = threads.map(fetch_if_present, optional)
        first, *_ = threads.map(fetch, names)
        list(others)  # raises what they raised
    return Path(first).parent


def _explained(error: BaseException, model: str, revision: str | None, name: str) -> LaunchError:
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
        case errors.HfHubHTTPError() if error.response.status_code == 404:
            return _AbsentFileError(
                f"{subject} has no {quote(name)} on the Hugging Face Hub; pdray serves whole models in safetensors "
                "files, so merge an adapter into its model, or save the model again with transformers"
            )
        case errors.LocalEntryNotFoundError() | errors.OfflineModeIsEnabled():
            return _AbsentFileError(
                f"{subject} is not a folder or wholly in this host's cache, and the Hugging Face Hub is out of reach; "
                f"check the network, HF_HUB_OFFLINE, HF_ENDPOINT and HF_HOME ({reason})"
            )
    return LaunchError(f"cannot download {subject} from the Hugging Face Hub: {reason}")
