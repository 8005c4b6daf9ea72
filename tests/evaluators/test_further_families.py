"""Families that no line of evomerge names: one of each kind. They work by Transformers' conventions alone."""

import pytest
import torch
import transformers as tf
from general_models import CONFORMER, LAYERS, LLM, MELS, load_stock, tokenizer
from general_searches import search_and_deploy


def _lasr(_):
    text = tokenizer(["<unk>", "<pad>"], tf.ParakeetTokenizer, pad_token="<pad>")
    encoder = {**LAYERS, "num_mel_bins": MELS, "subsampling_conv_channels": 8, "conv_kernel_size": 4}
    config = tf.LasrCTCConfig(encoder_config=encoder, vocab_size=len(text), pad_token_id=1)
    return tf.LasrForCTC(config), tf.LasrProcessor(tf.LasrFeatureExtractor(MELS), text)


def _nemotron(_):
    text = tokenizer(["<unk>", "<pad>", "<blank>"], tf.ParakeetTokenizer, pad_token="<pad>")
    sizes = {"vocab_size": len(text), "decoder_hidden_size": 12, "num_decoder_layers": 1, "max_symbols_per_step": 2}
    config = tf.NemotronAsrStreamingConfig(encoder_config=CONFORMER, pad_token_id=1, blank_token_id=2, **sizes)
    model = tf.NemotronAsrStreamingForRNNT(config)
    model.generation_config = tf.GenerationConfig(decoder_start_token_id=2, pad_token_id=1)
    return model, tf.NemotronAsrStreamingProcessor(tf.NemotronAsrStreamingFeatureExtractor(MELS), text)


def _cohere(_):
    special = ["<unk>", "<|pnc|>", "<pad>", "<|endoftext|>", "<s>", "<|en|>"]
    text = tokenizer(special, pad_token="<pad>", eos_token="<|endoftext|>")
    config = tf.CohereAsrConfig(encoder_config=CONFORMER, vocab_size=len(text), **LAYERS)
    extractor = tf.CohereAsrFeatureExtractor(MELS, dither=0.0)
    return tf.CohereAsrForConditionalGeneration(config), tf.CohereAsrProcessor(extractor, text)


def _glm(_):
    text = tokenizer(["<unk>", "<|user|>", "<|end|>", "<|pad|>"], pad_token="<|end|>", eos_token="<|end|>")
    template = """<|user|>{% for part in messages[0].content %}\
{{ '<|pad|>' if part.type == 'audio' else part.text }}{% endfor %}<|end|>"""
    tower = {**LAYERS, "hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 1, "num_mel_bins": MELS}
    language_model = {**LLM, "vocab_size": len(text), "eos_token_id": 2, "pad_token_id": 2}
    config = tf.GlmAsrConfig(audio_config=tower, text_config=language_model, audio_token_id=3)
    extractor = tf.WhisperFeatureExtractor(MELS)
    return tf.GlmAsrForConditionalGeneration(config), tf.GlmAsrProcessor(extractor, text, template)


_FAMILIES = {"lasr_ctc": _lasr, "nemotron_asr_streaming": _nemotron, "cohere_asr": _cohere, "glmasr": _glm}


@torch.inference_mode()
def _stock_texts(folder, clips):
    processor, model, texts = tf.AutoProcessor.from_pretrained(folder), load_stock(folder), []
    for clip in clips:
        if (family := model.config.model_type) == "glmasr":
            inputs = processor.apply_transcription_request(clip)
            rows = model.generate(**inputs)[:, inputs["input_ids"].shape[1] :]
            texts += processor.decode(rows, skip_special_tokens=True, strip_prefix=True)
            continue
        language = {"language": "en"} if family == "cohere_asr" else {}
        output = model.generate(**processor(clip, sampling_rate=16000, return_tensors="pt", **language))
        texts += processor.decode(getattr(output, "sequences", output), skip_special_tokens=True)
    return texts


@pytest.mark.slow
@pytest.mark.parametrize("family", _FAMILIES)
def test_a_default_search_works_and_its_winner_scores_alike_in_transformers(family, tmp_path):
    search_and_deploy(family, tmp_path, _FAMILIES, _stock_texts)
