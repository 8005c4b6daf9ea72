"""The files of the guide to plug-ins are taken from the page itself, and run."""

import ast
import json
import re
import shlex
import shutil
import tomllib

import pytest
import soundfile
import torch
from contract import EvaluatorContract, Subject
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import MoonshineConfig, MoonshineForConditionalGeneration

import evomerge
from evomerge.study.loaded import LoadedStudy
from tiny import ROOT, merge_tensors, same_files, save_clips, save_fine_tune

PAGE = (ROOT / "docs" / "guides" / "plug-ins.md").read_text()
FILES = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
SOURCES = [name for name in FILES if name.endswith(".py")]
WORDS = [first + second for first in "bdfgklmn" for second in "aeiu"]
PARENTS = ("calls", "lectures")


def noises(folder, name):
    return [
        torch.tensor(soundfile.read(file, dtype="float32")[0])[None]
        for file in sorted(folder.glob(f"data/{name}-?.wav"))
    ]


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    """The page's files, with a random Moonshine and two fine-tunes, whose transcripts are the references."""
    folder = tmp_path_factory.mktemp("page")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": len(WORDS), "initializer_range": 0.5}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_num_hidden_layers": 1, f"{part}_num_attention_heads": 2}
    torch.manual_seed(0)
    base = folder / "models" / "base"
    MoonshineForConditionalGeneration(MoonshineConfig(**sizes)).save_pretrained(base)
    tokenizer = Tokenizer(WordLevel({word: id for id, word in enumerate(WORDS)}, "ba"))
    tokenizer.save(str(base / "tokenizer.json"))
    for seed, name in enumerate(PARENTS):
        parent = MoonshineForConditionalGeneration.from_pretrained(base).requires_grad_(False)
        for key, tensor in parent.named_parameters():
            if ".layers." in key and tensor.dim() == 2:
                tensor += 0.03 * torch.randn_like(tensor)
        parent.save_pretrained(base.with_name(name))
        save_clips(folder / "data" / f"{name}-train.jsonl", [""] * 16, seed + 10)
        manifest = save_clips(folder / "data" / f"{name}.jsonl", [""] * 4, seed)
        tokens = [parent.generate(clip, max_new_tokens=7)[0].tolist() for clip in noises(folder, name)]
        save_clips(manifest, tokenizer.decode_batch(tokens), seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evomerge.config.plugins._from_files", [])
        for name in SOURCES:
            evomerge.load_methods(folder / name)
        yield folder


def test_the_examples_import_only_public_names():
    assert len(SOURCES) == PAGE.count("```python") == 4
    for node in (node for name in SOURCES for node in ast.walk(ast.parse(FILES[name]))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("evomerge"):
            assert node.module == "evomerge"
            assert {alias.name for alias in node.names} <= set(evomerge.__all__)


def test_the_method_takes_the_largest_weighted_change(tmp_path):
    base, *models = ({"w": torch.tensor(row)} for row in ([1.0, 1.0], [9.0, 4.0], [2.0, -1.0]))
    assert merge_tensors(tmp_path, "largest", models, base, {"weight": [1, 2]})["w"].tolist() == [9, -3]


@torch.inference_mode()
def distance(folder, model, teacher):
    """Between their logits on the teacher's dev clips, to which nothing was fitted, along the teacher's transcripts."""
    ours, theirs = map(MoonshineForConditionalGeneration.from_pretrained, (model, folder / "models" / teacher))
    total = 0.0
    for clip in noises(folder, teacher):
        tokens = theirs.generate(clip, max_new_tokens=7)
        total += float(torch.dist(*(one(clip, decoder_input_ids=tokens).logits for one in (ours, theirs))))
    return total


def test_a_refit_brings_a_merge_nearer_to_its_teachers(folder, tmp_path):
    """The two domains sound alike, so a soup is hard to beat. This merge overshoots."""

    def merged(*teachers):
        models = [{"model": f"{folder}/models/{name}", "parameters": {"weight": 1}} for name in PARENTS]
        listed = [{"model": f"{folder}/models/{t}", "audio": f"{folder}/data/{t}-train.jsonl"} for t in teachers]
        recipe = {"merge_method": "task_arithmetic", "base_model": f"{folder}/models/base", "models": models}
        recipe["refit"] = {"teachers": listed} if teachers else None
        return evomerge.merge(recipe, tmp_path / f"by-{len(teachers)}")

    plain, of_calls, of_both = merged(), merged("calls"), merged(*PARENTS)
    assert distance(folder, of_calls, "calls") < distance(folder, plain, "calls") / 3
    assert sum(distance(folder, of_both, t) for t in PARENTS) < sum(distance(folder, plain, t) for t in PARENTS)


def test_the_pages_commands_search_with_all_four_and_rebuild_the_winner(folder, cli, monkeypatch):
    monkeypatch.chdir(folder)
    for line in re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1].splitlines():
        monkeypatch.setattr("evomerge.config.plugins._from_files", [])
        _, command, *arguments = shlex.split(line, comments=True)
        result = cli(command, *arguments, *["--trials", 6] * (command == "search"))
        assert result[0] == 0, result
    run = folder / "runs" / "study"
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["trials"], summary["failures"], summary["notes"]) == (6, [], [])
    assert "regmean" in summary["baselines"]
    assert any(finalist["refitted"] for finalist in summary["finalists"])
    assert same_files(folder / "rebuilt", run / "best")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.model, forward,", "self.model, lambda _, one: forward(self.model, one),", "reached no linear layer"),
        ("def layer_inputs", "def layer_input", "has no `layer_inputs`"),
        ("GramRecorder(self.model)", "GramRecorder(self.model.model)", "Record and run the whole model"),
        ("[Transcript(self.tok", "[str(self.tok", "one `Transcript(text)` for each clip"),
    ],
)
def test_a_newcomers_mistake_in_an_evaluator_is_named(old, new, message, folder, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("evomerge.config.plugins._from_files", [])
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("runs"))
    (copy / "evaluator.py").write_text(FILES["evaluator.py"].replace(old, new))
    _, out, err = cli("search", copy / "study.yaml", "--out", tmp_path / "run", "--trials", 1, "--pool", "local")
    assert message in " ".join((out + err).split())


