"""The files of `CONTRIBUTING.md` are taken from the page itself, registered as its `pyproject.toml` says, and run."""

import ast
import os
import re
import tomllib

import pytest
import soundfile
import torch
from contract import EvaluatorContract, Subject
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import MoonshineConfig, MoonshineForConditionalGeneration

import evomerge
from evomerge import InputError
from evomerge.evaluation.evaluator import EvaluatorOptions
from evomerge.study.space import SpaceOptions
from tiny import ROOT, merge_tensors, same_files, save_clips, save_fine_tune, weights

PAGE = (ROOT / "CONTRIBUTING.md").read_text()
FILES = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
WORDS = [first + second for first in "bdfgklmn" for second in "aeiu"]


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    """The page's files, with the metadata that pip would take seconds to write. Workers find them too."""
    folder = tmp_path_factory.mktemp("page")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (package := folder / "my_merges-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: my-merges\nVersion: 1.0\n")
    groups = tomllib.loads(FILES["pyproject.toml"])["project"]["entry-points"]
    entries = [f"[{group}]\n{name} = {target}\n" for group, own in groups.items() for name, target in own.items()]
    (package / "entry_points.txt").write_text("".join(entries))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setattr("evomerge.strategies.registry._installed", {})
        yield folder


@pytest.fixture(scope="module")
def study(folder):
    """The references are what `equal_norms` of calls and lectures hears, in Transformers alone. Radio only harms."""
    models, tokenizer = folder / "models", Tokenizer(WordLevel({word: id for id, word in enumerate(WORDS)}, "ba"))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": len(WORDS), "initializer_range": 1.0}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_num_hidden_layers": 1, f"{part}_num_attention_heads": 2}
    torch.manual_seed(0)
    MoonshineForConditionalGeneration(MoonshineConfig(**sizes)).save_pretrained(models / "base")
    tokenizer.save(str(models / "base" / "tokenizer.json"))
    for seed, (name, scale) in enumerate({"calls": 0.2, "lectures": 1.0, "radio": 1.0}.items(), 1):
        save_fine_tune(models / "base", models / name, seed, scale)

    inputs = {"base_model": str(models / "base"), "models": [str(models / name) for name in ("calls", "lectures")]}
    ideal = MoonshineForConditionalGeneration.from_pretrained(
        evomerge.merge({"merge_method": "equal_norms", **inputs}, models / "ideal")
    )
    for seed, domain in enumerate(("calls", "lectures")):
        manifest = save_clips(folder / "data" / f"{domain}.jsonl", [""] * 4, seed)
        clips = [soundfile.read(file, dtype="float32")[0] for file in sorted(folder.glob(f"data/{domain}-*.wav"))]
        heard = [ideal.generate(torch.tensor(clip)[None], max_new_tokens=7)[0].tolist() for clip in clips]
        save_clips(manifest, tokenizer.decode_batch(heard), seed)
    return folder / "study.yaml"


def test_the_examples_import_only_public_names():
    sources = [text for name, text in FILES.items() if name.endswith(".py")]
    assert len(sources) == PAGE.count("```python") == 3
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("evomerge"):
            assert node.module == "evomerge"
            assert {alias.name for alias in node.names} <= set(evomerge.__all__)


def test_the_method_evens_out_a_long_and_a_short_task_vector(tmp_path):
    base, *models = ({"w": torch.tensor(row)} for row in ([1.0, 1.0], [9.0, 1.0], [1.0, 2.0], [1.0, 1.0]))
    merged = merge_tensors(tmp_path, "equal_norms", models, base, {"weight": [1, 2, 1]}, parameters={"lambda": 2})
    assert merged["w"].tolist() == [3, 5]


def test_the_space_has_a_recipe_for_every_point():
    from my_merges.space import Subsets

    space = Subsets(SpaceOptions.parse({"methods": ["ties", "linear"], "modules": ["decoder"]}), ["a", "b"], [])
    assert [start.point["method"] for start in space.starts] == ["ties", "linear"]
    for (a, b), models in {(0.5, 1): ["a", "b"], (0.9, 0.4): ["a"], (0.1, 0.2): ["b"], (0, 0): ["a"]}.items():
        [block] = space.recipe({"method": "linear", "use/a": a, "use/b": b}).blocks().values()
        assert (block.strategy.name, list(block.models)) == ("linear", models)


def test_a_search_with_all_three_leaves_out_the_harmful_parent(study, tmp_path):
    summary = evomerge.search(study, run := tmp_path / "run", trials=5, workers=1)
    assert (summary.trials, summary.failures) == (5, [])
    assert summary.best.dev.mean == 0 < min(baseline.dev.mean for baseline in summary.baselines.values())
    torch.testing.assert_close(weights(run / "best"), weights(study.parent / "models" / "ideal"), rtol=0, atol=0)
    assert same_files(evomerge.merge(run / "best.yaml", tmp_path / "rebuilt"), run / "best")


def test_the_evaluator_is_chosen_unasked_for_its_family(study, folder):
    assert evomerge.evaluate(folder / "models" / "ideal", folder / "data" / "calls.jsonl").mean == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("kind: subsets", "kind: subsets, fix: {method: linear}", "subsets has no use for `fix`"),
        (", lectures: models/lectures, radio: models/radio", "", "no subset of one model"),
        ("kind: moonshine", "kind: moonshine, beam_size: 2", "moonshine evaluator has no use for `beam_size`"),
        ("language: en", "language: fr", "only English"),
    ],
)
def test_what_the_plugins_cannot_do_is_refused(old, new, message, study, tmp_path):
    (changed := study.with_name("changed.yaml")).write_text(study.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        evomerge.search(changed, tmp_path / "run")


class TestMoonshine(EvaluatorContract):
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, study):
        models = study.parent / "models"
        return Subject(models / "base", models / "radio", EvaluatorOptions(max_new_tokens=4), "en", "fr")
