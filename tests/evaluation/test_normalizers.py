# ruff: noqa: RUF001
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evomerge.errors import InputError
from evomerge.evaluation.counts import score
from evomerge.evaluation.normalizers import none, normalize_pair, open_normalizer, plain


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("english", "Um, Mr. Grey's colour is twenty-one.", "mister gray is color is 21"),
        ("basic", "Don't [noise] stop!", "don t stop"),
        ("english", "[noise]", ""),
        ("english", "\ufeffco\u00adlour\u200b", "color"),
        ("basic", "\u200fbon\u00adjour", "bonjour"),
        ("none", "a\u00adb [noise]", "a\u00adb [noise]"),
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


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[noise] a <unk> b {breath} ++UM++ <SIL> !SIL %HESITATION", "a b"),
        ("YES <COMMA> I DO<PERIOD>", "yes i do"),
        ("<s> a [speaking in a foreign language] <i>b</i> <|0.00|> ［笑］ </s>", "a b"),
        ("a (Laughter) *sighs* (which is read) ((guess))", "a which is read guess"),
        ("[laughter-yes] th[e]- the(2) end", "yes th the end"),
        ("<<oui>> if a < b and c > d, c++ or c++", "oui if a b and c d c or c"),
        ("\ufeffa\u00adb\u200b \u200fc\u2060d\u202c \u2764\ufe0f e\x00", "ab cd e"),
        ("e\u200b\u0301 don´t it&apos;s&nbsp;this&nothing", "é don t it s this nothing"),
    ],
)
def test_plain_keeps_only_what_was_said(text, expected):
    assert plain(text) == expected


@pytest.mark.parametrize(
    ("language", "one", "other"),
    [
        *((name, "İki Irmak", "iki ırmak") for name in ("tr", "TUR", "Turkish", "tr_tr", "<|tr|>", "az-Latn", "azj")),
        ("tr", "i\u0307zmir", "İzmir"),
        ("en", "İzmir IS", "izmir is"),
        ("lt", "Ì", "ì"),
        ("el", "Η ΟΔΟΣ είναι ΜΑΪΟΣ", "η οδός είναι Μάιος"),
        (None, "ΚΑΛΗΜΕΡΑ οδόσ", "καλημέρα οδός"),
        ("de", "GROSSE STRAẞE", "große Straße"),
        ("ar", "مَرْحَبًا بـــكُمْ هٰذا", "مرحبا بكم هذا"),
        (None, "שָׁלוֹם", "שלום"),
        ("russian", "Моло\u0301ко ещё", "молоко еще"),
        ("uk", "пʼять", "п'ять"),
        ("fa", "می\u200cروم كي", "میروم کی"),
        ("th", "สวัสดี\u200bครับ", "สวัสดีครับ"),
        ("ml", "അവന്\u200d", "അവൻ"),
        ("ro", "Şi ţara", "și țara"),
    ],
)
def test_spellings_that_the_language_takes_for_the_same_are_no_errors(language, one, other):
    for reference, hypothesis in ((one, other), (other, one)):
        scored = score(reference, hypothesis, (), plain, language)
        assert (scored.words.errors, scored.characters.errors) == (0, 0)


@pytest.mark.parametrize(
    ("language", "reference", "hypothesis"),
    [
        ("tr", "KIR", "kir"),
        ("el", "πότε", "ποτέ"),
        ("de", "Maße", "Masse"),
        ("fr", "OÙ", "ou"),
        ("hi", "काम", "कम"),
        ("th", "ไม่", "ไม้"),
        ("vi", "má", "mà"),
        ("ru", "мой", "мои"),
        ("be", "ёсць", "есць"),
        ("mk", "ќе", "ке"),
        ("yi", "אַ", "אָ"),
        ("ar", "سأل", "سال"),
    ],
)
def test_marks_that_tell_words_apart_still_do(language, reference, hypothesis):
    assert score(reference, hypothesis, (), plain, language).words.errors == 1


@given(st.text(), st.text(), st.sampled_from([None, "tr", "el", "lt", "ru", "no such"]))
def test_a_text_equals_itself_and_a_reference_does_not_depend_on_the_hypothesis(text, other, language):
    expected = plain(text, language)
    assert normalize_pair(text, text, plain, language) == (expected, expected)
    assert normalize_pair(text, other, plain, language)[0] == expected == none(expected)


def test_a_users_function_is_known_by_what_it_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own.py").write_text("def clean(text):\n    import own_rules\n    return own_rules.apply(text)\n")
    versions = set()
    for change in ("upper", "lower"):
        (tmp_path / "own_rules.py").write_text(f"apply = str.{change}\n")
        versions.add(open_normalizer("own.py:clean", tmp_path).version)
    assert len(versions) == 2
