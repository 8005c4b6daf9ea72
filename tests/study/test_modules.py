"""What a study merges, and what its baselines are, for other models than Whisper."""

import jiwer
import pytest
import torch
import transformers
from ctc_models import LETTERS, make, save, save_spoken, shaken, stock_texts
from safetensors.torch import save_file

import evomerge
from evomerge import InputError
from evomerge.checkpoints.loader import ModelLoader
from evomerge.study.loaded import LoadedStudy
from evomerge.study.modules import Heads, default_modules
from evomerge.study.space import SpaceOptions
from tiny import weights

REORDERED = [*LETTERS[:5], *LETTERS[:4:-1]]


def reordered(model):
    """The same model, with its letters numbered as in REORDERED."""
    for weight in model.lm_head.parameters():
        weight.data = weight.data[[LETTERS.index(token) for token in REORDERED]]
    return model


def write_study(folder, base, a, b, more=""):
    (folder / "study.yaml").write_text(f"""\
base_model: {base}
models: {{a: {a}, b: {b}}}
domains:
  a: {{dev: {folder.parent}/a-dev.jsonl, test: {folder.parent}/a-test.jsonl}}
  b: {{dev: {folder.parent}/b-dev.jsonl{more}}}
evaluator: {{normalizer: none}}
""")
    return folder / "study.yaml"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A pre-trained base and a fine-tuned one, their descendants, and the data of `a` and `b`."""
    root = tmp_path_factory.mktemp("ctc")
    save(base := make("wav2vec2"), root / "base")
    base.wav2vec2.save_pretrained(root / "pre-trained")
    save(shaken(make("wav2vec2"), 1, 0.03), root / "a")
    save(shaken(make("wav2vec2"), 2, 0.03), root / "b")
    save(reordered(shaken(make("wav2vec2"), 2, 0.03)), root / "reordered", REORDERED)
    save(make("wav2vec2", vocab_size=34), root / "accents", [*LETTERS, "é", "ç"])
    for seed, name in enumerate(("a-dev", "b-dev")):
        save_spoken(root / f"{name}.jsonl", root / name[0], seed)
    save_spoken(root / "a-test.jsonl", root / "a", seed=2)
    return root


@pytest.fixture
def folder(root, tmp_path):
    (folder := root / tmp_path.name).mkdir()
    return folder


def loaded(folder, *names, more=""):
    return LoadedStudy(write_study(folder, *(folder.parent / name for name in names), more), {})


def modules(loaded):
    return {dimension.name.partition("/")[0] for dimension in loaded.space.dimensions}


def baseline(loaded, name):
    return loaded.engine.build(loaded.baseline_recipes[name])


def test_a_search_from_a_pre_trained_base_exports_what_it_scored(root, folder):
    study = write_study(folder, root / "pre-trained", root / "a", root / "reordered")
    summary = evomerge.search(study, folder / "run", trials=9, workers=1)
    assert not summary.failures
    assert summary.baselines["a"].dev.domains["a"] == summary.baselines["b"].dev.domains["b"] == 0
    assert summary.best.dev.mean <= min(summary.baselines[name].dev.mean for name in ("base", "soup"))
    assert any("has no CTC head" in note for note in summary.notes)

    clips = save_spoken(folder / "again.jsonl", root / "a", seed=2)
    wer = jiwer.wer(stock_texts(root / "a", clips), stock_texts(folder / "run" / "best", clips))
    assert summary.best.test.mean == pytest.approx(wer)
    rebuilt = evomerge.merge(folder / "run" / "best.yaml", folder / "rebuilt")
    torch.testing.assert_close(weights(rebuilt), weights(folder / "run" / "best"), rtol=0, atol=0)
    [calibrated] = evomerge.export(folder / "run", folder / "trials", trial=0)
    assert stock_texts(calibrated, clips)


def test_heads_with_the_same_letters_are_merged_in_any_order(folder):
    plain, permuted = (loaded(folder, "base", "a", name) for name in ("b", "reordered"))
    assert modules(plain) == modules(permuted) == {"encoder", "ctc"}
    assert plain.notes == permuted.notes
    assert not any("head" in note for note in plain.notes)
    heads = [baseline(one, "soup").read("lm_head.weight") for one in (plain, permuted)]
    parents = [weights(folder.parent / name)["lm_head.weight"] for name in "ab"]
    torch.testing.assert_close(heads, [sum(parents) / 2] * 2)


def test_heads_with_other_letters_are_not_merged_and_each_row_of_the_results_keeps_its_own(root, folder):
    study = loaded(folder, "base", "accents", "b")
    assert modules(study) == {"encoder"}
    assert "Only the encoder is merged" in study.notes[1]
    for name, owner in {"soup": "accents", "ties": "accents", "a": "accents", "b": "b", "base": "base"}.items():
        assert torch.equal(baseline(study, name).read("lm_head.weight"), weights(root / owner)["lm_head.weight"])
        assert baseline(study, name).companions()["vocab.json"] == root / owner / "vocab.json"


def test_adapters_that_each_fine_tune_began_at_random_are_not_merged(folder):
    make("w2v-bert", auto=transformers.AutoModel, add_adapter=False).save_pretrained(folder / "base")
    models = [make("w2v-bert", seed) for seed in (1, 2)]
    for seed, model in enumerate(models):
        model.base_model.load_state_dict(weights(folder / "base"), strict=False)
        shaken(model, seed)
    parents = [save(model, folder / str(seed)) for seed, model in enumerate(models)]
    study = loaded(folder, folder / "base", *parents)
    assert modules(study) == {"encoder"}
    own, soup = weights(parents[0]), baseline(study, "soup")
    kept = {name.split(".")[1] for name in own if "weight" in name and torch.equal(soup.read(name), own[name])}
    assert kept == {"adapter", "weight"}


@pytest.mark.parametrize("base", ["pre-trained", "base"])
def test_check_compares_the_encoders_and_takes_no_other_head_for_a_stranger(base, root, folder):
    diagnostics = evomerge.check(write_study(folder, root / base, root / "a", root / "reordered")).diagnostics
    assert diagnostics.tensors == len(weights(root / "pre-trained"))
    assert diagnostics.warnings() == []


def test_a_guard_needs_a_base_that_can_transcribe(folder):
    with pytest.raises(InputError, match=r"domains\.b\.max_regression: .* CTC head"):
        loaded(folder, "pre-trained", "a", "b", more=", max_regression: 0.01")


def test_a_parents_row_has_its_own_statistics_though_it_has_no_tokenizer(folder):
    base = save(make("wav2vec2-conformer"), folder / "base")
    for seed in (1, 2):
        model = shaken(make("wav2vec2-conformer"), seed)
        model.base_model.encoder.layers[0].conv_module.batch_norm.running_mean += seed
        model.save_pretrained(folder / str(seed))
    study = loaded(folder, base, folder / "1", folder / "2")
    name = "wav2vec2_conformer.encoder.layers.0.conv_module.batch_norm.running_mean"
    assert [float(baseline(study, row).read(name)[0]) for row in ("base", "a", "b", "soup")] == [0, 1, 2, 0]
    assert any(note.startswith("BatchNorm's running statistics") for note in study.notes)
    assert baseline(study, "b").companions()["vocab.json"] == base / "vocab.json"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("encoder.w decoder.w preprocessor.featurizer.fb", "encoder decoder"),
        ("encoder.w ctc.ctc_lo.weight", "encoder ctc"),
        ("encoder.w decoder.w joint.w", "encoder decoder joint"),
        ("encoder.w decoder.w bridge.w", "encoder decoder default"),
        ("trunk.w", "default"),
    ],
)
def test_a_model_is_searched_in_the_modules_that_it_has_and_in_the_rest(names, expected, tmp_path):
    save_file({name: torch.ones(2) for name in names.split()}, file := tmp_path / "model.safetensors")
    assert default_modules(ModelLoader()(str(file)), Heads(), 2) == SpaceOptions(modules=expected).modules
    (tmp_path / "config.json").write_text('{"model_type": "parakeet_tdt"}')
    assert default_modules(ModelLoader()(str(tmp_path)), Heads(), 2) == SpaceOptions(modules=expected).modules
