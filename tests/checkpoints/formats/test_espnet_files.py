import argparse
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import evomerge
from evomerge import InputError
from evomerge.checkpoints.formats import espnet_parts as espnet


def recogniser(seed, tokens=12, decoder=True):
    """With the parts of an ESPnet conformer: statistics, BatchNorm, tiny tensors and a shared embedding."""
    torch.manual_seed(seed)
    model = nn.ModuleDict({"normalize": nn.Linear(10, 10)})
    model["encoder"] = nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.Linear(16, 9), nn.Linear(9, 10))
    if decoder:
        model["decoder"] = nn.ModuleDict({"embed": nn.Embedding(tokens, 10), "output_layer": nn.Linear(10, tokens)})
        model["decoder"]["output_layer"].weight = model["decoder"]["embed"].weight
    model["ctc"] = nn.ModuleDict({"ctc_lo": nn.Linear(10, tokens)})
    for _ in range(seed + 1):
        model["encoder"](torch.randn(4, 10))
    return model


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.fixture
def states(tmp_path, monkeypatch):
    """Three checkpoints in the working directory, their splits, and `merged`, which holds A's encoder."""
    monkeypatch.chdir(tmp_path)
    states = {name: recogniser(seed).state_dict() for seed, name in enumerate(["base", "A", "B"])}
    for name, state in states.items():
        torch.save(state, f"{name}.pth")
        evomerge.espnet_split(f"{name}.pth", name)
    (tmp_path / "merged").mkdir()
    shutil.copyfile("A/encoder.safetensors", "merged/model.safetensors")
    return states


def test_each_tensor_goes_to_the_first_part_that_it_fits(states, tmp_path):
    parts = {file.name: set(load_file(file)) for file in (tmp_path / "base").iterdir()}
    assert parts == {
        "bn_stats.safetensors": {"encoder.1.running_mean", "encoder.1.running_var", "encoder.1.num_batches_tracked"},
        "small_tensors.safetensors": {"encoder.2.bias"},
        "encoder.safetensors": {f"encoder.{i}.weight" for i in range(4)} | {f"encoder.{i}.bias" for i in (0, 1, 3)},
        "decoder.safetensors": {"decoder.embed.weight", "decoder.output_layer.weight", "decoder.output_layer.bias"},
        "ctc.safetensors": {"ctc.ctc_lo.weight", "ctc.ctc_lo.bias"},
        "rest.safetensors": {"normalize.weight", "normalize.bias"},
    }


