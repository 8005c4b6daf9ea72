"""What a node gets is enough for every kind of model, and it gets each file once. Ray's part is in `test_survival`."""

import os
import pickle
import shutil
from types import SimpleNamespace

import pytest
from ctc_models import LETTERS, make, noises, save, save_adapter

from evomerge import Recipe, RunError
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.files import hash_file
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.cluster.actor import RayWorker
from evomerge.workers.cluster.file_transfer import SharedFiles
from evomerge.workers.cluster.node_file_cache import NodeFileCache, library_versions
from evomerge.workers.resources import Allocation
from evomerge.workers.tasks import Transcribe
from evomerge.workers.worker import Worker, WorkerConfig
from tiny import DEMO
from tones import save_tones

ALLOCATION = Allocation(1, 1, 0)


def stocked(files, folders=()):
    """A cache, its root, and the files that it had to be sent."""
    cache, sent = NodeFileCache(), []
    root = cache.open(library_versions(), folders)
    for name, (path, digest) in files.items():
        if not cache.has(name, digest):
            cache.receive(0, path.read_bytes())
            cache.store(name, digest)
            sent.append(name)
    return cache, root, sent


def tones(folder):
    script = save_tones(folder) / "decode.py"
    script.write_text("import lexicon\n" + script.read_text())
    (folder / "lexicon.py").touch()
    loaded = LoadedStudy(folder / "study.yaml", {})
    clips = [loaded.data["dev"]["low"].prepare(2)]
    return WorkerConfig(loaded.checkpoints, {}, loaded.evaluator, "cpu"), loaded.baseline_recipes["low"], clips


def alone(reference, options, language):
    model = ModelLoader()(str(reference))
    evaluator = open_evaluator(model, options)
    evaluator.check_language(language)
    recipe = Recipe.parse({"merge_method": "linear", "parameters": {"weight": 1}, "models": ["a"]})
    return WorkerConfig({"a": model}, {}, evaluator, "cpu"), recipe, [evaluator.prepare(noises(0.5)[0], language)]


def mms_in_another_language(folder):
    save(make("mms"), folder, {"eng": LETTERS, "fra": LETTERS[:5] + LETTERS[:4:-1]}, "eng")
    save_adapter(make("mms", 1), folder, "fra")
    return alone(folder, EvaluatorOptions(), "fra")


def adapter_on_a_hub_model(folder):
    shutil.copytree(DEMO / "experts" / "radio", folder / "radio")
    return alone(folder / "radio", EvaluatorOptions(max_new_tokens=2), "en")


@pytest.mark.parametrize("subject", [tones, mms_in_another_language, adapter_on_a_hub_model])
def test_a_worker_on_another_node_transcribes_the_same_once_the_drivers_files_are_gone(subject, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    (folder := tmp_path / "driver").mkdir()
    config, recipe, clips = subject(folder)
    task = Transcribe(model="a", recipe=recipe, clips=clips, drafts=[()], proxy=None)
    shared = SharedFiles(SimpleNamespace(put=lambda value: value, cloudpickle=pickle), config)
    expected = task.run(Worker(pickle.loads(pickle.dumps(config)), ALLOCATION))
    cache, root, _ = stocked(shared.files(), shared.folders)
    shutil.rmtree(folder)
    assert RayWorker(shared.config, root, ALLOCATION).perform(*shared.arguments(task)).result == expected
    assert expected[0].text
    cache.close()


def test_a_clip_is_stored_once_however_many_batches_have_it(tmp_path):
    config, recipe, clips = tones(tmp_path)
    shared = SharedFiles(SimpleNamespace(put=lambda _: object(), cloudpickle=pickle), config)
    first, second = (
        shared.arguments(Transcribe(model="a", recipe=recipe, clips=clips, drafts=[()], proxy=None)) for _ in range(2)
    )
    assert first[1] is second[1]


def test_a_later_search_is_sent_only_what_has_changed_and_clears_a_killed_ones_tree(tmp_path):
    def files(**contents):
        for name, content in contents.items():
            (tmp_path / name).write_text(content)
        return {str(tmp_path / name): (tmp_path / name, hash_file(tmp_path / name)) for name in contents}

    killed, old_root, sent = stocked(files(a="one", b="two", c="three"))
    assert len(sent) == 3
    running, root, sent = stocked(files(a="one", b="other"))
    assert (sent, old_root.exists()) == ([str(tmp_path / "b")], True)
    (old_root / str(tmp_path / "c").lstrip(os.sep)).write_text("damaged, and so is the cache's link")
    del killed
    assert stocked(files(c="three"))[2] == [str(tmp_path / "c")]
    assert (old_root.exists(), root.exists()) == (False, True)
    running.close()


def test_other_libraries_and_a_file_that_changes_on_its_way_are_refused(tmp_path):
    with pytest.raises(RunError, match=r"it has torch .*, and the driver 1\.0"):
        NodeFileCache().open(library_versions() | {"torch": "1.0"}, [])
    (tmp_path / "a").write_text("changed")
    with pytest.raises(RunError, match="has changed since the search began"):
        stocked({"/a": (tmp_path / "a", "0" * 64)})
