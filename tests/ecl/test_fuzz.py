import pytest

from harness.fuzzing import TARGETS, attempt


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.__name__)
def test_a_reader_neither_crashes_nor_hangs(target):
    outcomes = {attempt(target, seed) for seed in range(500)}
    assert len(outcomes) > 1, "the inputs must reach both sides of the reader's checks"
