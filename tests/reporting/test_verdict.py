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
        "On test the winner (30.0%) is NO BETTER than soup (30.0%).",
    ]


def test_a_guard_broken_on_test_is_flagged():
    result = summary(winner=(0.2, 0.45), soup=(0.3, 0.3), broken=["[red]en"])
    assert "On test the winner BREAKS the guard of [red]en." in verdict(result)
    dev, test = result_tables(result)
    assert (dev.title, dev.rows[-1]) == ("Dev CER, %", ["winner", "20.0", "20.0"])
    assert test.rows[-1] == ["winner", "45.0*", "45.0"]


def test_a_winner_that_is_a_baseline_is_not_passed_off_as_a_find():
    sentences = verdict(summary(winner=(0.2, 0.3), soup=(0.2, 0.3)))
    assert sentences[1] == "It is the same model as the baseline soup: the search found NO BETTER one."
    assert sentences[2] == "On dev the winner (20.0%) beats every other baseline; the nearest is base (40.0%)."
