"""The `config.yaml` that ESPnet's trainer leaves beside its weights, and the files that it points to."""

import copy
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import yaml

from evomerge.checkpoints.formats import espnet_files
from evomerge.config.yaml_extent import check_extent
from evomerge.errors import InputError
from evomerge.files import find_path, read_text
from evomerge.limits import ESPNET_CONFIG_BYTES, ESPNET_CONFIG_VALUES

CONFIG_NAME = "config.yaml"

_POINTERS = {
    "bpe.model": ("bpemodel",),
    "feats_stats.npz": ("normalize_conf", "stats_file"),
    "nlsyms.txt": ("non_linguistic_symbols",),
}
"""For each file that inference opens, its name in a bundle and the keys under which a config names it."""

_UNSEEN_IN_SHAPES = (
    *(("frontend_conf", key) for key in ("n_fft", "hop_length", "win_length", "n_mels", "fmin", "fmax")),
    *((f"{part}_conf", "attention_heads") for part in ("encoder", "decoder")),
)
_AGAIN = "Restore the file that the training wrote."


@dataclass(frozen=True, eq=False)
class EspnetConfig:
    """The training config of an ESPnet model."""

    path: Path
    content: Mapping[str, Any]
    """With the token list written out."""

    @property
    def tokens(self) -> tuple[str, ...]:
        return tuple(self.content["token_list"])

    @property
    def task(self) -> Literal["asr", "s2t", "s2t_ctc"]:
        """The module of `espnet2.tasks` that wrote it."""
        if "promptencoder" in self.content:
            return "s2t_ctc"
        return "s2t" if self.content.get("preprocessor") == "s2t" else "asr"

    @property
    def sample_rate(self) -> int:
        written = self.get("frontend_conf", "fs") or 16000
        if not (rate := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(k?)", str(written).lower())):
            raise InputError(f"{self.path}: frontend_conf.fs is {written!r}. Write a rate, such as 16000 or 16k.")
        return round(float(rate[1]) * (1000 if rate[2] else 1))

    def get(self, *keys: str) -> Any:
        """None if it lacks one of the nested keys."""
        found: Any = self.content
        for key in keys:
            found = found.get(key) if isinstance(found, Mapping) else None
        return found

    def files(self) -> dict[str, Path]:
        """Those that it points to, by their names in a bundle."""
        return dict(self._files)

    @cached_property
    def _files(self) -> dict[str, Path]:
        # With other token types, `bpemodel` is unused, or the name of a tokenizer on a hub.
        used = {"bpe.model": self.get("token_type") == "bpe", "feats_stats.npz": self.get("normalize") == "global_mvn"}
        named = {name: self.get(*keys) for name, keys in _POINTERS.items() if used.get(name, True)}
        kinds: dict[str, tuple[str, Callable[[Path], bool]]] = {
            "bpe.model": ("a SentencePiece model", espnet_files.is_sentencepiece_model),
            "feats_stats.npz": ("a file of feature statistics", espnet_files.is_feature_statistics),
            "nlsyms.txt": (
                "a list of the model's tokens or of symbols like <noise>",
                partial(espnet_files.is_symbol_list, tokens=self.tokens),
            ),
        }
        return {name: _find(self.path, _POINTERS[name], str(one), *kinds[name]) for name, one in named.items() if one}

    def pointing_to(self, files: Mapping[str, Path | str]) -> dict[str, Any]:
        """Its content, with these paths in the place of its own."""
        content = copy.deepcopy(dict(self.content))
        for name, path in files.items():
            *outer, key = _POINTERS[name]
            (content[outer[0]] if outer else content)[key] = str(path)
        return content

    def bundle(self) -> dict[str, Path | bytes]:
        """What lies beside the weights in a folder that needs nothing else, if ESPnet is run from within it."""
        files = self.files()
        return {CONFIG_NAME: format_config(self.pointing_to({name: name for name in files})), **files}

    def check_mergeable(self, other: "EspnetConfig") -> None:
        """Refuse another model that gives the same tensors another meaning."""
        settings = [
            ("the sample rate", self.sample_rate, other.sample_rate),
            ("a token list of length", len(self.tokens), len(other.tokens)),
            *((f"as token {row}", *pair) for row, pair in enumerate(zip(self.tokens, other.tokens, strict=False))),
            *((".".join(keys), self.get(*keys), other.get(*keys)) for keys in _UNSEEN_IN_SHAPES),
        ]
        for what, ours, theirs in settings:
            if ours != theirs and None not in (ours, theirs):
                raise InputError(
                    f"{other.path} has {what} {theirs!r}, but {self.path} has {ours!r}. Only fine-tunes of one model, "
                    "with its token list, can be merged: remove it, or correct the base."
                )


def config_beside(weights: Path) -> EspnetConfig | None:
    """Of a recogniser whose weights are this `.pth` file, or lie in this folder."""
    path = (weights if weights.is_dir() else weights.parent) / CONFIG_NAME
    if not (path.is_file() and (weights.is_dir() or weights.suffix.lower() == ".pth")):
        return None
    with path.open("rb") as file:
        text = file.read(ESPNET_CONFIG_BYTES)
    # Other toolkits write a config.yaml too, which need not be YAML that can be read safely.
    if not re.search(rb"(?m)^(\xef\xbb\xbf)?token_list:", text):
        return None
    config = read_config(path)
    return config if "encoder" in config.content and "src_token_list" not in config.content else None


def read_config(path: Path) -> EspnetConfig:
    """As YAML 1.1, which ESPnet writes: in YAML 1.2, tokens such as `08` and `1e3` would be numbers."""
    text, loader = read_text(path, ESPNET_CONFIG_BYTES), getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        check_extent(yaml.parse(text, loader), path, ESPNET_CONFIG_VALUES, ESPNET_CONFIG_BYTES)
        content = yaml.load(text, loader)
    except InputError:
        raise
    except Exception as error:  # Tags can make the parser raise nearly anything.
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{place}: not valid YAML ({getattr(error, 'problem', error)}). {_AGAIN}") from None
    tokens = content.get("token_list") if isinstance(content, dict) else None
    if isinstance(tokens, str):
        file = _find(path, ("token_list",), tokens, "a token list with <blank> or <unk>", espnet_files.is_token_list)
        tokens = espnet_files.read_symbols(file)
    if not (tokens and isinstance(tokens, list) and all(isinstance(token, str) for token in tokens)):
        raise InputError(f"{path}: its token_list is not a list of tokens. {_AGAIN}")
    return EspnetConfig(path, {**content, "token_list": tokens})


def format_config(content: Mapping[str, Any]) -> bytes:
    """In ASCII: with `allow_unicode`, PyYAML turns the token U+0085 into a space."""
    return yaml.safe_dump(dict(content), sort_keys=False, encoding="utf-8")


def _find(config: Path, keys: tuple[str, ...], written: str, kind: str, is_such: Callable[[Path], bool]) -> Path:
    """ESPnet looks from the working directory, which was the recipe's folder: one of those above the config."""
    folders = [*config.parents, *config.resolve().parents, Path.cwd()]
    for found in (find_path(written, folders), config.parent / Path(written).name):
        if found and os.path.isfile(found):
            if not is_such(found):
                raise InputError(
                    f"{config}: its {'.'.join(keys)} names {found}, which is not {kind}, and would be copied into "
                    "every merge. Correct the path."
                )
            return found.absolute()
    raise InputError(
        f"{config}: its {'.'.join(keys)}, '{written}', is not found from any folder above it, nor from the working "
        f"directory. Run the command from the recipe's folder, or copy that file beside {config.name}."
    )
