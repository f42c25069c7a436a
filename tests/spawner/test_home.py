"""The links and secret files in a server's home."""

import os

import pytest

from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.spawner.home import furnish


@pytest.fixture
def homes(tmp_path):
    for folder in "own", "user/a/b/empty", "user/.aws":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "user/.aws/config").write_text("user's")
    return tmp_path / "own", tmp_path / "user"


def start(homes, *shares, **files):
    share = tuple(str(homes[1] / each) for each in shares)
    launch = Launch(name="p", share=share, secrets=tuple(files), secret_files=files)
    furnish(homes[0], launch, str(homes[1]), dict.fromkeys(files, "secret"))


def test_links_follow_the_shares_and_never_change_them(homes):
    own, user = homes
    before = sorted(user.rglob("*"))
    start(homes, "a", "a/b", "a/b/empty")
    assert (own / "a/b").resolve() == user / "a/b"
    start(homes, ".aws")
    assert os.listdir(own) == [".aws"]
    start(homes, "")
    assert sorted(os.listdir(own)) == [".aws", "a"] and not own.is_symlink()
    start(homes, "", KEY="~/key")  # with a secret, the whole home is not linked
    assert sorted(os.listdir(own)) == [".brokered", "key"]
    assert sorted(user.rglob("*")) == before and not any(e.is_symlink() for e in before)


def test_a_secret_file_displaces_a_link_and_goes_when_the_claim_drops_it(homes):
    own, user = homes
    start(homes, ".aws")
    start(homes, ".aws", KEY="~/.aws/config")
    assert [(e / ".aws/config").read_text() for e in homes] == ["secret", "user's"]
    assert (own / ".aws/config").stat().st_mode & 0o777 == 0o600
    start(homes, ".aws")
    assert (own / ".aws/config").resolve() == user / ".aws/config"
    assert not any(each.is_file() for each in (own / ".brokered").rglob("*"))


def test_a_draft_of_a_secret_file_is_not_led_into_a_share(homes):
    own, user = homes
    for name in "token.json.tmp", ".token.json.new", "token.bak":
        (user / ".aws" / name).touch()
    start(homes, ".aws", KEY="~/.aws/token.json")
    assert sorted(os.listdir(own / ".aws")) == ["config", "token.json"]
