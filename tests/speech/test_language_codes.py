import pytest
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from evomerge.speech.language_codes import own_code

WHISPER = [f"<|{code}|>" for code in LANGUAGES]
MMS = [
    *("eng", "fra", "deu", "ara", "nob", "tgl", "swh", "hrv", "cmn-script_simplified", "yue-script_traditional"),
    *("srp-script_latin", "srp-script_cyrillic", "cak-dialect_central", "cak-dialect_western"),
]


def pairs(text):
    return [pair.split("=") for pair in text.split()]


@pytest.mark.parametrize(
    ("written", "code"),
    pairs(
        "cmn_hans_cn=zh yue_hant_hk=yue fil_ph=tl jv_id=jw nb_no=no nn-NO=nn es_419=es ZH-tw=zh pt-BR=pt iw=he fra=fr "
        "fre=fr GER=de arb=ar arz=ar swh=sw pes=fa ind=id zsm=ms bos=bs haw=haw Filipino=tl Deutsch=de <|FR|>=fr"
    ),
)
def test_whisper_gets_its_own_code(written, code):
    assert own_code(written, WHISPER) == f"<|{code}|>"


def test_every_name_that_transformers_takes_means_the_same_here():
    assert {name: own_code(name, WHISPER) for name in TO_LANGUAGE_CODE} == {
        name: f"<|{code}|>" for name, code in TO_LANGUAGE_CODE.items()
    }


@pytest.mark.parametrize(
    ("written", "code"),
    pairs(
        "fr=fra en_us=eng German=deu FRA=fra ar_eg=ara no=nob fil_ph=tgl sw=swh cmn_hans_cn=cmn-script_simplified "
        "zh=cmn-script_simplified yue=yue-script_traditional sr-Latn=srp-script_latin sr_rs=srp-script_cyrillic "
        "cak-dialect_western=cak-dialect_western"
    ),
)
def test_mms_gets_its_own_code(written, code):
    assert own_code(written, MMS) == code


@pytest.mark.parametrize("written", ["bs", "nl", "gsw", "cak", "auto", "calls", "und", ""])
def test_a_neighbour_or_one_of_several_dialects_is_not_guessed(written):
    assert own_code(written, MMS) is None


def test_cantonese_is_not_taken_for_mandarin():
    assert own_code("yue", ["<zho>", "<eng>"]) is None
    assert own_code("cmn_hans_cn", ["<zho>", "<yue>"]) == "<zho>"
