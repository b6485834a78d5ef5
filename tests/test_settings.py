import pickle

import pytest

from pghardening import HardeningError
from pghardening.core import text
from pghardening.core.errors import error_like
from pghardening.core.settings import Settings


@pytest.mark.parametrize(
    ("value", "mode"),
    [
        ("0", "off"),
        (" No ", "off"),
        ("FALSE", "off"),
        ("Warn", "warn"),
        ("yes", "on"),
        ("strict\r", "strict"),
        ("", "on"),
    ],
)
def test_spellings(value, mode):
    for variable in ("PGHARDENING", "PGHARDENING_OVERLAP"):
        settings = Settings({variable: value})
        assert (settings.modes["overlap"], settings.complaints) == (mode, [])


def test_a_toggle_beats_the_default_but_not_the_kill_switch():
    assert Settings({"PGHARDENING": "warn", "PGHARDENING_OVERLAP": "strict"}).modes["overlap"] == "strict"
    assert Settings({"PGHARDENING": "off", "PGHARDENING_OVERLAP": "strict"}).all_off


@pytest.mark.parametrize(
    ("name", "value", "hint"),
    [
        ("PGHARDENING_GLO_DEVICE", "off", "PGHARDENING_GLOO_DEVICE?"),
        ("PGHARDENING", "stirct", "'strict'?"),
        ("PGHARDENING_OVERLAP", '"off"', "'off'?"),
        ("PGHARDENING_STALL_SECONDS", "1m", "so 60 applies"),
        ("PGHARDENING_STALL_SECONDS", "nan", "so 60 applies"),
        ("PGHARDENING_NCCLX_AFFECTED", "ture", "'true'?"),
    ],
)
def test_a_mistake_gets_one_complaint(name, value, hint):
    settings = Settings({name: value})
    assert [hint in complaint for complaint in settings.complaints] == [True]
    assert set(settings.modes.values()) == {"on"}


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, KeyError, ModuleNotFoundError, UnicodeDecodeError, OSError])
def test_errors_keep_upstreams_class_through_pickling(kind):
    error = pickle.loads(pickle.dumps(error_like(kind, "two\nlines")))
    assert isinstance(error, kind)
    assert isinstance(error, HardeningError)
    assert str(error) == "two\nlines"


@pytest.mark.parametrize("numbers", [[], [3], [0, 1, 2], [5, 4, 3], [0, 8, 16, 17, 2, 2], list(range(1, 9999, 7))])
def test_packed_ranks_come_back_and_print_short(numbers):
    assert text.unpack(text.runs(numbers)) == numbers
    assert len(text.runs(numbers)) <= 3
    assert len(text.ranks(numbers)) < 70
