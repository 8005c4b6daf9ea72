"""With tiny models that the real ESPnet trains and decodes. `make test-espnet` runs these."""

import json
import os
import shutil
import subprocess
import sys

import pytest

pytest.importorskip("espnet2", reason="it needs the environment of `make test-espnet`")

import jiwer
import soundfile
import torch
import yaml
from contract import EvaluatorContract, Subject

import evomerge
from evomerge import InputError, Recipe
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.evaluation.normalizers import plain
from evomerge.merging.engine import MergeEngine
from experiments.espnet.recipe import MODELS, decode, read_texts, train, train_language_model, write_tokens
from experiments.espnet.speech import write_set

WEIGHTS = "valid.loss.ave.pth"
SETS = {"a": "whistling", "b": "noisy"}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """For each task a base, such as exp/asr, and its fine-tunes exp/asr_a and exp/asr_b."""
    write_tokens(folder := tmp_path_factory.mktemp("récipe"))
    write_set(folder / "data/train", "clean", 320)
    for name, channel in SETS.items():
        write_set(folder / "data" / name, channel, 8)
    for task in MODELS:
        train(
            folder,
            task,
            task,
            ("train", "a"),
            max_epoch=6 if task == "s2t_ctc" else 10,
            batch_size=8,
            optim_conf={"lr": 0.003},
        )
        for name in SETS:
            train(folder, task, f"{task}_{name}", (name, name), task, max_epoch=4, optim_conf={"lr": 0.002})
    train_language_model(folder, "asr", "train")
    return folder


@pytest.fixture(scope="module")
def clips(recipe):
    return [soundfile.read(path, dtype="float32")[0] for path in read_texts(recipe / "data/a/wav.scp").values()]


def opened(model, **options):
    checkpoint = ModelLoader()(str(model))
    evaluator = open_evaluator(checkpoint, EvaluatorOptions(**options))
    evaluator.load(checkpoint)
    return evaluator


def heard(evaluator, clips, language=None):
    prepared = [evaluator.prepare(clip, language) for clip in clips]
    return [one.text for one in evaluator.transcribe(prepared, [()] * len(clips))]


