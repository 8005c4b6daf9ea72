"""A model folder's `config.json`. The keys that merging reads are checked here, so that their readers need not."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from evomerge.errors import InputError
from evomerge.files import read_json
from evomerge.limits import LAYERS

_AGAIN = "Restore the file."


class _Known(BaseModel):
    """The keys of a config whose types are checked."""

    model_config = ConfigDict(strict=True)

    model_type: str | None = None
    architectures: list[str] | None = None
    vocab_size: int | None = None
    pad_token_id: int | None = None


def read_model_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    try:
        json.dumps(config, indent=0, ensure_ascii=False).encode()  # As a merge will write it.
        _Known.model_validate(config)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise InputError(f"{path}: `{error['loc'][0]}` is not valid ({error['msg']}). {_AGAIN}") from None
    except (UnicodeEncodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). {_AGAIN}") from None
    for key, value in config.items():
        if key.endswith(("_layers", "_layer")) and isinstance(value, int) and value > LAYERS:
            raise InputError(f"{path}: `{key}` is more than {LAYERS:,}, which is the limit. {_AGAIN}")
    return config
