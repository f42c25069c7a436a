"""What the copy of the user's git settings is made from."""

import os

from ecl_sidecar.instance import Account
from ecl_sidecar.spawner.git_config import read_git_settings


def test_a_rule_file_cannot_be_the_readers_own_state(tmp_path, monkeypatch):
    """The reader is a fork of the spawner, which runs as root."""
    (tmp_path / "attributes").write_text("*.bat -text\n")
    config = "[core]\nexcludesFile = /proc/self/maps\nattributesFile = ~/attributes\n"
    (tmp_path / ".gitconfig").write_text(config)
    monkeypatch.setenv("HOME", str(tmp_path))
    user = Account(name="user", uid=os.geteuid(), gid=os.getegid())
    copied = "".join(read_git_settings(user, os.environ["PATH"]).files.values())
    assert "*.bat -text" in copied and "[stack]" not in copied
