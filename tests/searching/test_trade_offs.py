"""Searches with several objectives, guards on groups, limits on the space, and starts from earlier work."""

from itertools import permutations

import pytest
import yaml

import evomerge
from evomerge import InputError
from evomerge.files import hash_file
from evomerge.searching.pareto import dominates
from evomerge.searching.trials import TrialLog
from evomerge.study.loaded import LoadedStudy
from sleepy import sleepy

GROUPS = {"target": ["d0", "d1"], "retained": {"domains": ["d2", "d3"], "max_regression": 0.0}}
AIMS = ["target", "retained"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    with sleepy(tmp_path_factory.mktemp("trade-offs")) as study:
        yield study


@pytest.fixture(scope="module")
def traded(study):
    file = study("traded", groups=GROUPS, search={"objectives": AIMS, "trials": 44, "workers": 1})
    return file, file.parent / "traded", evomerge.search(file, file.parent / "traded")


def trials_of(run):
    return TrialLog(run / "study.db").trials


def test_the_front_is_the_finalists_that_hold_the_guard_and_that_none_dominates(traded):
    _, run, summary = traded
    held = {f.trial: [f.dev.groups[aim] for aim in AIMS] for f in summary.finalists if not f.dev.broken_guards}
    beaten = {second for first, second in permutations(held, 2) if dominates(held[first], held[second])}
    assert sorted(held[f.trial] for f in summary.front) == sorted(
        map(list, {tuple(held[n]) for n in held.keys() - beaten})
    )
    assert len(summary.front) > 2
    assert summary.best.dev.mean == min(f.dev.mean for f in summary.front)
    assert "NSGA-II" in {trial.candidate.label for trial in trials_of(run)}
    rates = summary.best.test
    assert rates.groups["target"] == pytest.approx((rates.domains["d0"] + rates.domains["d1"]) / 2)


def test_a_trial_with_a_worse_mean_races_on_while_nothing_dominates_it(traded):
    outcomes = [trial.outcome for trial in trials_of(traded[1])]
    assert any(one.finished and one.lead < -2 and one.clearance > 0 for one in outcomes[1:])
    assert all(max(one.lead, one.clearance) < 0 for one in outcomes if not one.finished)


def test_the_front_is_exported(traded, tmp_path, cli):
    _, run, summary = traded
    assert cli("export", run, tmp_path / "front", "--pareto")[0] == 0
    assert {path.stem for path in (tmp_path / "front").iterdir()} == {f"trial-{f.trial}" for f in summary.front}
    last = tmp_path / "front" / f"trial-{summary.front[-1].trial}"
    rebuilt = evomerge.merge(last.with_suffix(".yaml"), tmp_path / "rebuilt")
    assert hash_file(rebuilt / "model.safetensors") == hash_file(last / "model.safetensors")
    assert cli("export", run, tmp_path / "both", "--pareto", "--top", 2)[0] == 2


@pytest.mark.slow
def test_an_extended_search_has_the_trials_of_an_unbroken_one_whatever_its_test_sets(traded, study, tmp_path):
    domains = {name: {**domain, "test": "test-0.jsonl"} for name, domain in study.domains.items()}
    domains["unseen"] = {"test": "test-1.jsonl", "language": "1"}
    file = study("other-tests", domains=domains, groups=GROUPS, search={"objectives": AIMS, "workers": 1})
    evomerge.search(file, tmp_path, trials=27)
    summary = evomerge.search(file, tmp_path, trials=44)
    assert [(t.point, t.outcome) for t in trials_of(tmp_path)] == [(t.point, t.outcome) for t in trials_of(traded[1])]
    assert (summary.out_of_domain, "unseen" in summary.baselines["base"].test.contrast.domains) == (["unseen"], True)


@pytest.mark.slow
def test_a_search_with_a_new_expert_starts_from_the_earlier_winner(study, tmp_path):
    three = study("three", models={f"m{n}": f"{n}.safetensors" for n in range(3)}, search={"trials": 24})
    earlier = evomerge.search(three, tmp_path / "three", workers=1)
    renamed = {f"expert{n}": f"{n}.safetensors" for n in range(4)}
    four = study("four", models=renamed, search={"start_from": str(tmp_path / "three"), "trials": 10})
    later = evomerge.search(four, tmp_path / "four", workers=1)
    [same] = [t for t in trials_of(tmp_path / "four") if t.candidate.label.endswith("three")]
    assert same.candidate.fingerprint == trials_of(tmp_path / "three")[earlier.best.trial].candidate.fingerprint
    assert any(t.candidate.label.endswith("with expert3") for t in trials_of(tmp_path / "four"))
    assert later.best.dev.mean <= earlier.best.dev.mean
    with pytest.raises(InputError, match="would replace it"):
        evomerge.search(four, tmp_path / "three")


def test_a_recipe_to_start_from_may_name_only_the_models_of_the_study(study):
    file = study("own", models={"a": "0.safetensors", "b": "1.safetensors"}, search={"start_from": "mine.yaml"})
    recipe = "merge_method: slerp\nbase_model: 0.safetensors\nmodels: [0.safetensors, {}]\nparameters: {{t: 0.3}}"
    (file.parent / "mine.yaml").write_text(recipe.format("1.safetensors"))
    [own] = [start.recipe for start in LoadedStudy(file, {}).starts if start.recipe]
    assert own.blocks()[None].sources == ("a", "b")
    (file.parent / "mine.yaml").write_text(recipe.format("2.safetensors"))
    with pytest.raises(InputError, match=r"2\.safetensors is none of the study's models"):
        LoadedStudy(file, {})


@pytest.mark.slow
@pytest.mark.parametrize("free", ["decoder/lambda: [0.7, 0.9]", "decoder/method: [linear, task_arithmetic]"])
def test_a_space_with_one_free_dimension_is_searched(free, study, tmp_path):
    fix = {"method": "task_arithmetic", "weight": 0.25, "lambda": 1}
    space = {"kind": "per_module", "fix": fix, "bounds": yaml.safe_load(free)}
    summary = evomerge.search(study("narrow", space=space), tmp_path, trials=21, workers=1)
    assert summary.complete
    assert not summary.failures


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"search": {"objectives": ["d0"]}}, "a trade-off needs two"),
        ({"search": {"objectives": ["d0", "targt"]}, "groups": GROUPS}, "unknown name 'targt'.*target"),
        ({"search": {"objectives": [["d0", "d1"], "d2"]}}, "top-level `groups`"),
        ({"search": {"sampler": "nsga2"}}, "it is for several `objectives`"),
        ({"space": {"fix": {"method": "linear", "weight": 1}}}, "nothing is left to search"),
        ({"groups": {"d0": ["d1"]}}, "a domain has this name"),
        ({"search": {"start_from": "nowhere"}}, "nowhere does not exist"),
    ],
)
def test_a_mistake_is_named(changes, message, study):
    with pytest.raises(InputError, match=message):
        LoadedStudy(study("wrong", **changes), {})


def test_a_domain_with_only_a_test_set_can_be_neither_an_objective_nor_in_a_group(study):
    domains = study.domains | {"unseen": {"test": "test-1.jsonl", "language": "1"}}
    for changes in ({"search": {"objectives": ["d0", "unseen"]}}, {"groups": {"all": ["d0", "unseen"]}}):
        with pytest.raises(InputError, match="test sets never steer a search"):
            LoadedStudy(study("wrong", domains=domains, **changes), {})
