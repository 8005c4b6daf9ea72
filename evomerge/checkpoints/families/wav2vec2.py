"""wav2vec2 and its kin, with MMS, which has an adapter and a CTC head for each language."""

from pathlib import Path

from safetensors.torch import save

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.ctc import Reheaded, has_head, head_tensors
from evomerge.checkpoints.family import Companions, Family
from evomerge.checkpoints.sources import Source
from evomerge.checkpoints.stored import StoredCheckpoint
from evomerge.checkpoints.views import as_companion, read_companion

_FRONT_END = ("feature_extractor", "feature_projection", "masked_spec_embed")
_ADAPTER = "adapter.{}.safetensors"
_PROCESSOR_SETTINGS = ("preprocessor_config.json", "processor_config.json", "tokenizer_config.json")


class Wav2Vec2(Family):
    """A family whose models may have a language model, or a file for each language, beside their weights."""

    def in_language_of(self, model: Checkpoint, reference: Checkpoint) -> Checkpoint:
        if not has_language_adapters(model):
            return model
        own, known = languages(model.companions())
        wanted, vocabularies = languages(reference.companions())
        if wanted and own != wanted and known.get(wanted) == vocabularies.get(wanted):
            adapter = find_adapter(model, wanted)
            return Reheaded(model, adapter, reference) if adapter else model
        return model

    def merged_files(self, merge: Checkpoint, files: Companions) -> Companions:
        if not has_head(merge):
            return files
        shipped = dict(files)
        for name in _PROCESSOR_SETTINGS:
            # The language model is not carried over, and a processor that expects one would not load.
            settings = read_companion(files, name)
            if settings.get("processor_class") == "Wav2Vec2ProcessorWithLM":
                shipped[name] = as_companion(settings | {"processor_class": "Wav2Vec2Processor"})
        if has_language_adapters(merge) and merge.folder:
            shipped |= {file.name: file for file in sorted(merge.folder.glob(_ADAPTER.format("*")))}
            if own := languages(files)[0]:
                # `from_pretrained(target_lang=...)` puts this file over the weights, so it must hold the merged ones.
                head = {name: merge.read(name).cpu().contiguous() for name in head_tensors(merge)}
                shipped[_ADAPTER.format(own)] = save(head, {"format": "pt"})
        return shipped


FAMILY = Wav2Vec2(
    model_types=(
        *("wav2vec2", "wav2vec2-bert", "wav2vec2-conformer", "hubert", "wavlm"),
        *("data2vec-audio", "sew", "sew-d", "unispeech", "unispeech-sat"),
    ),
    is_common=True,
    is_ctc_encoder=True,
    modules=dict.fromkeys(_FRONT_END, "encoder"),
    roles={"embedding": ("feature_(extractor|projection)",)},
    inputs_unless={"do_stable_layer_norm": (r"(^|\.)encoder\.layer_norm\.",)},
    training_aids=("masked_spec_embed$", r"^(quantizer\.(codevectors|weight_proj)|project_(q|hid)\.)"),
    ctc_head=(r"^lm_head\.", r"^\w+\.(adapter|intermediate_ffn)\.", r"\.adapter_layer\."),
    ctc_signs=(r"^lm_head\.", rf"(^|\.)({'|'.join(_FRONT_END)})(\.|$)"),
    front_end_keys=("conv_kernel", "conv_stride", "feat_extract_norm"),
    fixed_keys=("do_stable_layer_norm", "position_embeddings_type", "feature_projection_input_dim"),
    # w2v-BERT's fine-tunes have an adapter on top of the encoder, and MMS has one in each layer.
    head_adapter_keys=("add_adapter", "adapter_attn_dim"),
)


def has_language_adapters(model: Checkpoint) -> bool:
    return bool(model.config.get("adapter_attn_dim"))


def languages(files: Companions) -> tuple[str | None, dict[str, dict[str, int]]]:
    """The language that an MMS model's weights are for, and the vocabulary of each that it knows."""
    nested = {key: rows for key, rows in read_companion(files, "vocab.json").items() if isinstance(rows, dict)}
    return (read_companion(files, "tokenizer_config.json").get("target_lang") if nested else None), nested


def find_adapter(model: Checkpoint, language: str) -> Checkpoint | None:
    """The adapter layers and head for one of its `languages`. That of a hub model is downloaded."""
    name = _ADAPTER.format(language)
    if not has_language_adapters(model) or Path(name).name != name:
        return None
    if isinstance(model, StoredCheckpoint):
        file: Path | bytes | None = model.source.fetch(name)
    else:
        file = model.folder / name if model.folder and (model.folder / name).is_file() else model.companions().get(name)
    return StoredCheckpoint(Source(str(file), file)) if isinstance(file, Path) else None
