import pytest

from evomerge import InputError
from evomerge.config.documents import format_yaml
from evomerge.study.loaded import LoadedStudy
from tiny import save_clips


@pytest.fixture
def load(family, tmp_path):
    save_clips(tmp_path / "dev.jsonl", list("abcd"))
    study = {"base_model": f"{family}/base", "models": {name: f"{family}/{name}" for name in "ab"}}
    study["domains"] = {"a": {"dev": "dev.jsonl", "language": "fr"}}

    def load_with(**changes):
        (tmp_path / "study.yaml").write_text(format_yaml(study | changes))
        return LoadedStudy(tmp_path / "study.yaml", {})

    return load_with


def test_of_several_mistakes_the_one_that_is_cheapest_to_find_is_named(load):
    mistakes = {
        "evaluator": {"normalizer": "absent.py:clean"},
        "reference": "./absent",
        "space": {"kind": "absent"},
        "domains": {"a": {"dev": "absent.jsonl"}},
        "search": {"start_from": "absent.yaml"},
        "baselines": ["absent"],
    }
    for key in list(mistakes):
        with pytest.raises(InputError, match=rf"study\.yaml, line \d+, {key}\b"):
            load(**mistakes)
        del mistakes[key]


def test_the_base_is_the_first_baseline_and_an_outside_model_is_no_input_of_the_run(load, family):
    usual = load()
    chosen = load(baselines=["soup", {"other": f"{family}/c"}])
    assert list(usual.baseline_recipes) == ["base", "a", "b", "soup", "ties", "regmean"]
    assert list(chosen.baselines) == ["base", "soup", "other"]
    assert chosen.inputs() == usual.inputs()
