import json
import shutil
import subprocess
import sys

import pytest

import evomerge
from tiny import save_clips, save_whisper


def test_help_does_not_import_torch():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "evomerge", "--help"], capture_output=True, text=True
    )
    assert "search" in shown.stdout
    assert "torch" not in shown.stderr


def test_every_public_name_exists():
    assert [getattr(evomerge, name).__name__ for name in evomerge.__all__] == evomerge.__all__


def test_methods_lists_each_method_with_its_parameters(cli):
    status, out, _ = cli("methods")
    assert status == 0
    for word in ("linear or lerp", "slerp", "task_arithmetic", "dare_linear", "ties_dare", "regmean", "density"):
        assert word in out


def test_evaluate_prints_json_or_a_table(family, study, cli):
    data = study.parent / "f-dev.jsonl"
    options = ["--language", "fr", "--max-new-tokens", 5]
    status, out, _ = cli("evaluate", family / "a", data, *options, "--json")
    result = json.loads(out)
    assert status == 0
    assert result["domains"][str(data)].pop("words") > 0
    assert result["domains"][str(data)].pop("characters")["length"] > 0
    zeros = dict.fromkeys(["wer", "cer", "errors", "substitutions", "deletions", "insertions"], 0)
    assert result == {"mean": 0, "domains": {str(data): {**zeros, "utterances": 5, "metric": "wer"}}}
    wer = evomerge.evaluate(family / "b", data, language="fr", max_new_tokens=5).mean
    assert wer > 0
    assert f"{100 * wer:.1f}" in cli("evaluate", family / "b", data, *options)[1]


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("broken")
    save_whisper(folder / "wide", d_model=32)
    (folder / "empty.jsonl").touch()
    save_clips(folder / "silent.jsonl", ["", "..."])
    save_clips(folder / "damaged.jsonl", ["a", "b"])
    (folder / "damaged-1.wav").write_text("not audio")
    return folder


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("models:", "modles:", "line 2, modles: unknown key. Did you mean 'models'?"),
        ("weight: 2", "wieght: 2", "line 7, domains.it.wieght: unknown key. Did you mean 'weight'?"),
        ("weight: 2", "weight: -1", "line 7, domains.it.weight: Input should be greater than or equal to 0"),
        ("weight: 2", "max_regression: 1", "Write 0.01 for one point"),
        ("search:", "space: {methods: [dare-ties]}\nsearch:", "space.methods.0: unknown merge method 'dare-ties'. Did"),
        ("search:", "space: {modules: [encodr]}\nsearch:", "Did you mean 'encoder'?"),
        ("search:", "space: {modules: [ctc]}\nsearch:", "no tensor in the module 'ctc'"),
        ("language: it", "language: itallian", "line 7, domains.it.language: "),
        ("max_new_tokens: 5", "max_new_tokens: 448", "has room for 444"),
        ("max_new_tokens: 5", "normalizer: plian", "Did you mean 'plain'?"),
        ("search:", "baselines: [sopu]\nsearch:", "unknown baseline 'sopu'. Did you mean 'soup'?"),
        ("search:", "baselines: {joint: {broken}/wide}\nsearch:", "wide has d_model 32"),
        ("search:", "baselines: [winner]\nsearch:", "the name 'winner' is taken"),
        ("{data}/i-dev.jsonl", "{data}/i-dev-0.wav", "is audio, not a manifest"),
        ("{family}/b\n", "{path: {family}/b, calibration: {statistics: {data}/i-dev.jsonl}}\n", "as `audio`"),
        ("search:", "device: tpu\nsearch:", "device: Input should be 'auto', 'cpu' or 'cuda'"),
        ("{family}/b\n", "{path: {family}/b, calibration: gone.jsonl}\n", "there is no file 'gone.jsonl'"),
        ("{family}/b\n", "{path: {family}/b, calibration: {broken}/damaged.jsonl}\n", "damaged.jsonl, line 2: "),
        (
            "{family}/b\n",
            "{path: {family}/b, calibration: [{data}/i-dev.jsonl, {data}/i-test.jsonl]}\n",
            "in a test set",
        ),
        ("  b:", "  soup:", "Choose another"),
        ("{family}/b\n", "{family}/gone\n", "line 4, models.b: there is no file or folder"),
        ("{family}/b\n", "{family}/a\n", "the same model as 'a'"),
        ("{family}/b\n", "{broken}/wide\n", "wide has d_model 32"),
        ("i-dev.jsonl", "gone.jsonl", "gone.jsonl: No such file or directory. Check the path."),
        ("i-dev.jsonl", "i-test.jsonl", "domains.it.test: 5 of its 5 clips are in a dev set or"),
        ("{data}/i-dev.jsonl", "", "domains.it.dev: it has no value"),
        ("language: it", "language: auto", "Leave it out to have it detected"),
        ("{data}/i-dev.jsonl", "{broken}/empty.jsonl", "empty.jsonl: it lists no utterances"),
        (
            "{data}/f-dev.jsonl, test: {data}/f-test.jsonl, language: fr}\n  it: {dev: {data}/i-dev.jsonl",
            "{broken}/silent.jsonl}\n  it: {dev: {broken}/silent.jsonl",
            "every transcript is empty",
        ),
        ("language: it", "normalizer: 'gone.py:clean'", "line 7, domains.it.normalizer: "),
        ("max_new_tokens: 5", "decoding: {ctc_weight: 1}", "the whisper evaluator has no use for `decoding`"),
        ("{data}/i-test.jsonl", "{broken}/damaged.jsonl", "damaged.jsonl, line 2: "),
    ],
)
def test_bad_input_exits_2_with_one_message_and_writes_nothing(old, new, message, study, family, broken, tmp_path, cli):
    text = study.read_text().replace(str(family), "{family}").replace(str(study.parent), "{data}").replace(old, new)
    for name, folder in {"family": family, "data": study.parent, "broken": broken}.items():
        text = text.replace(f"{{{name}}}", str(folder))
    (tmp_path / "study.yaml").write_text(text)
    status, out, err = cli("search", tmp_path / "study.yaml", "--out", tmp_path / "run")
    [error] = [line for line in err.splitlines() if not line.startswith("checking")]
    assert (status, out) == (2, "")
    assert error.startswith(f"error: {tmp_path / 'study.yaml'}, line ")
    assert message in error
    assert not (tmp_path / "run").exists()


def test_a_search_does_not_replace_what_it_did_not_write(study, family, tmp_path, cli):
    shutil.copytree(family / "c", tmp_path / "best")
    status, _, err = cli("search", study, "--out", tmp_path)
    assert status == 2
    assert "is not part of a run" in err


def test_a_checkpoint_without_a_tokenizer_needs_a_reference(family, study, tmp_path, cli):
    bare = shutil.copytree(
        family / "a", tmp_path / "checkpoint-500", ignore=shutil.ignore_patterns("*token*", "vocab*")
    )
    command = ["evaluate", bare, study.parent / "f-dev.jsonl", "--language", "fr", "--max-new-tokens", 5, "--json"]
    status, _, err = cli(*command)
    assert (status, "has no tokenizer" in err) == (2, True)
    assert json.loads(cli(*command, "--reference", family / "base")[1])["mean"] == 0

    recipe = {"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(bare), str(family / "b")]}
    with pytest.raises(evomerge.InputError, match=f"Add `reference: {family / 'b'}`"):
        evomerge.merge(recipe, tmp_path / "out")
