"""Following symbolic links for `inside`."""

import os

import pytest

from ecl_sidecar.spawner.path_check import stays_inside


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path.resolve() / "in"
    (folder / "sub").mkdir(parents=True)
    (tmp_path / "in-not").mkdir()
    links = {
        "near": "sub",
        "round": "../in/sub",
        "soon": "sub/new",
        "out": "../in-not",
        "chain": "out",
        "dangling": "../new",
        "loop": "loop",
        "later": "new/../sub",
        "own": f"/proc/self/root{folder}/sub",
        "caf\u00e9": "out",
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    return str(folder)


@pytest.mark.parametrize("name", ["", "sub/", "new/a/b", "near/a", "round", "soon", "100%25 "])
def test_a_path_that_stays_in_the_folder_passes(folder, name):
    assert stays_inside(f"{folder}/{name}", folder)


@pytest.mark.parametrize(
    "name",
    [
        "out",
        "out/new/a",
        "chain/",
        "dangling",
        "loop",
        "later",
        "own",
        "out ",
        "o%75t",
        "out\\a",
        "cafe\u0301",
    ],
)
def test_a_link_that_may_lead_out_does_not(folder, name):
    assert not stays_inside(f"{folder}/{name}", folder)


def test_a_link_cannot_move_the_folder_itself(folder):
    assert not stays_inside(f"{folder}/out/a", f"{folder}/out")


def test_a_link_past_the_longest_path_is_not_taken_for_a_file(folder):
    """The kernel follows it, while `realpath` gives up and keeps its name."""
    at, long = os.open(folder, os.O_PATH), "d" * 250
    for _ in range(17):
        os.mkdir(long, dir_fd=at)
        os.symlink(long, "s", dir_fd=at)
        above, at = at, os.open(long, os.O_PATH, dir_fd=at)
        os.close(above)
    os.symlink("/etc", "out", dir_fd=at)
    os.close(at)
    assert os.path.samefile(path := f"{folder}{'/s' * 17}/out", "/etc")
    assert not stays_inside(path, folder)
