import numpy as np
import pytest

from evomerge import InputError
from evomerge.study.file import Study
from evomerge.study.pairing import pair
from evomerge.study.space import Continuous, SpaceOptions
from evomerge_search_spaces.layer_curves import LayerCurvesSpace


def paired(models, domains, **more):
    models = models if isinstance(models, dict) else {name: f"models/{name}" for name in models}
    domains = domains if isinstance(domains, dict) else {name: {} for name in domains}
    domains = {name: {"dev": f"{name}.jsonl", **own} for name, own in domains.items()}
    return pair(Study.parse({"base_model": "base", "models": models, "domains": domains, **more}))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fr", ["fr"]),
        ("FR", ["fr"]),
        ("whisper-tiny-fr", ["fr"]),
        ("whisper_fr_calls_v2", ["fr-calls"]),
        ("french-lora", ["fr"]),
        ("medical", ["medical-clean", "medical-noisy"]),
        ("fresh", []),
        ("whisper-fr-it", []),
        ("whisper-tiny-en", []),
    ],
)
def test_a_name_finds_its_domain_where_that_is_unambiguous(name, expected):
    domains = {own: {} for own in ("fr", "it", "fr-calls", "medical-clean", "medical-noisy")}
    domains["fr-calls"] = {"language": "br"}
    pairing = paired([name, "it"], {**domains, "en": {"weight": 0, "max_regression": 0.01}})
    assert pairing.domains[name] == expected
    assert pairing.kept == ([] if expected else [name])
    is_noted = f"{name} with {' and '.join(expected)}" in " ".join(pairing.notes)
    assert is_noted == (expected not in ([], [name]))


def test_a_parent_is_paired_by_its_calibration_audio_or_as_the_study_says():
    models = {"x": {"path": "x", "calibration": "fr.jsonl"}, "fr": {"path": "y", "domains": "it"}}
    assert paired(models, ["fr", "it"]).domains == {"x": ["fr"], "fr": ["it"]}
    with pytest.raises(InputError, match="unknown domain 'ti'"):
        paired({"x": {"path": "x", "domains": "ti"}}, ["it"])


def test_a_domain_is_found_by_the_language_in_its_name_and_by_a_path_that_is_spelt_otherwise():
    models = ["whisper-tiny-fr", "whisper-tiny-it", "whisper-cv-nl"]
    assert list(paired(models, ["cv-fr", "cv-it"]).domains.values()) == [["cv-fr"], ["cv-it"], []]
    assert paired({"x": {"path": "x", "calibration": "./fr.jsonl"}}, ["fr", "it"]).domains == {"x": ["fr"]}


def test_enough_dev_sets_do_not_speak_for_parents_whose_names_point_elsewhere():
    assert "legal-expert" in paired(["medical-expert", "legal-expert"], ["medical-calls", "medical-notes"]).kept
    models = {"base_model": "base", "models": {"fr": "x", "it": "y"}}
    domains = {"fr": {"test": "a"}, "it": {"test": "b"}, "nl": {"dev": "c"}, "de": {"dev": "d"}}
    assert pair(Study.parse({**models, "domains": domains})).kept == ["fr", "it"]


def test_parents_that_no_dev_set_speaks_for_are_kept_unless_the_study_says_otherwise():
    assert paired(["fr", "it", "nl"], ["nl"]).kept == ["fr", "it"]
    assert paired(["fr", "nl"], {"nl": {}, "fr": {"weight": 0, "max_regression": 0.1}}).kept == ["fr"]
    assert paired(["a", "b"], ["nl"]).kept == ["a", "b"]
    assert paired(["a", "b"], ["fr", "nl"]).kept == []
    assert "drops any that does not help" in paired(["a", "b"], ["fr", "nl"]).notes[0]
    assert paired(["a", "b"], ["fr", "nl"], keep=[]).notes == []
    assert paired(["a"], ["nl"]).kept == []
    assert paired(["fr", "it", "nl"], ["nl"], keep=[]).kept == []
    assert paired(["fr", "nl"], ["fr", "nl"], keep="fr").kept == ["fr"]
    with pytest.raises(InputError, match="unknown model 'de'"):
        paired(["fr"], ["fr"], keep=["de"])


@pytest.mark.parametrize("parents", [["fr", "nl"], ["fr", "it", "nl"]])
@pytest.mark.parametrize("calibrated", [["nl"], ["fr", "nl", "base"]])
def test_no_point_of_the_space_lets_another_parent_outweigh_a_kept_one(parents, calibrated):
    space = LayerCurvesSpace(SpaceOptions().keeping(["fr"]), parents, calibrated)
    generator = np.random.default_rng(0)

    def drawn(one):
        return (
            generator.choice([0, 1, generator.random()])
            if isinstance(one, Continuous)
            else generator.choice(one.choices)
        )

    points = [start.point for start in (*space.starts, *space.probes(space.starts[0].point))]
    points += [{one.name: drawn(one) for one in space.dimensions} for _ in range(60)]
    for point in points:
        for block in space.recipe(point).blocks().values():
            rules = dict(zip(block.models, block.model_rules, strict=True))
            assert "fr" in rules
            assert block.strategy.calibrated or "fr" not in calibrated
            assert "t" not in block.shared_rules or block.shared_rules["t"][0].knots == (0.5,)
            assert "lambda" not in block.shared_rules or min(block.shared_rules["lambda"][0].knots) >= 1
            for name in {"weight", "emphasis"} & rules["fr"].keys():
                others = [max(own[name][0].knots) for model, own in rules.items() if model != "base"]
                assert min(rules["fr"][name][0].knots) >= max(others) - 1e-4