def test_rays_workers_get_the_files(folder, tmp_path):
    summary = evomerge.search(folder / "study.yaml", tmp_path / "run", trials=3, workers=1, pool="ray")
    assert (summary.trials, summary.failures) == (3, [])


def test_the_package_needs_no_plug_in_files(folder, tmp_path, monkeypatch):
    """With the metadata that pip would take seconds to write."""
    (tmp_path / "my_merges").mkdir()
    for name in SOURCES:
        shutil.copy(folder / name, tmp_path / "my_merges")
    (package := tmp_path / "my_merges-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: my-merges\nVersion: 1.0\n")
    groups = tomllib.loads(FILES["pyproject.toml"])["project"]["entry-points"]
    entries = [f"[{group}]\n{name} = {target}\n" for group, own in groups.items() for name, target in own.items()]
    (package / "entry_points.txt").write_text("".join(entries))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("evomerge.config.plugins._from_files", [])
    monkeypatch.setattr("evomerge.strategies.registry._installed", {})
    (study := folder / "installed.yaml").write_text(FILES["study.yaml"].partition("\n")[2])
    loaded = LoadedStudy(study, {})
    kinds = type(loaded.space), type(loaded.evaluator), loaded.options.sampler_class
    assert [kind.__module__ for kind in kinds] == ["my_merges.space", "my_merges.evaluator", "my_merges.sampler"]


class TestMoonshine(EvaluatorContract):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, folder):
        base = folder / "models" / "base"
        return Subject(base, save_fine_tune(base, folder / "unlike", seed=3, scale=1.0))
