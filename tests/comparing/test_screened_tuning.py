import pytest

import evomerge


@pytest.mark.slow
def test_whisper_s_trials_are_screened_and_only_the_rows_are_decoded_on_test(study, tmp_path):
    comparison = evomerge.compare(study, tmp_path, methods="task_arithmetic,ties", trials=3, workers=1)
    rows = {(one.name, one.kind): one for one in comparison.entrants}
    assert all(rows[name, "tuned"].dev <= rows[name, "default"].dev for name in ("task_arithmetic", "ties"))
    screened = {file.name.partition(".")[0] for file in (tmp_path / "screening").iterdir()}
    assert len(screened) == 1 + 2 * (1 + 3)  # The base, and each method's defaults and trials.
    tested = {f"utterances/{file.name}" for file in (tmp_path / "utterances").glob("*.test.jsonl")}
    assert tested == {one.utterances["test"] for one in comparison.entrants}
