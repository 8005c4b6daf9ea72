"""NeMo's `.nemo` files: tar archives of a state dict, a config and the tokenizer's files.

No member is ever unpacked under its own name.
"""

import gzip
import io
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO

import torch

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.formats.nemo_config import CONFIG_NAME, config_labels, without_local_paths
from evomerge.checkpoints.formats.pytorch_files import map_file, read_pytorch, write_pytorch
from evomerge.checkpoints.formats.sentencepiece_models import read_pieces, without_training_data
from evomerge.errors import InputError, RunError
from evomerge.files import hash_values
from evomerge.limits import TEXT_BYTES, in_units

_WEIGHTS_NAME = "model_weights.ckpt"
_GZIP = b"\x1f\x8b"
_MOST_MEMBERS = 10_000
_MOST_COMPRESSION = 20
"""Weights hardly compress, so an archive that unpacks to more than so many times its size holds no model."""

_UNIQUE_PREFIX = re.compile(r"^[0-9a-f]{32}_")
"""NeMo puts a new one before each file's name."""

_AGAIN = "Save the model again with NeMo's `save_to`."


def is_archive(start: bytes) -> bool:
    """Of a file's first 512 bytes. Before 1.7, NeMo compressed its archives."""
    return start.startswith(_GZIP) or start[257:262] == b"ustar"


def read_nemo(path: Path) -> tuple[dict[str, torch.Tensor], tuple[str, ...]]:
    """The state dict and the vocabulary."""
    files, weights = {}, None
    with tarfile.open(path) as archive:
        for name, member in _members(archive, path):
            if name == _WEIGHTS_NAME:
                weights = _read_weights(archive, member, path)
            else:
                files[name] = _open_member(archive, member).read()
    if weights is None or CONFIG_NAME not in files:
        missing = CONFIG_NAME if weights is not None else _WEIGHTS_NAME
        raise InputError(f"{path}: this archive has no {missing}. Name a .nemo file, or unpack the model from it.")
    labels = config_labels(files[CONFIG_NAME], path)
    return weights, _tokens(files) or labels


def write_nemo(checkpoint: Checkpoint, names: Mapping[str, str], path: Path) -> None:
    """With the other members of the reference's archive, less what they say of its owner and their machine."""
    template = checkpoint.stored_as.path
    assert template
    with tarfile.open(template) as archive:
        others = ((name, member) for name, member in _members(archive, template) if name != _WEIGHTS_NAME)
        files = {name: _open_member(archive, member).read() for name, member in others}
    files[CONFIG_NAME] = without_local_paths(files[CONFIG_NAME], files.keys(), template)
    files |= {name: without_training_data(content) for name, content in files.items() if name.endswith(".model")}
    scratch = path.with_name(f"{path.name}.ckpt")
    write_pytorch(checkpoint, names, scratch)
    with tarfile.open(path, "w:") as archive, scratch.open("rb") as weights:
        for name, content in sorted(files.items()):
            archive.addfile(_header(name, len(content)), io.BytesIO(content))
        archive.addfile(_header(_WEIGHTS_NAME, scratch.stat().st_size), weights)
    scratch.unlink()


def _header(name: str, size: int) -> tarfile.TarInfo:
    """With no owner and no date."""
    header = tarfile.TarInfo(f"./{name}")
    header.size = size
    return header


def _members(archive: tarfile.TarFile, path: Path) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Its files, each checked before its content is reached."""
    room = {True: TEXT_BYTES + _MOST_COMPRESSION * path.stat().st_size, False: TEXT_BYTES}
    for count, member in enumerate(archive, 1):
        name = PurePosixPath(member.name)
        if count > _MOST_MEMBERS:
            raise InputError(f"{path}: it has more than {_MOST_MEMBERS:,} members, which is the limit. {_AGAIN}")
        if member.isdir() or name.name.startswith("._"):  # macOS's tar keeps a file's owner and origin in these.
            continue
        if not member.isfile() or member.issparse() or name.is_absolute() or ".." in name.parts:
            raise InputError(f"{path}: its member {member.name} is not a plain file within the archive. {_AGAIN}")
        if str(name).startswith(("model_weights/", "mp_rank_", "tp_rank_")):
            raise InputError(f"{path}: its weights are split for several GPUs. Restore it on one, and save it again.")
        is_weights = str(name) == _WEIGHTS_NAME
        room[is_weights] -= member.size
        if room[is_weights] < 0:
            raise InputError(f"{path}: {name} unpacks to {in_units(member.size)}, which is past the limit. {_AGAIN}")
        yield str(name), member


def _open_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    file = archive.extractfile(member)
    assert file
    return file


def _read_weights(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> dict[str, torch.Tensor]:
    if not isinstance(archive.fileobj, gzip.GzipFile):
        return read_pytorch(_open_member(archive, member), map_file(path, member.offset_data, member.size), path)[0]
    # The mapping outlives the file's name, and gives the space back when it goes.
    with tempfile.NamedTemporaryFile(prefix="evomerge") as copy:
        if shutil.disk_usage(copy.name).free < member.size:
            raise RunError(f"{path} needs {in_units(member.size)} to unpack. Free some disk space, or set TMPDIR.")
        shutil.copyfileobj(_open_member(archive, member), copy)
        copy.flush()
        return read_pytorch(copy, map_file(Path(copy.name)), path)[0]


def _tokens(files: Mapping[str, bytes]) -> tuple[str, ...]:
    """Those of its tokenizers, in the config's order. A file that lists none stands for itself, by its hash."""
    models = [name for name in files if name.endswith(".model")]
    names = models or [name for name in files if name.endswith(("vocab.txt", ".vocab", "vocab.json", "tokenizer.json"))]
    names.sort(key=lambda name: (files[CONFIG_NAME].find(name.encode()), _UNIQUE_PREFIX.sub("", name)))
    return tuple(token for name in names for token in read_pieces(files[name]) or [hash_values(files[name].hex())])
