"""Files from the Hugging Face Hub, or from its cache on this machine while the Hub cannot be reached."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cachetools.func import ttl_cache
from huggingface_hub import constants, get_session, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    HTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import tqdm

from evomerge.errors import InputError

_OUTAGE_SECONDS = 60
"""For so long an answer, or the lack of one, stands for all models."""

_BAR_DELAY_SECONDS = 3


class _LongDownloadBar(tqdm):
    """A progress bar that shows only once bytes have been arriving for a while, so a small file prints nothing."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "delay": _BAR_DELAY_SECONDS, "leave": False})

    def display(self, *arguments: Any, **options: Any) -> bool:
        # The library redraws its bars by hand, which `delay` does not hold back.
        is_due = self.unit == "B" and self.n > 0 and self.format_dict["elapsed"] >= _BAR_DELAY_SECONDS
        return is_due and super().display(*arguments, **options)


def download(label: str, repository: str, revision: str | None, patterns: list[str]) -> Path:
    """The snapshot's folder."""
    cause = outage()
    try:
        with _quiet():
            folder = snapshot_download(
                repository,
                revision=revision,
                allow_patterns=patterns,
                local_files_only=bool(cause),
                tqdm_class=_LongDownloadBar,
            )
    except (OSError, HTTPError, HFValidationError) as error:
        if cause:
            raise not_cached(label, cause) from None
        raise InputError(
            f"'{label}' is no file or folder here, and the Hugging Face Hub {_refusal(error, repository, revision)}"
        ) from None
    return Path(folder)


def not_cached(label: str, cause: str) -> InputError:
    return InputError(
        f"'{label}' is no file or folder here, not all of it is in the cache {constants.HF_HUB_CACHE}, and {cause}. "
        "Run the command once while the Hub can be reached, or name a copy of the model's folder."
    )


@ttl_cache(ttl=_OUTAGE_SECONDS)
def outage() -> str | None:
    """Why the Hub cannot be asked, if so. The library would wait for ever on a silent one, and retry a closed one."""
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE forbids asking the Hugging Face Hub"
    try:
        get_session().head(constants.ENDPOINT, timeout=constants.HF_HUB_ETAG_TIMEOUT, follow_redirects=False)
    except (OSError, HTTPError) as error:
        return f"the Hugging Face Hub at {constants.ENDPOINT} cannot be reached ({_gist(error)})"
    return None


@contextmanager
def _quiet() -> Iterator[None]:
    """The library warns of absent files, retries and anonymous requests. What matters, it raises."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _refusal(error: BaseException, repository: str, revision: str | None) -> str:
    """What the Hub did, and the remedy."""
    # The library reports most of the Hub's answers as a file that is missing from its cache.
    answer = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
    words = " ".join((answer.server_message or "").split()) if isinstance(answer, HfHubHTTPError) else ""
    said = f" ({words or _gist(answer)})"
    if isinstance(answer, GatedRepoError):
        return f"says that it is gated{said}. Ask for access on the page of {repository}, then `hf auth login`."
    if isinstance(answer, RevisionNotFoundError):
        return f"has no revision '{revision or 'main'}' of it{said}. After `@`, name a branch, a tag or a commit."
    if isinstance(answer, RepositoryNotFoundError):
        return f"has no such repository{said}. Check the name and, for a private model, `hf auth login`."
    return f"did not supply it{said}. Check the name, the connection and, for a private model, `hf auth login`."


def _gist(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
