"""The masker searches only parts of a text, and must find what a search of all of it finds."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.generated import examples
from wf_airflow.state.masking import Masker
from wf_core.values import encode

WORDS = [
    "password",
    "API-Key",
    "connection string",
    "token",
    "_" + "x" * 39,
    "é",
    "long value",
    "İ",
]
MARKS = ["=", '": "', "'\xa0: ", '"', " ", ",", "." * 150]
TEXTS = st.lists(st.sampled_from(WORDS + MARKS), max_size=30).map("".join)


@examples(200)
@given(TEXTS)
def test_a_sensitive_value_is_masked_wherever_it_is_in_a_text(text):
    masker = Masker()
    assert masker.mask(text) == masker._in_text.sub(r"\1***", text)


@examples(200)
@given(st.dictionaries(TEXTS, TEXTS, max_size=4))
def test_every_sensitive_field_of_some_json_is_found(fields):
    masker, encoded = Masker(), encode(fields)
    assert set(masker.sensitive_values_in(encoded)) >= set(masker._in_json.findall(encoded))


def test_a_name_is_found_far_into_a_text_that_is_not_ascii():
    text = "İ" * 1000 + " Api-Key={} and 'password' : {}" + "." * 1000
    assert Masker().mask(text.format("abc", "'d e'")) == text.format("***", "***")
