"""A journal that is used again must be a whole blank, however little of it was zeroed."""

import contextlib
import errno
from pathlib import Path

import pytest

from ecl_sidecar.evidence.disk import Disk
from ecl_sidecar.evidence.journal import BLANK_BYTES, Journals


class FailingOnce(Disk):
    fails = False

    def flush(self, descriptor):
        if self.fails:
            self.fails = False
            raise OSError(errno.EIO, "failed")


@pytest.mark.parametrize(("blanks", "fails"), [(1, False), (1, True), (0, False)])
def test_a_reused_journal_is_all_zeros(tmp_path, blanks, fails):
    journals = Journals(disk := FailingOnce(), tmp_path, blanks)
    journals.leftovers()
    journals.replenish([])
    journal, disk.fails = journals.begin(), fails
    journal.lines += [b"first\n", b"second\n"]
    with contextlib.suppress(OSError):
        journal.flush()
    journal.flush()
    assert Path(journal.path).read_bytes().startswith(b"first\nsecond\n")
    journals.replenish([journal])
    assert [path.read_bytes() for path in journals.folder.iterdir()] == [bytes(BLANK_BYTES)]
