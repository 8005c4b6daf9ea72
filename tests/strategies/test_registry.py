import pytest
import torch

import evomerge
from evomerge import InputError, RunError
from evomerge.checkpoints.loader import ModelLoader
from evomerge.merging.engine import MergeEngine
from evomerge.study.loaded import LoadedStudy
from sleepy import sleepy
from tiny import ROOT, edited, merge_tensors, record, same_files

MEDIAN = (ROOT / "tests" / "median_method.py").read_text()


@pytest.fixture(autouse=True)
def no_plugins(monkeypatch):
    monkeypatch.setattr("evomerge.config.plugins._from_files", [])
    monkeypatch.setattr("evomerge.strategies.registry._installed", {})
    monkeypatch.setattr("evomerge.strategies.registry._unloaded", set())


@pytest.fixture
def file(tmp_path):
    (tmp_path / "my_median.py").write_text(MEDIAN)
    return tmp_path / "my_median.py"


def median(folder):
    models = [{"w": torch.tensor([value])} for value in (1.0, 9.0, 2.0)]
    return merge_tensors(folder, "median", models, {"w": torch.zeros(1)})["w"].item()


def test_the_manuals_example_is_the_one_that_is_tested():
    assert MEDIAN.partition("\n\n")[2] in (ROOT / "docs" / "reference/methods.md").read_text()


def test_a_file_loads_reloads_and_unloads(file, tmp_path):
    assert [method.name for method in evomerge.load_methods(file)] == ["median"]
    assert median(tmp_path) == 2
    file.write_text(MEDIAN.replace("* scale", "* scale * 2"))
    evomerge.load_methods(file)
    assert median(tmp_path) == 4
    assert len({record(out)["plugins"]["median"] for out in tmp_path.glob("*/out")}) == 2
    evomerge.unload_method("median")
    with pytest.raises(InputError, match="unknown merge method 'median'"):
        median(tmp_path)
    with pytest.raises(InputError, match="built in"):
        evomerge.unload_method("ties")


def test_an_edit_to_what_a_method_imports_gives_other_weights_under_another_identity(file, family, monkeypatch):
    monkeypatch.syspath_prepend(file.parent)
    file.write_text("from my_gain import GAIN\n" + MEDIAN.replace("* scale", "* scale * GAIN"))
    models = {"base_model": str(family / "base"), "models": [str(family / name) for name in "abc"]}
    identities, sums = set(), set()
    for gain in (1, 10):
        file.with_name("my_gain.py").write_text(f"GAIN = {gain}")
        evomerge.load_methods(file)
        merged = MergeEngine(ModelLoader()).build(evomerge.Recipe.parse({"merge_method": "median", **models}))
        identities.add(merged.fingerprint)
        sums.add(merged.read("model.encoder.layers.0.fc1.weight").sum().item())
    assert (len(identities), len(sums)) == (2, 2)


def test_an_installed_method_is_found_and_a_broken_one_spoils_no_other(file, tmp_path, monkeypatch):
    (package := tmp_path / "mine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[evomerge.strategies]\nmedian = my_median:Median\nbroken = absent:X\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert median(tmp_path) == 2
    with pytest.raises(InputError, match="'broken' fails to load"):
        merge_tensors(tmp_path, "broken", [{"w": torch.ones(1)}])
    evomerge.unload_method("median")
    assert {"median", "broken", "ties"} & {method.name for method in evomerge.methods()} == {"ties"}
    evomerge.load_methods("median")
    assert median(tmp_path) == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch", "import absent", "line 3: the plug-in fails to load .*absent"),
        ("class Median", "clas Median", "SyntaxError.*line 8"),
        ('name = "median"', 'name = "ties"', "'ties' is taken"),
        ('name = "median"', "", "it has no plug-in"),
        ('"origin"', '"base"', "needs a `base_role`"),
        ("def merge", "def blend", "needs a method `merge"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(old, new, message, file):
    file.write_text(MEDIAN.replace(old, new))
    with pytest.raises(InputError, match=message):
        evomerge.load_methods(file)


def test_a_result_of_the_wrong_shape_writes_nothing(file, tmp_path):
    file.write_text(MEDIAN.replace("values * scale)", "values * scale)[None]"))
    evomerge.load_methods(file)
    with pytest.raises(RunError, match=r"median gave the shape \(1, 1\) for w"):
        median(tmp_path)
    assert not list(tmp_path.glob("*/out"))


def test_a_plugin_does_not_get_what_another_method_remembers_under_its_key(file, family):
    file.write_text(MEDIAN.replace("return parents", 'return parents.remember("variances", lambda: parents')[:-1] + ")")
    evomerge.load_methods(file)

    def merged(engine, method, **parameters):
        models = {"base_model": str(family / "base"), "models": [str(family / name) for name in "ab"]}
        recipe = evomerge.Recipe.parse({"merge_method": method, "parameters": parameters, **models})
        return engine.build(recipe).read("model.encoder.layers.0.fc1.weight")

    merged(searching := MergeEngine(ModelLoader(), memo_bytes=10**6), "sce", select_topk=0.5)
    assert torch.equal(merged(searching, "median"), merged(MergeEngine(ModelLoader()), "median"))


def test_a_resume_would_notice_an_edit_to_a_method_that_only_a_starting_recipe_has(file, study, tmp_path):
    (tmp_path / "own.yaml").write_text("{merge_method: median, base_model: base, models: [a, b]}")
    study = edited(study, tmp_path, "search: {", "plugins: my_median.py\nsearch: {start_from: own.yaml, ")
    before = LoadedStudy(study, {}).inputs()
    file.write_text(MEDIAN.replace("* scale", "* scale * 2"))
    after = LoadedStudy(study, {}).inputs()
    assert [key for key in after if after[key] != before[key]] == ["the code of the method median"]


@pytest.mark.slow
def test_a_studys_plugin_reaches_the_actors_beside_our_unusual_methods(file, tmp_path, cli):
    with sleepy(tmp_path) as save:
        space = {"methods": ["median", "boosted_tsv_m", "pcb", "karcher"]}
        study, run = save("own", plugins=file.name, space=space, baselines=[]), tmp_path / "run"
        summary = evomerge.search(study, run, trials=12, workers=1, pool="ray")
        assert (summary.trials, summary.failures) == (12, [])

        evomerge.unload_method("median")
        assert cli("export", run, tmp_path / "out", "--trial", 0)[0] == 2
        assert cli("export", run, tmp_path / "out", "--trial", 0, "--plugin", file)[0] == 0
        assert "merge_method: median" in (tmp_path / "out" / "trial-0.yaml").read_text()
        assert same_files(evomerge.merge(run / "best.yaml", tmp_path / "rebuilt"), run / "best")

        file.write_text(MEDIAN.replace("* scale", "* scale * 2"))
        with pytest.raises(InputError, match="the code of the method median"):
            evomerge.search(study, run, trials=12)