def test_the_whole_wmerge_workflow(states, tmp_path, cli):
    (tmp_path / "encoder.yaml").write_text("""\
merge_method: ties
base_model: base/encoder.safetensors
dtype: float32
parameters: {normalize: true, int8_mask: true}
models:
  - {model: A/encoder.safetensors, parameters: {density: 0.5, weight: 0.3}}
  - {model: B/encoder.safetensors, parameters: {density: 0.5, weight: 0.6}}
""")
    (tmp_path / "decoder.yaml").write_text("""\
merge_method: LERP
models:
  - {model: A/decoder.safetensors, parameters: {weight: 1}}
  - {model: B/decoder.safetensors, parameters: {weight: 3}}
""")
    assert cli("espnet", "split", "base.pth", "source", "--min-size", 10)[0] == 0
    assert cli("merge", "encoder.yaml", "out/enc")[0] == cli("merge", "decoder.yaml", "out/dec")[0] == 0
    flags = ["--encoder", "out/enc", "--source", "source", "--decoder", "out/dec"]
    assert cli("espnet", "rebuild", *flags, "--out", "new/merged.pth")[:2] == (0, "new/merged.pth\n")

    expected, weights = dict(states["base"]), torch.tensor([[0.3], [0.6]])
    for name in load_file("base/encoder.safetensors"):
        base = states["base"][name]
        deltas = torch.stack([(states[model][name] - base).flatten() for model in "AB"])
        kept = deltas.abs().topk(base.numel() // 2).indices
        deltas = torch.zeros_like(deltas).scatter(1, kept, deltas.gather(1, kept)) * weights
        agree = deltas * deltas.sum(0) > 0
        expected[name] = base + ((deltas * agree).sum(0) / (weights * agree).sum(0)).nan_to_num().view_as(base)
    for name in load_file("base/decoder.safetensors"):
        expected[name] = (states["A"][name] + 3 * states["B"][name]) / 4
    rebuilt = torch.load("new/merged.pth", weights_only=True)
    torch.testing.assert_close(dict(rebuilt), expected)
    recogniser(5).load_state_dict(rebuilt, strict=True)
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["merged.pth"]


def test_another_split_gives_its_decoder_and_nothing_else(states):
    evomerge.espnet_rebuild(encoder="merged", source="base", decoder_from="B", out="out.pth")
    encoder = load_file("A/encoder.safetensors")
    decoder = {name: tensor for name, tensor in states["B"].items() if name.startswith("decoder")}
    assert_same(torch.load("out.pth", weights_only=True), states["base"] | encoder | decoder)


def test_a_model_without_a_decoder_comes_back_as_it_was(states, tmp_path):
    torch.save(state := recogniser(1, decoder=False).half().state_dict(), "ctc.pth")
    parts = evomerge.espnet_split("ctc.pth", "A", min_size=0, overwrite=True)
    assert sorted((tmp_path / "A").iterdir()) == sorted(path.resolve() for path in parts.values())
    assert list(parts) == ["rest", "bn_stats", "ctc", "encoder"]
    evomerge.espnet_rebuild(encoder=parts["encoder"], source="A", out="out.pth")
    assert_same(torch.load("out.pth", weights_only=True), state)
    with pytest.raises(InputError, match="no decoder to replace"):
        evomerge.espnet_rebuild(encoder=parts["encoder"], source="A", decoder_from="B", out="other.pth")
    with pytest.raises(InputError, match=r"no decoder\.safetensors"):
        evomerge.espnet_rebuild(encoder="merged", source="B", decoder_from="A", out="other.pth")


def test_export_takes_the_weights_out_of_a_trainers_checkpoint(states, cli):
    model = recogniser(3)
    optimizer = torch.optim.Adam(model.parameters()).state_dict()
    content = {"model": model.state_dict(), "reporter": argparse.Namespace(epoch=3), "optimizers": [optimizer]}
    torch.save({**content, "schedulers": [None], "scaler": None}, "checkpoint.pth")
    assert cli("espnet", "export", "checkpoint.pth", "full.pt")[0] == 0
    assert_same(torch.load("full.pt", weights_only=True), model.state_dict())


def test_names_that_have_other_spellings_are_kept_through_a_sharded_merge(states, tmp_path):
    names = ["encoder.pos_conv_embed.conv.weight_g", "encoder.pos_conv_embed.conv.weight_v", "encoder.ln_post.weight"]
    torch.save(state := {name: torch.randn(64, 64) for name in [*names, "decoder.blocks.0.attn.key.weight"]}, "w.pth")
    parts = evomerge.espnet_split("w.pth", "w")
    recipe = {"merge_method": "linear", "models": [str(parts["encoder"])], "parameters": {"weight": 1}}
    evomerge.merge(recipe, "enc", max_shard_gib=20_000 / 2**30)
    assert len(list((tmp_path / "enc").glob("*.safetensors"))) == 3
    evomerge.espnet_rebuild(encoder="enc", source="w", out="out.pth")
    assert_same(torch.load("out.pth", weights_only=True), state)


def without_headers(folder):
    """As wmerge leaves it."""
    for file in folder.iterdir():
        save_file({name: tensor.clone() for name, tensor in load_file(file).items()}, file)


def test_a_split_by_wmerge_is_read_unless_two_files_hold_one_tensor(states, tmp_path):
    without_headers(tmp_path / "A")
    evomerge.espnet_rebuild(encoder="merged", source="A", out="out.pth")
    assert_same(torch.load("out.pth", weights_only=True), states["A"])
    save_file({"encoder.3.bias": torch.zeros(10)}, "A/small_tensors.safetensors")
    with pytest.raises(InputError, match=r"both hold encoder\.3\.bias"):
        evomerge.espnet_rebuild(encoder="merged", source="A", out="other.pth")


def other_vocabulary(folder):
    torch.save(recogniser(0, tokens=13).state_dict(), "wide.pth")
    evomerge.espnet_split("wide.pth", "wide")


@pytest.mark.parametrize(
    ("prepare", "changes", "message"),
    [
        (None, {"source": "bsae"}, "--source bsae: there is no such folder"),
        (None, {"source": "merged"}, "no encoder.safetensors"),
        (None, {"encoder": "A"}, "--encoder A: it has no model.safetensors"),
        (None, {"decoder": "merged"}, "has decoder.embed.weight and 2 more, but merged does not"),
        (None, {"decoder": "merged", "decoder_from": "A"}, "exclude each other"),
        (None, {"out": "folder"}, "End its name in .pth"),
        (other_vocabulary, {"decoder_from": "wide"}, r"is \(13, 10\) in wide/decoder.safetensors, but \(12, 10\)"),
        (lambda _: evomerge.espnet_split("B.pth", "B", min_size=11, overwrite=True), {"source": "B"}, "--min-size"),
        (lambda at: (at / "base/ctc.safetensors").unlink(), {}, "ctc.safetensors is missing"),
        (lambda _: shutil.copy("B/ctc.safetensors", "base"), {}, "ctc.safetensors is from another split"),
        (lambda at: (at / "base/rest.safetensors").write_bytes(b"cut"), {}, "rest.safetensors: not a readable"),
    ],
)
def test_parts_that_do_not_make_a_model_are_refused(states, tmp_path, prepare, changes, message):
    if prepare:
        prepare(tmp_path)
    before = set(tmp_path.iterdir())
    with pytest.raises(InputError, match=message):
        evomerge.espnet_rebuild(**{"encoder": "merged", "source": "base", "out": "out.pth", **changes})
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    "command",
    [
        "export A.pth B.pth",
        "export A.pth A.pth --overwrite",
        "export valid.acc.ave.pth A.pth --overwrite",
        "export A full.pt",
        "export absent.pth full.pt",
        "split A.pth B",
        "split A.pth B.pth --overwrite",
        "split A.pth . --overwrite",
        "split A.pth merged --overwrite",
        "split A/encoder.safetensors A --overwrite",
        "split A/ctc.safetensors new",
        "rebuild --encoder merged --source base --out A.pth",
        "rebuild --encoder merged --source base --out base/encoder.safetensors --overwrite",
    ],
)
def test_a_wrong_command_changes_no_file(states, tmp_path, cli, command):
    (tmp_path / "valid.acc.ave.pth").symlink_to("A.pth")
    before = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}
    status, _, error = cli("espnet", *command.split())
    assert (status, error[:7]) == (2, "error: ")
    assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before


