import csv
import shutil
import signal

import pytest

import evomerge
from evomerge import InputError
from evomerge.comparing.table import columns_of
from evomerge.study.file import Study
from sleepy import sleepy

METHODS = "linear,task_arithmetic,ties,tsv_m"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    with sleepy(tmp_path_factory.mktemp("compare")) as study:
        d0, d1, d2, d3 = study.domains.values()
        domains = {"d0": d0, "d1": d1, "kept": d2 | {"weight": 0}, "unseen": {"test": d3["test"], "language": "3"}}
        models = {"m0": "0.safetensors", "m1": "1.safetensors"}
        yield study("study", models=models, domains=domains, baselines=["m0"], search={"workers": 1})


@pytest.fixture(scope="module")
def compared(study):
    return evomerge.compare(study, study.parent / "out", methods=METHODS, trials=4)


def test_each_method_has_a_row_at_its_defaults_and_one_tuned(compared):
    assert compared.columns == {"in-domain": ["d0", "d1"], "out-of-domain": ["unseen"], "retained": ["kept"]}
    rows = {(one.name, one.kind): one for one in compared.entrants}
    methods = [(name, kind) for name in METHODS.split(",") for kind in ("default", "tuned")]
    assert list(rows) == [("base", "baseline"), ("m0", "baseline"), *methods]
    gains = [rows[name, "default"].dev - rows[name, "tuned"].dev for name in METHODS.split(",")]
    assert min(gains) >= 0 < max(gains)
    for one in compared.entrants:
        estimate = one.columns["in-domain"]
        assert estimate.mean == pytest.approx((one.domains["d0"] + one.domains["d1"]) / 2)
        assert estimate.interval[0] < estimate.mean < estimate.interval[1]
    assert min(one.columns["in-domain"].behind.mean for one in compared.entrants) == 0
    assert rows["base", "baseline"].columns["in-domain"].behind.sign == 1


def test_a_saved_recipe_gives_the_rate_in_the_table(compared, study, tmp_path):
    tuned = next(one for one in compared.entrants if (one.name, one.kind) == ("ties", "tuned"))
    model = evomerge.merge(study.parent / "out" / tuned.recipe, tmp_path / "model")
    again = study.with_name("again.yaml")
    again.write_text(study.read_text().replace("- m0", f"- again: {model / 'model.safetensors'}"))
    rows = evomerge.compare(again, tmp_path / "out", methods="linear", trials=0).entrants
    assert [one.kind for one in rows] == ["baseline", "baseline", "default"]
    assert (rows[1].name, rows[1].domains) == ("again", tuned.domains)


def test_an_interrupted_comparison_resumes_and_a_finished_one_decodes_nothing(
    compared, study, tmp_path, cli, monkeypatch
):
    def stop(activity):
        if activity.startswith("tuning on dev: 5"):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    with pytest.raises(evomerge.SearchInterrupted):
        evomerge.compare(study, tmp_path, methods=METHODS, trials=4, on_progress=stop)
    assert evomerge.compare(study, tmp_path, methods=METHODS, trials=4) == compared

    batches = (study.parent / "sleeps").read_text()
    status, out, _ = cli("compare", study, "--out", tmp_path, "--methods", METHODS, "--trials", 4)
    assert (status, "ties, tuned" in out, (study.parent / "sleeps").read_text()) == (0, True, batches)
    with (tmp_path / "tables" / "comparison.csv").open(encoding="utf-8-sig") as file:
        base = next(csv.DictReader(file))
    assert float(base["retained high"]) == round(100 * compared.entrants[0].columns["retained"].interval[1], 1)


def test_a_search_and_a_comparison_keep_to_their_own_folders(compared, study):
    with pytest.raises(InputError, match="compar"):
        evomerge.search(study, study.parent / "out")
    with pytest.raises(InputError, match="compar"):
        evomerge.report(study.parent / "out")


def test_a_folder_with_recipes_of_its_own_is_refused_before_any_work(study, tmp_path):
    (tmp_path / "recipes").mkdir()
    with pytest.raises(InputError, match="recipes exists"):
        evomerge.compare(study, tmp_path, methods="ties", trials=0)


def test_fewer_methods_leave_no_stale_recipe_and_lose_no_edit(compared, study, tmp_path):
    recipes = shutil.copytree(study.parent / "out", tmp_path / "out") / "recipes"
    for name in ("ties.yaml", "linear.yaml", "notes.txt"):
        (recipes / name).write_text(name)
    evomerge.compare(study, recipes.parent, methods="ties", trials=0)
    assert evomerge.Recipe.load(recipes / "ties.yaml").pins.device == "cpu"
    assert {file.name: file.read_text() for file in recipes.iterdir() if file.name != "ties.yaml"} == {
        "ties.earlier-1.yaml": "ties.yaml",
        "linear.earlier-1.yaml": "linear.yaml",
        "notes.txt": "notes.txt",
    }


def test_an_unknown_method_is_refused_before_any_work(study, tmp_path):
    with pytest.raises(InputError, match="tsv_m"):
        evomerge.compare(study, tmp_path / "out", methods="tsvm")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("guarded", "groups", "targets"),
    [
        ("a b c", {}, ["a"]),
        ("c", {}, ["a", "b"]),
        ("", {"Retained": ["b", "c"]}, ["a"]),
        ("a b c", {"target": ["b", "c"]}, ["b", "c"]),
    ],
)
def test_which_domains_are_in_domain(guarded, groups, targets):
    domains = {name: {"dev": "set"} | ({"max_regression": 0} if name in guarded else {}) for name in "abc"}
    columns = columns_of(Study.parse({"base_model": "x", "models": {"a": "y"}, "domains": domains, "groups": groups}))
    assert columns == {"in-domain": targets, "retained": [name for name in "abc" if name not in targets]}
