"""Each setting of a library is honoured, refused, warned about or harmless."""

import pytest

from shardload.loader.core.config import Fields, Settings
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.report import warn_of

FIELDS = Fields(
    honoured={"size"},
    harmless={"dropout"},
    refused={"cap": "it is not supported", "causal": "it always is"},
    warned={"penalty": "it is not applied"},
    neutral={"penalty": [1], "causal": [True]},
    unknown="its meaning is unknown",
)


def reviewed(**values):
    settings = Settings({"inner": values})
    settings.within(settings.section("inner")).review(FIELDS)
    return settings.check("the config")


def test_settings_that_do_nothing_pass_in_silence():
    assert reviewed(size=3, dropout=0.1, cap=0, causal=True, penalty=1.0, other=None) == []


def test_wrong_settings_are_refused_together():
    with pytest.raises(CheckpointError) as raised:
        reviewed(cap=30, causal=False, other="x")
    assert raised.value.problems == (
        "'cap' is 30; it is not supported",
        "'causal' is False; it always is",
        "'other' is 'x'; its meaning is unknown",
    )


def test_doubtful_settings_become_one_warning():
    with pytest.warns(UserWarning, match="the config") as caught:
        warn_of(reviewed(penalty=0))
    assert [str(each.message) for each in caught] == [
        "the config: 'penalty' is 0; it is not applied"
    ]


def test_a_new_field_of_the_library_is_unlisted():
    assert FIELDS.unlisted(["size", "new", "dropout", "cap", "penalty"]) == ["new"]
