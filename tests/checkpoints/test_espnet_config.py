"""What needs no ESPnet. The tests with the real one are in tests/espnet."""

import shutil
import sys

import pytest
import torch
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import evomerge
from evomerge import InputError
from evomerge.checkpoints.espnet_config import format_config, read_config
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
        (folder / file).write_text(file)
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
    assert (out / "bpe.model").read_text() == CONFIG["bpemodel"]
    assert (out / "feats_stats.npz").read_text() == CONFIG["normalize_conf"]["stats_file"]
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
    assert (soup(recipe) / "bpe.model").read_text() == CONFIG["bpemodel"]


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
        ("token_list:\nencoder: conformer", "token_list is not a list of tokens"),
    ],
)
def test_a_damaged_config_is_named(recipe, text, message):
    (recipe / "exp/a/config.yaml").write_text(text)
    with pytest.raises(InputError, match=f"a/config.yaml.*{message}"):
        soup(recipe)


def test_another_toolkits_config_is_passed_over(recipe):
    (recipe / "exp/a/config.yaml").write_text("model: !new:speechbrain.Model\n")
    assert ModelLoader()(f"{recipe}/exp/a").espnet is None


def test_decoding_without_espnet_says_how_to_install_it(recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "espnet2", None)
    with pytest.raises(InputError, match=r"needs ESPnet.*\[espnet\]"):
        open_evaluator(ModelLoader()(f"{recipe}/exp/a"), EvaluatorOptions())


@pytest.mark.parametrize("changes", [{"frontend": "s3prl"}, {"token_type": "hugging_face"}, {"input_size": 80}])
def test_a_model_that_would_download_or_needs_stored_features_is_left_to_a_command(recipe, changes):
    (recipe / "exp/a/config.yaml").write_bytes(format_config(CONFIG | changes))
    with pytest.raises(InputError, match=f"{next(iter(changes))}.*command"):
        open_evaluator(ModelLoader()(f"{recipe}/exp/a"), EvaluatorOptions())
