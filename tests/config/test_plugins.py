import pickle
import subprocess
import sys

import pytest

import evomerge
from evomerge import InputError
from evomerge.config.plugins import EVALUATORS, SEARCH_SPACES, load_plugin, loaded_files, plugin_names
from evomerge.study.loaded import LoadedStudy
from tiny import edited, save_clips

SOURCE = """
from evomerge import Continuous, Evaluator, Recipe, SearchSpace, Start, Transcript


class Parrot(Evaluator):
    name = "parrot"
    sample_rate = 16000
    longest_clip = 30
    batch_size = 4
    fingerprint = "1"

    def prepare(self, audio, language):
        return None

    def load(self, candidate):
        pass

    def transcribe(self, prepared, drafts):
        return [Transcript("hello there") for _ in prepared]


class Pair(SearchSpace):
    name = "pair"
    calibrates = False
    dimensions = [Continuous("t")]
    starts = [Start("half", {"t": 0.5})]

    def recipe(self, point):
        return Recipe.parse({"merge_method": "slerp", "base_model": "a", "models": ["b"], "parameters": dict(point)})
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("evomerge.config.plugins._from_files", [])
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


@pytest.fixture
def own_study(file, study, tmp_path):
    own = edited(study, tmp_path, "search:", "plugins: mine.py\nspace: {kind: pair}\nsearch:")
    lines = [line for line in own.read_text().splitlines() if not line.startswith("evaluator")]
    own.write_text("\n".join([*lines, "evaluator: {kind: parrot}"]))
    return own


def test_a_study_finds_the_space_and_the_evaluator_of_its_file(own_study):
    loaded = LoadedStudy(own_study, {})
    assert (type(loaded.space).__name__, type(loaded.evaluator).__name__) == ("Pair", "Parrot")
    assert "parrot" not in plugin_names(SEARCH_SPACES)


def test_an_edit_changes_the_inputs_of_a_run(own_study, file):
    before = LoadedStudy(own_study, {}).inputs()
    file.write_text(SOURCE.replace("hello", "goodbye"))
    after = LoadedStudy(own_study, {}).inputs()
    assert {key for key in after if after[key] != before[key]} == {"code of the space", "code of the evaluator"}


def test_evaluate_loads_the_files_of_the_study_that_it_is_given(own_study, family, tmp_path):
    data = save_clips(tmp_path / "clips.jsonl", ["hello you"], 0)
    assert evomerge.evaluate(family / "a", data, evaluator=own_study).mean == 0.5


def test_a_files_evaluator_is_asked_before_the_installed_ones(file, family, tmp_path, cli):
    file.write_text(SOURCE.replace("    batch_size", "    accepts = staticmethod(lambda _: True)\n    batch_size"))
    data = save_clips(tmp_path / "clips.jsonl", ["hello there"], 0)
    assert cli("evaluate", family / "a", data, "--plugin", file, "--hypotheses", tmp_path / "out.jsonl")[0] == 0
    assert (tmp_path / "out.jsonl").read_text().count("hello there") >= 2


def test_another_process_unpickles_an_evaluator_once_it_has_loaded_the_files(file):
    evomerge.load_methods(file)
    sent = pickle.dumps((loaded_files(), pickle.dumps(load_plugin(EVALUATORS, "parrot")(None, None, "cpu"))))
    file.unlink()
    program = (
        "import pickle, sys; from evomerge.config.plugins import load_file;"
        "[file], evaluator = pickle.load(sys.stdin.buffer); load_file(file); print(pickle.loads(evaluator).name)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], input=sent) == b"parrot\n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def load", "def take", r"Parrot needs a method `load\(self, candidate\)`"),
        ("def recipe", "def merge", r"Pair needs a method `recipe\(self, point\)`"),
        ('fingerprint = "1"', "", "Parrot needs `fingerprint`"),
        ("calibrates = False", "", "Pair needs `calibrates`"),
        ('"parrot"', '"Parrot"', "needs a `name` in lower case"),
        ('"parrot"', '"whisper"', "'whisper' is taken"),
        ('name = "parrot"', "", "unknown kind 'parrot'"),
    ],
)
def test_a_class_that_lacks_something_is_refused(old, new, message, file, own_study):
    file.write_text(SOURCE.replace(old, new))
    with pytest.raises(InputError, match=message):
        LoadedStudy(own_study, {})


def test_two_files_cannot_share_a_name(file):
    evomerge.load_methods(file)
    file.with_name("other.py").write_text(SOURCE)
    with pytest.raises(InputError, match="'parrot' is taken"):
        evomerge.load_methods(file.with_name("other.py"))


def test_an_installed_class_that_does_not_derive_from_the_public_one_gets_its_defaults(tmp_path, monkeypatch):
    (tmp_path / "lookalike.py").write_text("class Plain:\n    slow_to_start = True")
    (package := tmp_path / "lookalike-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: lookalike\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[{EVALUATORS}]\nplain = lookalike:Plain\n")
    monkeypatch.syspath_prepend(tmp_path)
    kind = load_plugin(EVALUATORS, "plain")
    assert (kind.slow_to_start, kind.time_limit) == (True, 0)
