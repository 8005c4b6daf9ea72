"""Small real models of the families that the general evaluator serves, with processors like the published ones.

`stock_texts` decodes them as each family's page in Transformers' documentation does, one clip at a time.
"""

import base64
import json
import string

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIGNS = [*string.ascii_lowercase, "▁", ",", "A"]
MELS = 16
CONFORMER = {
    **{"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24},
    **{"num_mel_bins": MELS, "subsampling_conv_channels": 4, "conv_kernel_size": 3, "scale_input": False},
}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
LLM = {**LAYERS, "num_key_value_heads": 1, "head_dim": 8}
_CANARY = """<|startofcontext|>{% for part in messages[0].content if part.type == 'text' %}\
<|{{ part.source_language }}|><|{{ part.target_language }}|>{{ '<|pnc|>' if part.punctuation }}{% endfor %}"""
_QWEN = """{% for turn in messages %}<|im_start|>{{ turn.role }}
{% for part in turn.content %}{{ '<|audio_start|><|audio_pad|><|audio_end|>' if part.type == 'audio' else part.text }}\
{% endfor %}<|im_end|>{% endfor %}"""
_GRANITE = (
    "{% for turn in messages %}<|role|>{{ turn.role }}{{ ' ' + turn.content }}<|end|>{% endfor %}<|role|>assistant"
)
GRANITE_QUESTION = "can you transcribe the speech into a written format?"


def tokenizer(special, kind=tf.TokenizersBackend, signs=SIGNS, **roles):
    """One token a letter. The special tokens come first, and the first of them is the unknown one."""
    backend = Tokenizer(
        models.BPE({token: row for row, token in enumerate([*special, *signs])}, [], unk_token=special[0])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_special_tokens(special)
    return kind(tokenizer_object=backend, unk_token=special[0], **roles)


def _parakeet_ctc(_):
    text = tokenizer(["<unk>", "<pad>"], tf.ParakeetTokenizer, pad_token="<pad>")
    config = tf.ParakeetCTCConfig(encoder_config=CONFORMER, vocab_size=len(text), pad_token_id=1)
    return tf.ParakeetForCTC(config), tf.ParakeetProcessor(tf.ParakeetFeatureExtractor(MELS), text)


def _transducer(model_class, config_class, decoder_type, durations):
    text = tokenizer(["<unk>", "<pad>", "<blank>"], tf.ParakeetTokenizer, pad_token="<pad>")
    sizes = {"vocab_size": len(text), "decoder_hidden_size": 12, "num_decoder_layers": 1, "max_symbols_per_step": 2}
    model = model_class(config_class(encoder_config=CONFORMER, pad_token_id=1, blank_token_id=2, **sizes))
    timings = list(range(len(text), len(text) + durations))
    model.generation_config = tf.GenerationConfig(
        decoder_start_token_id=2, pad_token_id=1, suppress_tokens=timings or None
    )
    model.joint.head.bias.data[2] = 0.5  # Or it would never write a blank.
    return model, tf.ParakeetProcessor(tf.ParakeetFeatureExtractor(MELS), text, decoder_type=decoder_type)


def _moonshine(_):
    text = tokenizer(["<unk>", "<s>", "</s>"], bos_token="<s>", eos_token="</s>")
    sizes = {
        f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("num_hidden_layers", "num_attention_heads")
    }
    config = tf.MoonshineConfig(vocab_size=len(text), hidden_size=20, intermediate_size=24, pad_token_id=2, **sizes)
    extractor = tf.Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=True)
    return tf.MoonshineForConditionalGeneration(config), tf.Wav2Vec2Processor(extractor, text)


def _canary(_):
    special = ["<unk>", "<|pnc|>", "<pad>", "<|endoftext|>", "<s>", "<|en|>", "<|fr|>", "<|startofcontext|>"]
    text = tokenizer(special, pad_token="<pad>", eos_token="<|endoftext|>")
    decoder = {**LLM, "num_key_value_heads": 2, "vocab_size": len(text)}
    config = tf.CanaryConfig(encoder_config=CONFORMER, decoder_config=decoder, vocab_size=len(text))
    model = tf.CanaryForConditionalGeneration(config)
    model.generation_config.suppress_tokens = [0, 1, 2, 4, 5, 6, 7]
    return model, tf.CanaryProcessor(tf.ParakeetFeatureExtractor(MELS), text, _CANARY)


def _qwen3_asr(_):
    audio = {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
    special = ["<unk>", "<|im_start|>", "<|im_end|>", *audio.values()]
    text = tokenizer(
        special, signs=[*SIGNS, "E", "F"], pad_token="<|im_end|>", eos_token="<|im_end|>", extra_special_tokens=audio
    )
    text.add_tokens(["<asr_text>"])
    tower = {"num_mel_bins": MELS, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
    tower |= {"d_model": 16, "output_dim": 16, "downsample_hidden_size": 4}
    language_model = {**LLM, "vocab_size": len(text), "tie_word_embeddings": True}
    config = tf.Qwen3ASRConfig(
        audio_config=tower, text_config=language_model, audio_token_id=3, pad_token_id=2, eos_token_id=[2]
    )
    return tf.Qwen3ASRForConditionalGeneration(config), tf.Qwen3ASRProcessor(
        tf.Qwen3ASRFeatureExtractor(MELS), text, _QWEN
    )


def _granite_speech(_):
    text = tokenizer(["<unk>", "<|role|>", "<|end|>", "<|audio|>"], pad_token="<|end|>", eos_token="<|end|>")
    text.chat_template = _GRANITE
    encoder = {"input_dim": 160, "num_layers": 2, "hidden_dim": 16, "num_heads": 2, "output_dim": 6}
    encoder |= {"context_size": 20, "max_pos_emb": 32, "conv_kernel_size": 3, "feedforward_mult": 2}
    config = tf.GraniteSpeechConfig(
        text_config={
            **LLM,
            "vocab_size": len(text),
            "eos_token_id": 2,
            "pad_token_id": 2,
            "tie_word_embeddings": True,
        },
        encoder_config=encoder,
        projector_config={**LAYERS, "num_hidden_layers": 1, "encoder_hidden_size": 16, "cross_attention_frequency": 1},
        audio_token_index=3,
        has_lora_adapter=False,
    )
    extractor = tf.GraniteSpeechFeatureExtractor()
    return tf.GraniteSpeechForConditionalGeneration(config), tf.GraniteSpeechProcessor(
        extractor, text, chat_template=_GRANITE
    )


def _voxtral(folder):
    """Its tokenizer is Mistral's own, and has a token for each byte."""
    named = {
        0: "<unk>",
        1: "<s>",
        2: "</s>",
        3: "[INST]",
        4: "[/INST]",
        11: "<pad>",
        24: "[AUDIO]",
        25: "[BEGIN_AUDIO]",
    }
    tools = ["AVAILABLE_TOOLS", "/AVAILABLE_TOOLS", "TOOL_RESULTS", "/TOOL_RESULTS", "TOOL_CALLS"]
    named |= {5 + n: f"[{name}]" for n, name in enumerate(tools)} | {
        14: "[PREFIX]",
        16: "[SUFFIX]",
        19: "[TOOL_CONTENT]",
    }
    named |= {17: "[SYSTEM_PROMPT]", 18: "[/SYSTEM_PROMPT]", 34: "[TRANSCRIBE]"}
    special = [{"rank": n, "token_str": named.get(n, f"<SPECIAL_{n}>"), "is_control": True} for n in range(36)]
    letters = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)]
    spectrogram = {"num_mel_bins": MELS, "hop_length": 160, "window_size": 400}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_vocab_size": 292, "default_num_special_tokens": 36, "version": "v7"},
        "vocab": letters,
        "special_tokens": special,
        "audio": {
            "sampling_rate": 16000,
            "frame_rate": 12.5,
            "audio_encoding_config": spectrogram,
            "chunk_length_s": 30.0,
        },
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    tf.WhisperFeatureExtractor(MELS).save_pretrained(folder)
    tower = {
        "hidden_size": 8,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_mel_bins": MELS,
    }
    language_model = {**LLM, "vocab_size": 292, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 11}
    model = tf.VoxtralForConditionalGeneration(
        tf.VoxtralConfig(audio_config=tower, text_config=language_model, audio_token_id=24)
    )
    model.generation_config.suppress_tokens = [
        n for n in range(3, 292) if chr(max(0, n - 36)) not in string.ascii_lowercase + " "
    ]
    return model, None


FAMILIES = {
    "parakeet_ctc": _parakeet_ctc,
    "parakeet_tdt": lambda _: _transducer(tf.ParakeetForTDT, tf.ParakeetTDTConfig, "tdt", 5),
    "parakeet_rnnt": lambda _: _transducer(tf.ParakeetForRNNT, tf.ParakeetRNNTConfig, "rnnt", 0),
    "moonshine": _moonshine,
    "canary": _canary,
    "qwen3_asr": _qwen3_asr,
    "granite_speech": _granite_speech,
    "voxtral": _voxtral,
}
LIMIT = 6
"""Of a decoder's tokens, as each one's generation config has it."""


def save(family, folder, seed=None, only="", families=FAMILIES):
    """The family's base, or with a `seed` a fine-tune of it that changes the tensors with `only` in their names."""
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    model, processor = families[family](folder)
    _shake(model, 0, 0.3, "")
    if seed:
        _shake(model, seed, 0.1, only)
    if hasattr(model, "generation_config") and not family.startswith(("parakeet", "nemotron")):
        model.generation_config.update(min_new_tokens=3, max_new_tokens=LIMIT)
    model.save_pretrained(folder)
    if processor:
        processor.save_pretrained(folder)
    return folder


def _shake(model, seed, scale, only):
    """Biases are spared, since they would drown the audio, and a large embedding would make a token repeat itself."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if only in name and not name.endswith("bias"):
            gain = 0.2 if "embed_tokens" in name else 4 if "encoder_attn." in name or "tower.conv" in name else 1.5
            weight.data += scale * gain * torch.randn(weight.shape, generator=generator)


def load_stock(folder):
    """Transformers must find every weight that it expects, and no other."""
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(tf, name).from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()), report
    return model


@torch.inference_mode()
def stock_texts(folder, clips, language="en", model=None, prompt=None, **generation):
    processor, model = tf.AutoProcessor.from_pretrained(folder), model or load_stock(folder)
    family, texts = model.config.model_type, []
    for clip in clips:
        decoding = {"skip_special_tokens": True}
        if family == "canary":
            inputs = processor.apply_transcription_request(audio=clip, source_language=language)
        elif family == "qwen3_asr":
            inputs = processor.apply_transcription_request(audio=clip, language=language, prompt=prompt)
            decoding = {"return_format": "transcription_only"}
        elif family == "voxtral":
            inputs = processor.apply_transcription_request([clip], "voxtral", language, 16000, ["wav"])
        elif family == "granite_speech":
            chat = [{"role": "user", "content": f"<|audio|>{prompt or GRANITE_QUESTION}"}]
            text = processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            inputs = processor(text, clip, return_tensors="pt")
        else:
            inputs = processor(clip, sampling_rate=16000, return_tensors="pt")
        output = model.generate(**inputs, **generation)
        rows = getattr(output, "sequences", output)
        start = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
        texts.append(processor.decode(rows[0, start:], **decoding))
    return texts
