"""With a stand-in for torchcomms: the real crash needs a private build."""

import os
import pwd
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from jobs import alone, has, said

import pghardening
from pghardening.patches.torchcomms import ncclx_colltrace


def new_comm(variables=None, user="", system="", mode="on", affected="1", backend="ncclx", then=None):
    """Returns NCCL_COLLTRACE as NCCLX would see it, or the error; and the warnings."""

    def body():
        import torchcomms

        Path(".nccl.conf").write_bytes(user.encode())
        Path("system.conf").write_text(system)
        ncclx_colltrace.SYSTEM_CONF = "system.conf"
        Path("unread.conf").write_text("NCCL_CTRAN_ENABLE=1")
        pwd.getpwuid = lambda user: SimpleNamespace(pw_dir=".")
        os.environ.update(variables or {}, NCCL_CONF_FILE="unread.conf", HOME="elsewhere")
        try:
            first = torchcomms.new_comm(backend, "cuda", name="first")
            os.environ.update(then or {})
            return torchcomms.new_comm(backend=backend) if then else first
        except pghardening.HardeningError as error:
            return error

    outcome = alone(body, mode=mode, env={"NCCLX_AFFECTED": affected})
    return outcome.value, said([outcome])


def test_it_never_acts_on_settings_alone():
    assert new_comm(affected="") == new_comm(backend="nccl") == (None, [])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"variables": {"NCCL_COLLTRACE": ",,", "NCCL_CTRAN_ENABLE": "No"}},
        {"user": "# NCCL_CTRAN_ENABLE=1"},
        {"user": "NCCL_CTRAN_ENABLE=1", "system": "NCCL_CTRAN_ENABLE=0"},
    ],
)
def test_the_defaults_are_repaired_with_a_warning(options):
    value, warnings = new_comm(**options)
    assert (value, len(warnings)) == ("algostat", 1)


@pytest.mark.parametrize(
    "options",
    [
        {"variables": {"NCCL_CTRAN_ENABLE": "off"}},  # NCCLX takes any unknown word for true
        {"variables": {"NCCL_CTRAN_ENABLE": ""}},
        {"user": "\r\n  NCCL_CTRAN_ENABLE=1  # why\r\nNCCL_CTRAN_ENABLE=0\r\n"},
        {"user": "NCCL_CTRAN_ENABLE=0", "system": "NCCL_CTRAN_ENABLE=1"},
        {"system": "NCCL_COLLTRACE=trace"},
        {"variables": {"NCCL_CTRAN_ENABLE": "1"}, "then": {"NCCL_CTRAN_ENABLE": "0"}},  # read once
    ],
)
def test_safe_settings_are_left_alone(options):
    assert new_comm(**options) == (None, [])


def test_where_algostat_is_not_enough_it_names_each_source():
    error, _ = new_comm({"NCCL_COLLTRACE": "trace"}, user="\nNCCL_COLLTRACE_USE_NEW_COLLTRACE=f")
    assert has(
        error,
        "'trace' from the environment",
        "'f' from ./.nccl.conf:2",
        "'false' from the default",
        "CTRAN_ENABLE=1",
    )


def test_strict_raises():
    assert isinstance(new_comm(mode="strict")[0], pghardening.HardeningError)


def test_it_raises_if_ncclx_may_have_started():
    def body():
        import torchcomms

        sys.modules["torchcomms._comms_ncclx"] = type(sys)("loaded")
        pghardening.enable()
        with pytest.raises(pghardening.HardeningError, match="loaded before"):
            torchcomms.new_comm("ncclx")

    alone(body, bare=(0,), env={"NCCLX_AFFECTED": "1"})
