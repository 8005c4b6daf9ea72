"""Small real models of the wav2vec2 family, as their publishers and fine-tuners save them."""

import json
import string

import numpy as np
import soundfile
import torch
import transformers
from safetensors.torch import save_file

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_lowercase]
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_WAVEFORM = {
    **{"conv_dim": (8, 8, 8), "conv_stride": (10, 8, 4), "conv_kernel": (20, 8, 4)},
    **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
}
_LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
KINDS = {
    "wav2vec2": ("wav2vec2", _WAVEFORM),
    "hubert": ("hubert", _WAVEFORM | _LARGE),
    "wavlm": ("wavlm", _WAVEFORM),
    "mms": ("wav2vec2", _WAVEFORM | _LARGE | {"adapter_attn_dim": 4}),
    "w2v-bert": ("wav2vec2-bert", {"add_adapter": True, "conv_depthwise_kernel_size": 3}),
    "wav2vec2-conformer": ("wav2vec2-conformer", _WAVEFORM | {"conv_depthwise_kernel_size": 3}),
    "data2vec-audio": ("data2vec-audio", _WAVEFORM | {"conv_pos_kernel_size": 3}),
    "sew": ("sew", _WAVEFORM),
    "sew-d": ("sew-d", _WAVEFORM),
    "unispeech": ("unispeech", _WAVEFORM),
    "unispeech-sat": ("unispeech-sat", _WAVEFORM),
}


def make(kind, seed=0, auto=transformers.AutoModelForCTC, **changes):
    model_type, sizes = KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **{**_SIZES, "vocab_size": 32, **sizes, **changes})
    torch.manual_seed(seed)
    return shaken(auto.from_config(config).eval(), seed, 0.2)


def shaken(model, seed, scale=0.1, only=""):
    """Its weights with noise, as from fine-tuning. Biases are spared, since they would drown the audio."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if only in name and not name.endswith("bias"):
            weight.data += scale * torch.randn(weight.shape, generator=generator)
    return model


def save(model, folder, tokens=LETTERS, language=None):
    """With its processor. For MMS, `tokens` has those of each language."""
    model.save_pretrained(folder)

    def numbered(own):
        return {token: row for row, token in enumerate(own)}

    vocabulary = {key: numbered(own) for key, own in tokens.items()} if language else numbered(tokens)
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), target_lang=language)
    if model.config.model_type == "wav2vec2-bert":
        processor = transformers.Wav2Vec2BertProcessor(transformers.SeamlessM4TFeatureExtractor(), tokenizer)
    else:
        masks = getattr(model.config, "feat_extract_norm", None) == "layer"
        extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masks)
        processor = transformers.Wav2Vec2Processor(extractor, tokenizer)
    processor.save_pretrained(folder)
    return folder


def save_adapter(model, folder, language):
    save_file({name: t.data for name, t in model._get_adapters().items()}, folder / f"adapter.{language}.safetensors")


def noises(*seconds, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.uniform(-0.3, 0.3, int(16000 * length)).astype(np.float32) for length in seconds]


@torch.inference_mode()
def stock_texts(folder, clips, **language):
    """What Transformers alone makes of each clip."""
    processor = transformers.AutoProcessor.from_pretrained(folder, **language)
    model, report = transformers.AutoModelForCTC.from_pretrained(
        folder, output_loading_info=True, ignore_mismatched_sizes=bool(language), **language
    )
    assert all("masked_spec_embed" in name for name in report["missing_keys"])
    assert not report["unexpected_keys"]
    inputs = [processor(audio=clip, sampling_rate=16000, return_tensors="pt") for clip in clips]
    return [processor.batch_decode(model(**one).logits.argmax(dim=-1))[0] for one in inputs]


def save_spoken(manifest, model, seed, count=4, **language):
    """Noises whose references are this model's own transcripts. Returns the noises."""
    clips = noises(*np.linspace(0.3, 0.6, count), seed=seed)
    with manifest.open("w") as file:
        for index, (clip, text) in enumerate(zip(clips, stock_texts(model, clips, **language), strict=True)):
            soundfile.write(path := manifest.with_suffix(f".{index}.wav"), clip, 16000, "FLOAT")
            print(json.dumps({"audio_filepath": str(path), "text": text}), file=file)
    return clips
