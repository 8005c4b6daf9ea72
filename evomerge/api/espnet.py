"""Taking ESPnet checkpoints apart and putting them together, as wmerge does."""

from collections.abc import Iterable
from pathlib import Path

from evomerge.building.publishing import refuse
from evomerge.checkpoints.destination import Destination
from evomerge.checkpoints.formats.espnet_parts import StateDict, read_merged, read_split, rebuild, split
from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.checkpoints.sources import locate
from evomerge.checkpoints.writer import check_destination, write_checkpoint
from evomerge.errors import InputError
from evomerge.merging.ancestry import share_nothing


def espnet_export(checkpoint: str | Path, out: str | Path, *, overwrite: bool = False) -> Path:
    """Write the weights of a trainer's checkpoint as a bare state dict."""
    file = _open(checkpoint)
    destination = _destination(Path(out), [file.path], overwrite)
    write_checkpoint(StateDict.of(file), destination)
    return destination.path


def espnet_split(
    checkpoint: str | Path, out: str | Path, *, min_size: int = 10, overwrite: bool = False
) -> dict[str, Path]:
    """Write a file for each part that the checkpoint has, and give their paths by part.

    Tensors with fewer than `min_size` entries go to `small_tensors`, and so stay out of merges.
    """
    return split(_open(checkpoint), Path(out), min_size, overwrite)


def espnet_rebuild(
    *,
    encoder: str | Path,
    source: str | Path,
    out: str | Path,
    decoder: str | Path | None = None,
    decoder_from: str | Path | None = None,
    strict: bool = True,
    overwrite: bool = False,
) -> Path:
    """Write the split `source` as one state dict, with a merged encoder.

    Its decoder may be replaced too: by the merge `decoder`, or by that of the split `decoder_from`. An encoder that
    is unrelated to those of the splits raises InputError, or with `strict=False` logs a warning.
    """
    if decoder and decoder_from:
        raise InputError("--decoder and --decoder-from exclude each other. Give one of them.")
    parts = read_split(Path(source), "--source")
    replacements = {"encoder": read_merged(Path(encoder), "--encoder")}
    donor = read_split(Path(decoder_from), "--decoder-from") if decoder_from else {}
    if decoder:
        replacements["decoder"] = read_merged(Path(decoder), "--decoder")
    elif donor:
        if "decoder" not in donor:
            raise InputError(f"--decoder-from {decoder_from}: it has no decoder.safetensors. Name a split that has.")
        replacements["decoder"] = donor["decoder"]
    model = rebuild(parts, replacements)
    inputs = [file for group in (parts, replacements, donor) for part in group.values() for file in part.files]
    destination = _destination(Path(out), inputs, overwrite)
    merged = replacements["encoder"]
    trained_with = [one["encoder"] for one in (parts, donor) if one]
    faults = [
        f"{merged.label} does not descend from {own.label}: their weights are unrelated, so the other parts of that "
        "model make nothing of what it gives them. Name the split of a model that was merged, or of their base."
        for own in trained_with
        if share_nothing(merged, own)
    ]
    refuse(faults, strict)
    write_checkpoint(model, destination)
    return destination.path


def _open(checkpoint: str | Path) -> WeightFile:
    path = Path(locate(str(checkpoint), [Path.cwd()]))
    if not path.is_file():
        raise InputError(f"{checkpoint} is not a file. Name a checkpoint such as valid.acc.ave.pth.")
    return WeightFile(path)


def _destination(out: Path, inputs: Iterable[Path], overwrite: bool) -> Destination:
    if out.suffix.lower() not in (".pth", ".pt", ".safetensors"):
        raise InputError(f"{out}: the state dict is one file. End its name in .pth, .pt or .safetensors.")
    check_destination(Destination(out), inputs, overwrite)
    return Destination(out)
