"""What needs no ESPnet. The tests with the real one are in tests/espnet."""

import shutil
import sys

import numpy as np
import pytest
import torch
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import evomerge
from evomerge import InputError
from evomerge.checkpoints.formats.espnet_config import format_config, read_config
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator

CONFIG = {
    "token_list": ["<blank>", "<unk>", "▁é", "08", "on", "<sos/eos>"],
    "token_type": "bpe",
    "bpemodel": "data/token_list/unigram.model",
    "frontend_conf": {"fs": "16k", "hop_length": 160},
    "normalize": "global_mvn",
    "normalize_conf": {"stats_file": "exp/stats/train/feats_stats.npz"},
    "encoder": "conformer",
    "encoder_conf": {"attention_heads": 2, "num_blocks": 2},
}
PIECES = b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02"


def save_experiment(folder, seed, **changes):
    torch.manual_seed(seed)
    layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2))
    for layer in layers:
        layer(torch.randn(3, 4))
    parts = {"encoder": nn.ModuleDict({"encoders": layers}), "decoder": nn.Linear(4, 6), "ctc": nn.Linear(4, 6)}
    state = {"normalize.mean": torch.randn(4), **nn.ModuleDict(parts).state_dict()}
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / "valid.acc.ave_2best.pth")
    torch.save({name: tensor * 2 for name, tensor in state.items()}, folder / "1epoch.pth")
    (folder / "valid.acc.ave.pth").symlink_to("valid.acc.ave_2best.pth")
    (folder / "config.yaml").write_bytes(format_config(CONFIG | changes))
    return state


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """A recipe's folder with the experiments `base`, `a` and `b`. The working directory is elsewhere."""
    folder = tmp_path / "récipe"
    for seed, name in enumerate(["base", "a", "b"]):
        save_experiment(folder / "exp" / name, seed)
    for file in (CONFIG["bpemodel"], CONFIG["normalize_conf"]["stats_file"]):
        (folder / file).parent.mkdir(parents=True)
    (folder / CONFIG["bpemodel"]).write_bytes(PIECES)
    np.savez(folder / CONFIG["normalize_conf"]["stats_file"], count=1, sum=np.ones(4), sum_square=np.ones(4))
    monkeypatch.chdir(tmp_path)
    return folder


def soup(recipe, out="out", **options):
    models = {"merge_method": "linear", "models": [f"{recipe}/exp/a", f"{recipe}/exp/b/valid.acc.ave.pth"]}
    modules = {part: {**models, "parameters": {"weight": 1}} for part in ("encoder", "decoder")}
    return evomerge.merge({"base_model": f"{recipe}/exp/base", "modules": modules}, out, **options)


def test_a_merge_is_a_folder_with_every_file_that_its_config_names(recipe):
    base, a, b = (torch.load(recipe / "exp" / name / "valid.acc.ave.pth") for name in ("base", "a", "b"))
    soup(recipe)
    out = soup(recipe, overwrite=True)
    shutil.rmtree(recipe)
    config = yaml.safe_load((out / "config.yaml").read_bytes())
    assert config == CONFIG | {"bpemodel": "bpe.model", "normalize_conf": {"stats_file": "feats_stats.npz"}}
    assert (out / "bpe.model").read_bytes() == PIECES
    assert np.load(out / "feats_stats.npz")["count"] == 1
    assert not (out / "config.json").exists()
    merged = torch.load(out / "model.pth")
    assert merged.keys() == base.keys()
    for name, tensor in merged.items():
        kept = name.startswith(("ctc.", "normalize.")) or "running_" in name or "num_batches" in name
        torch.testing.assert_close(tensor, base[name] if kept else (a[name] + b[name]) / 2)
    assert ModelLoader()("out").espnet.files()["bpe.model"] == out.absolute() / "bpe.model"


def test_files_are_found_when_exp_is_a_link_to_another_disk(recipe, tmp_path):
    shutil.move(recipe / "exp", tmp_path / "scratch")
    (recipe / "exp").symlink_to(tmp_path / "scratch")
    assert (soup(recipe) / "bpe.model").read_bytes() == PIECES


def test_a_missing_file_is_named_and_may_be_put_beside_the_config(recipe, tmp_path):
    shutil.move(recipe / CONFIG["bpemodel"], tmp_path / "kept")
    with pytest.raises(InputError, match=r"base/config.yaml: its bpemodel, 'data/token_list/unigram.model', is not"):
        soup(recipe)
    assert not (tmp_path / "out").exists()
    assert soup(recipe, "alone.pth").is_file()
    shutil.move(tmp_path / "kept", recipe / "exp/base/unigram.model")
    assert (soup(recipe) / "bpe.model").is_file()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"token_list": ["<blank>", "<unk>", "08", "▁é", "on", "<sos/eos>"]}, "as token 2 '08', but .* has '▁é'"),
        ({"token_list": CONFIG["token_list"][:-1]}, "a token list of length 5"),
        ({"frontend_conf": {"fs": 8000}}, "the sample rate 8000"),
        ({"frontend_conf": {"fs": 16000, "hop_length": 128}}, "frontend_conf.hop_length 128"),
        ({"encoder_conf": {"attention_heads": 4}}, "encoder_conf.attention_heads 4"),
    ],
)
def test_a_parent_whose_equal_shapes_mean_something_else_is_refused(recipe, changes, message):
    (recipe / "exp/b/config.yaml").write_bytes(format_config(CONFIG | changes))
    with pytest.raises(InputError, match=f"b/config.yaml has {message}"):
        soup(recipe)