def soup(base, models, out):
    entry = {"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(model) for model in models]}
    return evomerge.merge({"base_model": str(base), "modules": {"encoder": entry}}, out)


class TestContract(EvaluatorContract):
    @pytest.fixture(scope="class", params=[("asr", 2), ("s2t", 2), ("s2t_ctc", 1), ("s2t_ctc", 2)], ids=str)
    @classmethod
    def subject(cls, recipe, clips, request):
        task, beam_size = request.param
        languages = () if task == "asr" else ("en", "de")
        models = (recipe / f"exp/{task}_{name}" for name in SETS)
        return Subject(*models, EvaluatorOptions(beam_size=beam_size), *languages, clips=clips)


@pytest.mark.parametrize("task", MODELS)
def test_espnets_own_command_hears_the_same_in_a_merge_after_the_originals_are_gone(recipe, clips, task, tmp_path):
    copy = shutil.copytree(recipe, tmp_path / "copy", symlinks=True, ignore=shutil.ignore_patterns("audio"))
    out = soup(copy / "exp" / task, [copy / f"exp/{task}_{name}" for name in SETS], tmp_path / "out")
    shutil.rmtree(copy)
    options = {
        "asr": {"beam_size": 3, "ctc_weight": 0.4, "penalty": 0.5},
        "s2t": {"beam_size": 3, "ctc_weight": 0.0, "lang_sym": "<fra>"},
        "s2t_ctc": {"beam_size": 1, "lang_sym": "<eng>", "task_sym": "<st_eng>"},
    }[task]
    theirs = decode(task, out / "model.pth", out, recipe / "data/a/wav.scp", options)
    assert heard(opened(out, decoding=options), clips) == list(theirs.values())
    assert len(set(theirs.values())) > 1


@pytest.mark.parametrize("task", ["asr", "s2t_ctc"])
def test_a_search_with_regmean_exports_the_model_that_it_scored(recipe, task, tmp_path):
    decoding = {"beam_size": 2, "ctc_weight": 0.3} if task == "asr" else {"beam_size": 1, "lang_sym": "<eng>"}
    study = {
        "base_model": f"{recipe}/exp/{task}",
        "models": {name: f"{recipe}/exp/{task}_{name}/{WEIGHTS}" for name in SETS},
        "domains": {name: {"dev": f"{recipe}/data/{name}"} for name in SETS},
        "evaluator": {"decoding": decoding},
        "space": {"methods": ["regmean", "linear"]},
        "search": {"trials": 5, "workers": 1},
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    summary = evomerge.search(tmp_path / "study.yaml", run := tmp_path / "run")
    assert not summary.failures
    assert "regmean" in summary.baselines
    said = read_texts(recipe / "data/a/text")
    for model, within, result in [
        (run / "best/model.pth", run / "best", summary.best),
        (recipe / f"exp/{task}_a" / WEIGHTS, recipe, summary.baselines["a"]),
    ]:
        theirs = decode(task, model, within, recipe / "data/a/wav.scp", decoding)
        rows = map(json.loads, (run / result.dev.utterances).read_text().splitlines())
        judged = [row["id"] for row in rows if row["domain"] == "a"]
        assert 0 < len(judged) < len(said)
        rate = jiwer.wer([said[key] for key in judged], [plain(theirs[key]) for key in judged])
        assert rate == pytest.approx(result.dev.domains["a"])


def test_the_average_of_identical_conformers_is_that_conformer(recipe, tmp_path):
    """ESPnet's own averaging sums BatchNorm's counters."""
    copies = [shutil.copytree(recipe / "exp/asr", recipe / f"exp/copy{n}", symlinks=True) for n in range(3)]
    original = torch.load(copies[0] / WEIGHTS)
    assert any(name.endswith("num_batches_tracked") and count > 0 for name, count in original.items())
    for copy in copies[1:]:  # Files of other bytes, so that their tensors are not known to be equal.
        torch.save(dict(reversed(original.items())) if copy is copies[1] else dict(original), copy / WEIGHTS)
    recipe_of_copies = {"merge_method": "linear", "parameters": {"weight": 1}, "models": list(map(str, copies))}
    merged = torch.load(evomerge.merge(recipe_of_copies, tmp_path / "out") / "model.pth")
    torch.testing.assert_close(dict(merged), dict(original), rtol=0, atol=0)


def test_a_trainers_checkpoint_split_and_rebuilt_decodes_as_before(recipe, clips, tmp_path):
    experiment = recipe / "exp/asr_a"
    whole = evomerge.espnet_export(experiment / "checkpoint.pth", experiment / "whole.pth")
    parts = evomerge.espnet_split(experiment / "checkpoint.pth", tmp_path / "parts")
    assert parts.keys() >= {"encoder", "decoder", "ctc", "bn_stats", "rest"}
    rebuilt = evomerge.espnet_rebuild(encoder=parts["encoder"], source=tmp_path / "parts", out=experiment / "new.pth")
    state = torch.load(experiment / "checkpoint.pth", weights_only=False)["model"]
    for path in (whole, rebuilt):
        torch.testing.assert_close(dict(torch.load(path)), dict(state), rtol=0, atol=0)
    assert heard(opened(rebuilt, beam_size=1), clips) == heard(
        opened(experiment / "checkpoint.pth", beam_size=1), clips
    )


def test_only_a_change_before_the_decoder_runs_the_encoder_again(recipe, clips, tmp_path):
    evaluator, passes = opened(recipe / "exp/asr", beam_size=1), []
    evaluator._recogniser._model.encoder.register_forward_hook(lambda *_: passes.append(1))
    for number, (module, expected) in enumerate([("decoder", 8), ("decoder", 8), ("encoder", 16)]):
        entry = {"merge_method": "linear", "models": [f"{recipe}/exp/asr_{'ab'[number % 2]}"]}
        content = {"base_model": f"{recipe}/exp/asr", "modules": {module: {**entry, "parameters": {"weight": 1}}}}
        out = evomerge.merge(content, tmp_path / str(number))
        evaluator.load(MergeEngine(ModelLoader()).build(Recipe.parse(content)))
        assert heard(evaluator, clips) == heard(opened(out, beam_size=1), clips)
        assert len(passes) == expected


@pytest.mark.parametrize("task", MODELS)
def test_calibration_covers_the_layers_and_does_not_depend_on_the_beam(recipe, clips, task):
    evaluators = [opened(recipe / "exp" / task, beam_size=width) for width in (1, 3)]
    narrow, wide = (one.layer_inputs([one.prepare(clip, "en") for clip in clips[:2]]) for one in evaluators)
    torch.testing.assert_close(narrow, wide, rtol=0, atol=0)
    names = {name for group in narrow for name in group}
    assert "encoder.encoders.1.feed_forward.w_1.weight" in names
    assert ("decoder.decoders.0.src_attn.linear_k.weight" in names) == (task != "s2t_ctc")
    assert not any("ctc" in name or "conditioning" in name for name in names)


def test_a_language_model_is_used_as_espnet_uses_it_and_known_by_its_content(recipe, clips, tmp_path):
    model, lm = recipe / "exp/asr", recipe / "exp/asr_lm"
    options = {"beam_size": 2, "ctc_weight": 0.3, "lm_weight": 5.0, "lm_file": str(lm / WEIGHTS)}
    evaluator = opened(model, decoding=options)
    flags = {**options, "lm_train_config": lm / "config.yaml"}
    theirs = list(decode("asr", model / WEIGHTS, recipe, recipe / "data/a/wav.scp", flags).values())
    assert heard(evaluator, clips) == theirs != heard(opened(model, decoding=options | {"lm_weight": 0}), clips)

    options["lm_file"] = str(shutil.copytree(lm, tmp_path / "lm") / WEIGHTS)
    assert opened(model, decoding=options).fingerprint == evaluator.fingerprint
    torch.save({name: tensor * 2 for name, tensor in torch.load(lm / WEIGHTS).items()}, options["lm_file"])
    assert opened(model, decoding=options).fingerprint != evaluator.fingerprint


def test_a_language_is_named_by_any_of_its_codes(recipe, clips):
    evaluator = opened(recipe / "exp/s2t", decoding={"lang_sym": "fra"})
    symbols = [evaluator.prepare(clips[0], language).language for language in (None, "fr", "en-GB", "eng", "<eng>")]
    assert symbols == ["<fra>", "<fra>", "<eng>", "<eng>", "<eng>"]


@pytest.mark.parametrize(
    ("task", "decoding", "message"),
    [
        ("asr", {"ctc_wieght": 0.3}, "decoding.ctc_wieght: .* Did you mean 'ctc_weight'"),
        ("asr", {"lang_sym": "<eng>"}, "decoding.lang_sym: ESPnet's asr inference has no such option"),
        ("asr", {"ctc_weight": "0,3"}, "decoding.ctc_weight: .*number"),
        ("asr", {"ctc_weight": 30}, "from 0 to 1"),
        ("asr", {"dtype": "float16"}, "decoding.dtype cannot be set"),
        ("asr", {"lm_file": "exp/none.pth"}, "there is no file 'exp/none.pth'"),
        ("asr", {"lm_train_config": "exp/asr_lm/config.yaml"}, "Add `lm_file`"),
        ("asr", {"lm_file": f"exp/asr_a/{WEIGHTS}"}, "is no ESPnet language model"),
        ("s2t", {"lm_file": f"exp/asr_lm/{WEIGHTS}"}, "`lm_weight` is 0 by default"),
        ("s2t", {"lm_file": f"exp/asr_lm/{WEIGHTS}", "lm_weight": 0.3}, "another token list"),
        ("s2t", {"task_sym": "<st_deu>"}, "no token <st_deu>"),
        ("s2t_ctc", {"lm_weight": 0.3}, "no effect on greedy decoding"),
    ],
)
def test_a_wrong_option_is_refused_by_name(recipe, task, decoding, message):
    with pytest.raises(InputError, match=message):
        open_evaluator(ModelLoader()(f"{recipe}/exp/{task}"), EvaluatorOptions(decoding=decoding))


def test_weights_that_espnet_would_load_in_part_are_refused(recipe):
    state = torch.load(recipe / "exp/asr" / WEIGHTS)
    del state["decoder.output_layer.bias"]
    torch.save(state, recipe / "exp/asr/partial.pth")
    with pytest.raises(InputError, match=r"decoder\.output_layer\.bias is missing"):
        opened(recipe / "exp/asr/partial.pth")


def test_evaluate_prints_only_its_json_and_asks_for_no_host(recipe, tmp_path):
    program = """
import sys
def forbid(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        print("NETWORK", arguments, file=sys.stderr)
        raise OSError("no network")
sys.addaudithook(forbid)
from evomerge.cli.commands import main
main()
"""
    command = [sys.executable, "-c", program, "evaluate", recipe / "exp/s2t_ctc", recipe / "data/a", "--json"]
    done = subprocess.run(command, env=os.environ | {"HOME": str(tmp_path)}, capture_output=True, text=True, check=True)
    assert "NETWORK" not in done.stderr
    assert json.loads(done.stdout)["mean"] >= 0
