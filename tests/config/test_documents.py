import pickle
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evomerge import InputError, Recipe
from evomerge.config.documents import format_yaml, read_yaml
from evomerge.study.file import Study

RECIPE = """\
merge_method: ties
base_model: base.pt
modules:
  encoder:
    models:
      - model: fine/télé.pt
        parameters: {weight: [{filter: fc1, value: 0.5}, {value: 1}]}
"""
STUDY = """\
base_model: base
models:
  Fr: a
domains:
  Fr: {dev: dev.jsonl, weight: 2}
search:
  trials: 5
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    (folder / "fine").mkdir()
    for name in ("base.pt", "fine/télé.pt"):
        (folder / name).touch()
    return folder / "file.yaml"


def recipe(file, text, **saving):
    file.write_text(text, **{"encoding": "utf-8", **saving})
    return Recipe.load(file)


def study(file, text):
    file.write_text(text, encoding="utf-8")
    return Study.parse(read_yaml(file), file)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("merge_method: ties", "---\nMerge_Method: ties  # a note\n"),
        ("encoder", "Encoder"),
        ("base.pt\n", "base.pt\t# a note\n\t\n  \n"),
        ("- model", "- MODEL"),
        ("weight", "Weight"),
        ("0.5", "5e-1"),
        ("fine/", ".\\fine\\"),
        ("télé", unicodedata.normalize("NFD", "télé")),
    ],
)
@pytest.mark.parametrize("saving", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}, {"newline": "\r"}])
def test_a_recipe_reads_the_same_however_it_is_typed_and_saved(old, new, saving, file):
    assert recipe(file, RECIPE.replace(old, new), **saving) == recipe(file, RECIPE)


def test_a_study_s_keys_have_any_case_and_its_names_keep_theirs(file):
    shouted = study(file, STUDY.replace("domains", "Domains").replace("dev:", "DEV:").replace("trials", "Trials"))
    assert shouted == study(file, STUDY)
    assert list(shouted.models) == list(shouted.domains) == ["Fr"]


@given(
    st.builds(str.__add__, st.sampled_from(["0", "1", "-2", "+3", "0x1", "2024-01-0"]), st.text("019._e", max_size=3))
)
def test_text_that_looks_like_a_number_or_a_date_stays_as_written(file, text):
    read = study(file, STUDY.replace("Fr: a", f"{text}: {text}") + f"evaluator: {{command: [decode, {text}]}}")
    assert {name: parent.path for name, parent in read.models.items()} == {text: text}
    assert read.evaluator.command == ["decode", text]


def test_a_filter_that_looks_like_a_number_is_kept_through_saving_and_pickling(file):
    read = pickle.loads(pickle.dumps(recipe(file, RECIPE.replace("fc1", "10.").replace("0.5", "0.50"))))
    for one in (read, recipe(file, format_yaml(read.content()))):
        first, _, *_ = one.blocks()["encoder"].model_rules[0]["weight"]
        assert (first.filter, first.knots) == ("10.", (0.5,))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trials: 5", "trials: 5\n  Trials: 6", "line 8, search.Trials: this key is there twice"),
        ("search:\n  trials: 5", "Search:\n  Trials: many", "line 7, search.trials: .*integer"),
        ("weight: 2", "weight: 0,5", "line 5, domains.Fr.5: .*with a point"),
        ("weight: 2", "weight:2", "a space after the colon"),
        ("  trials", "\u00a0\u00a0trials", r"Line 7 .* column 1 \(U\+00A0, no-break space\)"),
        ("base_model: ", "base_model:\u00a0", "Line 1 .*no-break space"),
        ("trials: 5", "seed: \u22125", "minus sign"),
        ("base_model: base", "base_model: true", "expected text, not True. Put quotes"),
        ("  trials", "\ttrials", "line 7: .*Replace the tab"),
        ("base_model", "```yaml\nbase_model", "line 1: .*Remove the ``` lines"),
        ("base_model", "My study\n\nbase_model", "line 3: .*start a title or note with #"),
        ("search", "---\nsearch", "line 6: .*Remove the `---`"),
        (": base\n", ': "C:\\Users\\base"\n', "line 1: .*single quotes round a path"),
        ("5\n", "5\n\x1a", r"line 8: .*control character U\+001A"),
        ("5\n", "[0,3, 0,9]\n", "line 7: .*decimal comma"),
        (STUDY, "# nothing yet\n", "the file is empty"),
    ],
)
def test_a_refusal_names_its_cause(old, new, message, file):
    with pytest.raises(InputError, match=message):
        study(file, STUDY.replace(old, new))


@pytest.mark.parametrize(
    ("path", "message"),
    [('"fine\\télé.pt"', "Between double quotes a backslash"), ("“fine/télé.pt”", "left double quotation mark")],
)
def test_a_path_that_its_quotes_have_spoilt_says_so(path, message, file):
    with pytest.raises(InputError, match=f"line 6.*no file.*{message}"):
        recipe(file, RECIPE.replace("fine/télé.pt", path))


def test_a_file_in_another_encoding_is_refused(file):
    for encoding in ("cp1252", "utf-16"):
        with pytest.raises(InputError, match="Save it as UTF-8"):
            recipe(file, RECIPE, encoding=encoding)
