"""Small real models of other architectures than Whisper's."""

import json

import torch
import transformers

_COMMON = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 40, "pad_token_id": 0}
_DECODER = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4, "bos_token_id": 1, "eos_token_id": 2}
_WAVEFORM = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embedding_groups": 2}
_KINDS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "gpt2": ("GPT2LMHeadModel", {"bos_token_id": 1, "eos_token_id": 2}),
    "bert": ("BertForMaskedLM", {"intermediate_size": 24}),
    "wav2vec2": ("Wav2Vec2ForCTC", {"intermediate_size": 24, "num_conv_pos_embeddings": 4, **_WAVEFORM}),
}


def make_model(kind, seed=0, **changes):
    """With every weight random, biases and norms too."""
    name, sizes = _KINDS[kind]
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**{**_COMMON, **sizes, **changes}))
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)
    return model


def save_model(folder, kind, seed=0, **changes):
    make_model(kind, seed, **changes).save_pretrained(folder)
    return folder


def save_ctc(folder, tokens, seed, rows=None, blank="<pad>", unknown="<unk>"):
    """A wav2vec2 with a tokenizer that numbers `tokens` in their order."""
    save_model(folder, "wav2vec2", seed, vocab_size=rows or len(tokens), pad_token_id=tokens.index(blank))
    (folder / "vocab.json").write_text(json.dumps({token: row for row, token in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), pad_token=blank, unk_token=unknown)
    tokenizer.save_pretrained(folder)
    return folder


def load_whole(folder):
    """With stock Transformers, which must find every weight that it expects, and no other."""
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@torch.inference_mode()
def outputs(model):
    """The logits of a model, or of a model folder, for a fixed input."""
    model = model if isinstance(model, torch.nn.Module) else load_whole(model)
    tokens, noise = torch.tensor([[3, 9, 4, 7]]), torch.Generator().manual_seed(0)
    if model.config.model_type == "whisper":
        return model(torch.randn((1, 80, 3000), generator=noise), decoder_input_ids=tokens, use_cache=False).logits
    return model(torch.randn((1, 400), generator=noise) if model.config.model_type == "wav2vec2" else tokens).logits
