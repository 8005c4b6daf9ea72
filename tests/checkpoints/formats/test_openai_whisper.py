import pytest
import torch
from transformers import WhisperForConditionalGeneration

import evomerge
from evomerge import InputError
from evomerge.checkpoints.destination import Destination
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.writer import write_checkpoint
from tiny import save_fine_tune, save_whisper, weights

DIMS = {
    "n_mels": 80,
    "n_vocab": 51865,
    "n_audio_ctx": 1500,
    "n_audio_state": 16,
    "n_audio_head": 1,
    "n_audio_layer": 2,
    "n_text_ctx": 448,
    "n_text_state": 16,
    "n_text_head": 1,
    "n_text_layer": 2,
}
RENAMINGS = [
    ("model.", ""),
    ("layers", "blocks"),
    ("final_layer_norm", "mlp_ln"),
    ("_layer_norm", "_ln"),
    ("encoder.layer_norm", "encoder.ln_post"),
    ("decoder.layer_norm", "decoder.ln"),
    ("self_attn", "attn"),
    ("encoder_attn", "cross_attn"),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("out_proj", "out"),
    ("fc1", "mlp.0"),
    ("fc2", "mlp.2"),
    ("embed_tokens", "token_embedding"),
    ("embed_positions.weight", "positional_embedding"),
]


def as_openai(tensors):
    for old, new in RENAMINGS:
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def soup(out, *models):
    return evomerge.merge({"merge_method": "linear", "parameters": {"weight": 1}, "models": [*map(str, models)]}, out)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The folders `a` and `b`, and `a` again as an OpenAI file."""
    folder = tmp_path_factory.mktemp("openai")
    save_fine_tune(save_whisper(folder / "a", encoder_ffn_dim=64, decoder_ffn_dim=64), folder / "b", 1)
    torch.save({"dims": DIMS, "model_state_dict": as_openai(weights(folder / "a"))}, folder / "a.pt")
    return folder


@pytest.fixture(scope="module")
def mean(models):
    a, b = weights(models / "a"), weights(models / "b")
    return {name: (a[name] + b[name]) / 2 for name in a}


def test_an_openai_reference_gives_an_openai_file(models, mean, tmp_path):
    written = torch.load(soup(tmp_path / "out.pt", models / "a.pt", models / "b"), weights_only=True)
    assert written.keys() == {"dims", "model_state_dict"} and written["dims"] == DIMS
    torch.testing.assert_close(written["model_state_dict"], as_openai(mean))


def test_a_folder_is_written_as_an_openai_file_on_request(models, tmp_path):
    write_checkpoint(ModelLoader()(str(models / "a")), Destination(tmp_path / "out.pt", "openai"))
    torch.testing.assert_close(*(torch.load(p, weights_only=True) for p in (tmp_path / "out.pt", models / "a.pt")))


@pytest.mark.parametrize("order", [("a.pt", "b"), ("b", "a.pt")])
def test_a_folder_made_with_an_openai_file_computes_what_one_made_of_folders_does(models, tmp_path, order):
    outs = soup(tmp_path / "mixed", *(models / m for m in order)), soup(tmp_path / "plain", models / "a", models / "b")
    ours, expected = map(WhisperForConditionalGeneration.from_pretrained, outs)
    inputs = {"input_features": torch.randn(1, 80, 3000), "labels": torch.tensor([[50259, 50359, 7]])}
    torch.testing.assert_close(ours(**inputs).logits, expected(**inputs).logits)


def test_a_state_dict_without_dims_merges_with_a_whole_file_and_keeps_its_form(models, mean, tmp_path):
    torch.save(as_openai(weights(models / "b")), tmp_path / "b.pt")
    written = torch.load(soup(tmp_path / "out.pt", tmp_path / "b.pt", models / "a.pt"), weights_only=True)
    torch.testing.assert_close(written, as_openai(mean))


@pytest.mark.parametrize(
    ("change", "message"), [({"n_text_head": 2}, "decoder_attention_heads 2"), ({"n_mels": None}, "`dims` must give")]
)
def test_dims_are_checked(models, tmp_path, change, message):
    torch.save({"dims": DIMS | change, "model_state_dict": as_openai(weights(models / "a"))}, tmp_path / "other.pt")
    with pytest.raises(InputError, match=message):
        soup(tmp_path / "out", models / "b", tmp_path / "other.pt")


def test_what_openais_code_cannot_hold_is_refused(models, family, tmp_path):
    with pytest.raises(InputError, match="encoder_ffn_dim 64, but this one has 32"):
        write_checkpoint(ModelLoader()(str(family / "a")), Destination(tmp_path / "out.pt", "openai"))
    torch.save(weights(models / "b") | {"proj_out.weight": torch.zeros(51865, 16)}, tmp_path / "untied.pt")
    with pytest.raises(InputError, match=r"no place for proj_out\.weight"):
        soup(tmp_path / "out.pt", models / "a.pt", tmp_path / "untied.pt")
