"""What a child can and cannot hand back to its parent."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account
from ecl_sidecar.process import call_in_child, switch_account


def fail(error):
    raise error


def test_a_result_keeps_its_types_and_odd_file_names():
    value = {7: (Account("a", 1, 2), Path(os.fsdecode(b"/caf\xe9")), b"\0")}
    assert call_in_child(lambda: value, dict[int, tuple[Account, Path, bytes]]) == value


@pytest.mark.parametrize(
    "work",
    [lambda: "1", lambda: [1], lambda: os._exit(0), lambda: signal.raise_signal(signal.SIGKILL)],
)
def test_a_result_of_another_type_or_none_is_refused(work):
    with pytest.raises(Problem, match="without a valid result"):
        call_in_child(work, int)


def test_a_problem_comes_back_whole_and_another_error_without_its_text():
    with pytest.raises(Problem, match=r"^Cause\. Fix\.$"):
        call_in_child(lambda: fail(Problem("Cause.", "Fix.")), int)
    with pytest.raises(Problem, match=r"failed: KeyError\.$"):
        call_in_child(lambda: fail(KeyError("hunter2")), int)


@pytest.mark.parametrize("closed", [False, True])
def test_code_is_loaded_without_root_even_from_a_closed_folder(root, tmp_path, monkeypatch, closed):
    tmp_path.chmod(0o700)
    (tmp_path / "hidden_early.py").touch()
    if closed:
        monkeypatch.syspath_prepend(tmp_path)

    def rights():
        status = Path("/proc/self/status").read_text()
        return os.getresuid(), int(status.split("CapPrm:")[1].split()[0], 16)

    def work():
        if closed:
            __import__("hidden_early")
        return switch_account(Account("nobody", 65534, 65534), rights), rights()

    loading, after = call_in_child(work, list[tuple[set[int], int]])
    assert loading == ({65534}, 4 if closed else 0)  # CAP_DAC_READ_SEARCH
    assert after == ({65534}, 0)


def test_the_launcher_loads_from_a_closed_folder_and_keeps_no_thread(root, tmp_path):
    (tmp_path / "hidden_early.py").touch()
    code = """
import hidden_early, os
from ecl_sidecar.instance import Account
from ecl_sidecar.process import switch_account
switch_account(Account("nobody", 65534, 65534), lambda: __import__("ecl_sidecar.launcher"))
print(len(os.listdir("/proc/self/task")))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"1\n"
