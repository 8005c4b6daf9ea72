import json
import sys
from importlib import import_module, invalidate_caches

import pytest

from evomerge import InputError
from evomerge.config.plugins import EVALUATORS, SEARCH_SPACES, PythonFile, code_version, load_plugin

PACKAGE = {
    "mine/__init__.py": "",
    "mine/space.py": "import os, json\nfrom . import near\nclass Space:\n    def f(self): import lazy.deep.end\n",
    "mine/near.py": "from .tables import *\ndef f(): from .space import Space\n",
    "mine/tables/__init__.py": "import importlib\ndef f(): importlib.import_module('named')\n",
    "mine/unused.py": "",
    "lazy/deep/end.py": "from ..sibling import X\nraise SystemExit('this must not be run')\n",
    "lazy/sibling.py": "try:\n    import absent\nexcept ImportError:\n    import library\n",
    "named.py": "",
}


@pytest.fixture(autouse=True)
def own_modules():
    yield
    forget()


def forget():
    for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "library", "near")]:
        del sys.modules[name]
    invalidate_caches()


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def version_in(folder, files, monkeypatch):
    forget()
    with monkeypatch.context() as patch:
        patch.syspath_prepend(write(folder, files))
        return code_version(import_module("mine.space").Space)


def library(release, code="", origin=None):
    about = {"METADATA": f"Name: library\nVersion: {release}\n", "top_level.txt": "library\n"}
    about |= {"direct_url.json": json.dumps(origin)} if origin else {}
    return {"library.py": code, **{f"library-1.dist-info/{name}": text for name, text in about.items()}}


@pytest.mark.parametrize("name", PACKAGE)
def test_every_imported_module_counts_wherever_it_lies_and_no_other(name, tmp_path, monkeypatch):
    before = version_in(tmp_path / "a", PACKAGE, monkeypatch)
    after = version_in(tmp_path / "b", PACKAGE | {name: PACKAGE[name] + "\nX = 1\n"}, monkeypatch)
    assert (before == after) == (name == "mine/unused.py")


def test_a_library_counts_by_its_release_unless_it_was_installed_from_a_folder(tmp_path, monkeypatch):
    def version(place, *arguments):
        return version_in(tmp_path / place / "site-packages", PACKAGE | library(*arguments), monkeypatch)

    assert version("a", 1) == version("b", 1, "X = 1") != version("c", 2)
    assert version("d", 1, "", {"dir_info": {}}) != version("e", 1, "X = 1", {"dir_info": {}})


def test_a_file_counts_as_it_was_read_and_with_the_modules_beside_it(tmp_path):
    write(tmp_path, {"plug.py": "def f():\n    import near\n", "near.py": "X = 1"})
    module = PythonFile.read(tmp_path / "plug.py").run()
    before = code_version(module, alone="stored")
    (tmp_path / "plug.py").write_text("")
    assert code_version(module) == before
    (tmp_path / "near.py").write_text("X = 2")
    assert code_version(module) != before
    (tmp_path / "near.py").unlink()
    assert code_version(module, alone="stored") == "stored"


def test_our_own_plugins_have_no_version():
    assert code_version(load_plugin(SEARCH_SPACES, "per_module")) == ""
    assert code_version(load_plugin(EVALUATORS, "command")) == ""


def test_an_edited_module_is_imported_anew_and_refused_by_a_file_that_was_read_before(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path, {"plug.py": "from near import X\n", "near.py": "X = 1"}))
    before = PythonFile.read(tmp_path / "plug.py")
    assert before.run().X == 1
    (tmp_path / "near.py").write_text("X = 22")
    assert PythonFile.read(tmp_path / "plug.py").run().X == 22
    with pytest.raises(InputError, match=r"the module near, which .*plug\.py imports, has changed"):
        before.run()