def test_a_folder_is_not_written_with_a_config_that_describes_other_layers(recipe):
    source = {"sources": [{"model": f"{recipe}/exp/a", "layer_range": [0, 1]}]}
    shallow = {"base_model": f"{recipe}/exp/a", "merge_method": "passthrough", "slices": [source]}
    with pytest.raises(InputError, match=r"other layers or widths than .*config\.yaml describes"):
        evomerge.merge(shallow, "out")
    assert "encoder.encoders.1.0.weight" not in torch.load(evomerge.merge(shallow, "shallow.pth"))


def test_a_config_saved_on_windows_with_its_tokens_in_a_file_reads_the_same(recipe):
    (recipe / "data/tokens.txt").write_text("\n".join([*CONFIG["token_list"], ""]), "utf-8-sig", newline="\r\n")
    text = format_config(CONFIG | {"token_list": "data\\tokens.txt"}).decode()
    (recipe / "exp/a/config.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    assert ModelLoader()(f"{recipe}/exp/a").espnet.content == CONFIG


@given(st.lists(st.text(min_size=1, max_size=4), min_size=1, max_size=5))
@example(["08", "1e3", "0o7", "y", "no", "~", "=", "<<", "1:30", "\x85"])
def test_any_token_survives_reading_and_bundling(tmp_path_factory, tokens):
    path = tmp_path_factory.getbasetemp() / "config.yaml"
    path.write_text(yaml.safe_dump({"token_list": tokens}), encoding="utf-8")
    assert yaml.safe_load(read_config(path).bundle()["config.yaml"]) == {"token_list": tokens}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("token_list: [a\nencoder: conformer", "line 2: not valid YAML"),
        ("token_list: !!python/name:os.getcwd", "line 1: not valid YAML"),
        ("token_list: !!bool maybe", "not valid YAML"),
        ("token_list: &a [*a]", "line 1: the alias .a stands inside"),
        pytest.param("token_list: " + "[" * 100_000, "line 1: .*nest", id="deep"),
        ("token_list:\nencoder: conformer", "token_list is not a list of tokens"),
    ],
)
def test_a_damaged_config_is_named(recipe, text, message):
    (recipe / "exp/a/config.yaml").write_text(text)
    with pytest.raises(InputError, match=f"a/config.yaml.*{message}"):
        soup(recipe)


@pytest.mark.parametrize("key", ["bpemodel", "normalize_conf", "non_linguistic_symbols", "token_list"])
def test_a_config_cannot_get_an_unrelated_file_into_a_merge(recipe, tmp_path, key):
    (private := tmp_path / "notes.txt").write_text("not for publication\n")
    changes = {key: {"stats_file": str(private)} if key == "normalize_conf" else str(private)}
    (recipe / "exp/base/config.yaml").write_bytes(format_config(CONFIG | changes))
    with pytest.raises(InputError, match=f"its {key}.* names {private}, which is not"):
        soup(recipe)
    assert not (tmp_path / "out").exists()


def test_non_linguistic_symbols_are_bundled(recipe):
    (recipe / "data/nlsyms.txt").write_text(symbols := "<noise>\n[laughter]\n\non\n")
    (recipe / "exp/base/config.yaml").write_bytes(format_config(CONFIG | {"non_linguistic_symbols": "data/nlsyms.txt"}))
    assert (soup(recipe) / "nlsyms.txt").read_text() == symbols


def test_a_token_list_as_long_as_owsms_is_read(tmp_path):
    (path := tmp_path / "config.yaml").write_text("token_list:\n" + "".join(f"- t{n}\n" for n in range(50_002)))
    assert len(read_config(path).tokens) == 50_002


def test_another_toolkits_config_is_passed_over(recipe):
    (recipe / "exp/a/config.yaml").write_text("model: !new:speechbrain.Model\n")
    assert ModelLoader()(f"{recipe}/exp/a").espnet is None


def test_decoding_without_espnet_says_how_to_install_it(recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "espnet2", None)
    with pytest.raises(InputError, match=r"needs ESPnet.*\[espnet\]"):
        open_evaluator(ModelLoader()(f"{recipe}/exp/a"), EvaluatorOptions())


@pytest.mark.parametrize(
    "changes", [{"frontend": "s3prl"}, {"token_type": "hugging_face"}, {"token_type": "qwen2audio"}, {"input_size": 80}]
)
def test_a_model_that_would_download_or_needs_stored_features_is_left_to_a_command(recipe, changes):
    (recipe / "exp/a/config.yaml").write_bytes(format_config(CONFIG | changes))
    with pytest.raises(InputError, match=f"{next(iter(changes))}.*command"):
        open_evaluator(ModelLoader()(f"{recipe}/exp/a"), EvaluatorOptions())
