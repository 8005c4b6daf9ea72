"""Whether models can be merged, judged from small files and tensor headers."""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary, WeakSet

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.deltas.adapter_keys import is_factor
from evomerge.checkpoints.family import Family
from evomerge.checkpoints.vocabulary import has_tokenizer, read_vocabulary
from evomerge.errors import InputError
from evomerge.merging.alignment.token_rows import token_tensors
from evomerge.merging.alignment.widths import HEAD_KEYS

_WIDTH_KEYS = ("d_model", "hidden_size", "n_embd")
_HEAD_SIZE_KEYS = ("head_dim", "encoder_attention_heads", "decoder_attention_heads", "n_head")
_REMEDY = "Only fine-tunes of one model can be merged: remove it, or correct the base."
_BY_TOKEN = "To align the rows by token, merge by a recipe that has `tokenizer: {source: union}`."
OTHER_DEPTH = (
    "Different depths need a recipe with `slices` or `match_layers: proportional`. "
    "To take a whole stack from one model, make that model the `reference`."
)


class ModelCompatibilityAnalyzer:
    """Refuses models that do not fit a reference, and remembers those that do."""

    def __init__(self) -> None:
        self._described: set[tuple[Checkpoint, Checkpoint, frozenset[str]]] = set()
        # Weak, since most views serve one recipe.
        self._fitting: WeakKeyDictionary[Checkpoint, WeakSet[Checkpoint]] = WeakKeyDictionary()

    def check(self, reference: Checkpoint, models: Sequence[Checkpoint]) -> None:
        self.check_descriptions(reference, dict.fromkeys(models, frozenset()))
        self.check_tensors(reference, models)

    def check_descriptions(self, reference: Checkpoint, models: Mapping[Checkpoint, frozenset[str]]) -> None:
        """Configs and vocabularies, for which no weights are downloaded. Each model has the keys that may differ."""
        new = [(reference, model, free) for model, free in models.items() if model is not reference]
        new = [case for case in new if case not in self._described]
        for case in new:
            _check_config(*case)
        # A bare file has no tokens, so its fine-tunes are held to the first that has.
        knowing = (one for one in (reference, *models) if _has_tokens(one))
        standard = next(knowing, reference) if new else reference
        for _, model, free in new:
            if "vocab_size" not in free:
                _check_vocabulary(standard, model)
        self._described.update(new)

    def check_tensors(self, reference: Checkpoint, models: Sequence[Checkpoint]) -> None:
        fitting = self._fitting.setdefault(reference, WeakSet())
        for model in (reference, *models):
            if model not in fitting:
                _check_whole(model)
                if model is not reference:
                    _check_tensors(reference, model)
                _check_unquantised(model)
                fitting.add(model)


def _remedies(family: Family) -> dict[str, str]:
    """Keys of the config that must agree, each with the remedy."""
    groups = {
        _REMEDY: ("model_type",),
        f"No alignment exists, since padding this width would change what the norms compute. {_REMEDY}": _WIDTH_KEYS,
        OTHER_DEPTH: sum(family.depth_keys.values(), ()),
        f"No alignment exists between attention heads of different sizes. {_REMEDY}": _HEAD_SIZE_KEYS,
        "A recipe with `pad_widths: true` widens the narrower.": (*HEAD_KEYS, *family.feed_forward_keys),
        f"No alignment exists between different front ends. {_REMEDY}": family.front_end_keys,
        _BY_TOKEN: ("vocab_size",),
    }
    return {key: remedy for remedy, keys in groups.items() for key in keys} | dict.fromkeys(family.fixed_keys, _REMEDY)


def _check_config(reference: Checkpoint, model: Checkpoint, free: frozenset[str]) -> None:
    if reference.espnet and model.espnet:
        reference.espnet.check_mergeable(model.espnet)
    for key, remedy in _remedies(reference.family).items():
        ours, theirs = reference.config.get(key), model.config.get(key)
        is_alias = key == "num_hidden_layers" and "encoder_layers" in reference.config
        if ours != theirs and None not in (ours, theirs) and key not in free and not is_alias:
            raise InputError(f"{model.label} has {key} {theirs}, but {reference.label} has {ours}. {remedy}")


def _has_tokens(model: Checkpoint) -> bool:
    return has_tokenizer(model) if model.folder else bool(model.stored_as.tokens)


def _check_vocabulary(reference: Checkpoint, model: Checkpoint) -> None:
    if not (reference.folder or model.folder):
        tokens = reference.stored_as.tokens, model.stored_as.tokens
        if all(tokens) and tokens[0] != tokens[1]:
            raise InputError(f"{model.label} has another vocabulary than {reference.label}. {_REMEDY}")
    if not (reference.folder and model.folder) or reference.companions() == model.companions():
        return
    ours, theirs = read_vocabulary(reference), read_vocabulary(model)
    if not (ours and theirs):
        return
    implied = set(sum(reference.family.implied_tokens.values(), ()))
    for row, token in sorted(theirs.items()):
        if ours.get(row) != token and (row in ours or token not in implied):
            raise InputError(
                f"{model.label} has another vocabulary: token {row} is {token!r}, but in {reference.label} it is "
                f"{repr(ours[row]) if row in ours else 'unused'}. {_BY_TOKEN}"
            )


def _check_whole(model: Checkpoint) -> None:
    """What a trainer saves may be only the makings of the weights."""
    for name, info in model.tensors.items():
        if is_factor(name):
            raise InputError(
                f"{model.label} holds LoRA factors, such as {name}, but nothing that gives their scale. "
                "Put the adapter's adapter_config.json beside the weights, or save the model after `merge_and_unload`."
            )
        if info.shape == (0,) and name.endswith("weight"):
            raise InputError(
                f"{model.label} has no values for {name}, as in a model that DeepSpeed's ZeRO-3 or FSDP has split. "
                "Gather the weights, with zero_to_fp32.py or a full state dict, and name the result."
            )


def _check_unquantised(model: Checkpoint) -> None:
    """Such weights mean nothing without their scales, and integers would pass for buffers."""
    for name, info in model.tensors.items():
        is_matrix = name.endswith(("weight", "weight_packed")) and len(info.shape) > 1
        if info.dtype.itemsize == 1 if info.dtype.is_floating_point else is_matrix:
            raise InputError(
                f"{model.label} is quantised: {name} is {info.dtype}. "
                "Merge the models that it was made from, and quantise the result."
            )


def _check_tensors(reference: Checkpoint, model: Checkpoint) -> None:
    for holder, other in ((reference, model), (model, reference)):
        for name in holder.tensors:
            if name not in other.tensors and name not in other.ties:
                if reference.is_training_aid(name):
                    continue
                twin = next((n for n in other.tensors if n.endswith(f".{name}") or name.endswith(f".{n}")), None)
                remedy = f"It calls that tensor {twin}: save both with the same names." if twin else _REMEDY
                raise InputError(f"{holder.label} has the tensor {name}, but {other.label} does not. {remedy}")
            shape, expected = model.info(name).shape, reference.info(name).shape
            if shape != expected:
                remedy = _BY_TOKEN if name in token_tensors(model) and shape[1:] == expected[1:] else _REMEDY
                raise InputError(f"{name} is {shape} in {model.label}, but {expected} in {reference.label}. {remedy}")
            if model.info(name).dtype.is_floating_point != reference.info(name).dtype.is_floating_point:
                raise InputError(
                    f"{name} is {model.info(name).dtype} in {model.label}, but {reference.info(name).dtype} in "
                    f"{reference.label}. Use checkpoints that are not quantised."
                )
