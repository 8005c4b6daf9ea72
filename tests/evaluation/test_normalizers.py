import pytest

from evomerge.errors import InputError
from evomerge.evaluation.normalizers import open_normalizer


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("english", "Um, Mr. Grey's colour is twenty-one.", "mister gray is color is 21"),
        ("basic", "Don't [noise] stop!", "don t stop"),
        ("english", "[noise]", ""),
        ("string:capwords", "one\ttwo", "One Two"),
    ],
)
def test_library_normalisers(name, text, expected, tmp_path):
    assert open_normalizer(name, tmp_path)(text) == expected


def test_a_users_function_is_known_by_its_code(tmp_path):
    versions = set()
    for change in ("upper", "lower"):
        (tmp_path / "réglé.py").write_text(f"def clean(text):\n    return text.{change}() + '\\t'\n")
        normalize = open_normalizer("réglé.py:clean", tmp_path)
        assert normalize("A  b") == getattr("A b", change)()
        versions.add(normalize.version)
    assert len(versions) == 2


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def clear(text): ...", "no function 'clean'. Did you mean 'clear'?"),
        ("def clean(text): ...", "returns None for 'a'"),
        ("def clean(text): return 1 / 0", r"fails on 'a' \(ZeroDivisionError"),
        ("\nimport not_there", "line 2: the plug-in fails to load"),
    ],
)
def test_a_faulty_function_is_named(code, message, tmp_path):
    (tmp_path / "own.py").write_text(code)
    with pytest.raises(InputError, match=message):
        open_normalizer("own.py:clean", tmp_path)("a")
