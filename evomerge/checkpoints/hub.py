"""Files from the Hugging Face Hub, or from its cache on this machine while the Hub cannot be reached."""

from pathlib import Path

from cachetools.func import ttl_cache
from huggingface_hub import constants, get_session, snapshot_download
from huggingface_hub.errors import HFValidationError, HTTPError

from evomerge.errors import InputError

_OUTAGE_SECONDS = 60
"""For so long an answer, or the lack of one, stands for all models."""


def download(label: str, repository: str, revision: str | None, patterns: list[str]) -> Path:
    """The snapshot's folder."""
    cause = outage()
    try:
        folder = snapshot_download(repository, revision=revision, allow_patterns=patterns, local_files_only=bool(cause))
    except (OSError, HTTPError, HFValidationError) as error:
        if cause:
            raise not_cached(label, cause) from None
        raise InputError(
            f"'{label}' is no file or folder here, and the Hugging Face Hub did not supply it ({_gist(error)}). "
            "Check the name, the connection and, for a private model, `hf auth login`."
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


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
