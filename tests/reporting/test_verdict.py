from evomerge import Summary
from evomerge.reporting.tables import result_tables
from evomerge.reporting.verdict import verdict


def summary(winner, soup, broken=()):
    def model(dev, test, broken=(), trial=None):
        def split(rate, guards):
            return {"mean": rate, "domains": {"[red]en": rate}, "broken_guards": guards, "utterances": f"{dev}"}

        return {"trial": trial, "dev": split(dev, []), "test": split(test, broken)}

    return Summary(
        complete=True,
        trials=9,
        seconds=1,
        metrics={"[red]en": "cer"},
        parents=[],
        best=model(*winner, broken, trial=4),
        baselines={"base": model(0.4, 0.4), "soup": model(*soup)},
        best_parents={},
        finalists=[],
        failures=[],
    )


def test_a_win_on_dev_that_does_not_carry_to_test_is_said_plainly():
    assert verdict(summary(winner=(0.2, 0.3), soup=(0.25, 0.3)))[1:] == [
        "On dev the winner (20.0%) beats every baseline; the nearest is soup (25.0%).",
        "On test the winner (30.0%) is no better than soup (30.0%).",
    ]


def test_a_guard_broken_on_test_is_flagged():
    result = summary(winner=(0.2, 0.45), soup=(0.3, 0.3), broken=["[red]en"])
    assert "On test the winner breaks the guard of [red]en." in verdict(result)
    dev, test = result_tables(result).values()
    assert (dev.title, dev.rows[-1]) == ("Dev CER, %", ["winner", "20.0", "20.0", "", "", ""])
    assert test.rows[-1] == ["winner", "45.0*", "45.0", "", "", ""]


def test_a_winner_that_is_a_baseline_is_not_passed_off_as_a_find():
    sentences = verdict(summary(winner=(0.2, 0.3), soup=(0.2, 0.3)))
    assert sentences[1] == "It is the same model as the baseline soup: the search found no better one."
    assert sentences[2] == "On dev the winner (20.0%) beats every other baseline; the nearest is base (40.0%)."


def with_statistics(soup, base_on_noise):
    def contrast(mean, on_noise=(0, 0)):
        def change(low, high):
            return {"mean": (low + high) / 2, "interval": (low, high)}

        return {"mean": change(*mean), "domains": {"[red]en": change(*mean), "noise": change(*on_noise)}}

    content = summary(winner=(0.2, 0.25), soup=(0.3, 0.26)).model_dump()
    content["best"]["drop"], content["baselines"]["base"]["drop"] = 0.05, -0.01
    content["baselines"]["base"]["test"]["contrast"] = contrast((-0.2, -0.1), base_on_noise)
    content["baselines"]["soup"]["test"]["contrast"] = contrast(soup)
    size = {"utterances": 90, "length": 2999, "resampled": "speakers", "units": 21}
    sizes = {
        "dev": {"[red]en": size},
        "test": {"[red]en": size, "noise": size | {"resampled": "utterances", "units": 90}},
    }
    return Summary(
        **content | {"sizes": sizes, "out_of_domain": ["noise"], "metrics": {"[red]en": "cer", "noise": "wer"}}
    )


def test_noise_forgetting_the_drop_and_a_small_dev_set_are_said_in_words():
    result = with_statistics(soup=(-0.03, 0.01), base_on_noise=(0.01, 0.03))
    assert verdict(result)[3:] == [
        "On test its difference from soup (-1.0 [-3.0, +1.0]) is within noise.",
        "Out of domain, on noise, it differs from the base by +2.0 [+1.0, +3.0]: it has forgotten some.",
        "From dev to test the winner's mean changes by +5.0 points, and the base's by -1.0.",
        "Dev is too small to tell merges a point apart in [red]en (2,999 characters). More would give a surer winner.",
    ]
    table = result_tables(result)["differences"]
    assert table.header == ["baseline", "[red]en", "noise (out of domain)", "mean"]
    assert table.note.endswith("21 speakers of [red]en, 90 utterances of noise.")
    assert "On test each of those leads is beyond noise." in verdict(with_statistics((-0.03, -0.001), (0, 0)))
    assert "On test it is worse, beyond noise, than soup." in verdict(with_statistics((0.001, 0.03), (0, 0)))


def test_a_loss_in_a_domain_that_steers_the_search_is_named_too():
    content = with_statistics((-0.03, 0.01), (0, 0)).model_dump()
    base, loss = content["baselines"]["base"], {"mean": 0.3, "interval": (0.2, 0.4)}
    base["dev"]["contrast"] = {"mean": None, "domains": {"[red]en": loss, "untested": loss}}
    base["test"]["contrast"]["groups"] = {"kept": loss}
    assert [sentence for sentence in verdict(Summary(**content)) if "forgotten" in sentence] == [
        f"It has forgotten some: on {split} it is worse than the base, beyond noise, in {name} (+30.0 [+20.0, +40.0])."
        for split, name in (("test", "kept"), ("dev", "untested"))
    ]


def test_an_unknown_interval_is_not_called_noise():
    content = with_statistics((0.1, 0.3), (0, 0)).model_dump()
    content["baselines"]["soup"]["test"]["contrast"]["mean"]["interval"] = None
    text = " ".join(verdict(Summary(**content)))
    assert ("not known" in text, "is within noise" in text) == (True, False)