def test_a_split_that_fails_half_way_leaves_the_old_one(states, tmp_path, monkeypatch):
    def fill_disk(part, out, **options):
        if out.path.stem == "encoder":
            raise OSError("No space left on device")
        write(part, out, **options)

    write, before = (
        espnet.write_scratch,
        {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")},
    )
    monkeypatch.setattr(espnet, "write_scratch", fill_disk)
    with pytest.raises(OSError, match="No space"):
        evomerge.espnet_split("A.pth", "B", overwrite=True)
    assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before


def test_decoders_with_other_token_lists_of_one_length_are_not_mixed(states, tmp_path):
    for name, letters in {"base": "abcdefghijkl", "A": "abcdefghijkl", "B": "bacdefghijkl"}.items():
        (tmp_path / "config.yaml").write_text(f"encoder: conformer\ntoken_list: [{', '.join(letters)}]\n")
        evomerge.espnet_split(f"{name}.pth", name, overwrite=True)
    soup = {"merge_method": "linear", "parameters": {"weight": 1}}
    with pytest.raises(InputError, match="another vocabulary"):
        evomerge.merge(soup | {"models": ["A/decoder.safetensors", "B/decoder.safetensors"]}, "decoder")
    with pytest.raises(InputError, match="another token list"):
        evomerge.espnet_rebuild(encoder="merged", source="base", decoder_from="B", out="out.pth")
    assert evomerge.merge(soup | {"models": ["A/encoder.safetensors", "B/encoder.safetensors"]}, "encoder").exists()
    assert evomerge.espnet_rebuild(encoder="merged", source="base", decoder_from="A", out="out.pth").exists()


def test_an_encoder_is_not_put_before_the_parts_of_an_unrelated_model(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["ours", "theirs"]):
        torch.manual_seed(seed)
        state = nn.ModuleDict({"encoder": nn.Linear(32, 32), "decoder": nn.Linear(32, 8)}).state_dict()
        torch.save(state, f"{name}.pth")
        evomerge.espnet_split(f"{name}.pth", name)
    encoder = "ours/encoder.safetensors"
    for others in ({"source": "theirs"}, {"source": "ours", "decoder_from": "theirs"}):
        with pytest.raises(InputError, match=r"does not descend from \S*theirs"):
            evomerge.espnet_rebuild(encoder=encoder, out="out.pth", **others)
    assert not (tmp_path / "out.pth").exists()
    assert cli("espnet", "rebuild", "--encoder", encoder, "--source", "theirs", "--out", "out.pth", "--force")[0] == 0
    assert evomerge.espnet_rebuild(encoder=encoder, source="ours", out="own.pth").exists()
