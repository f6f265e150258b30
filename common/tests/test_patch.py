import itertools
from types import SimpleNamespace

import pytest

from ops_common._integrations.patch import Patch, wrapped


@pytest.mark.parametrize("order", list(itertools.permutations([1, 2, 3])), ids=str)
def test_the_latest_live_patch_holds(order):
    owner = SimpleNamespace(x=0)
    live = {value: Patch([(owner, "x", value), (owner, "new", value)]) for value in (1, 2, 3)}
    for value in order:
        patch = live.pop(value)
        patch.undo()
        patch.undo()
        assert owner.x == max(live, default=0)
    assert vars(owner) == {"x": 0}


def test_a_patch_that_fails_changes_nothing():
    owner = SimpleNamespace(x=0)
    with pytest.raises(TypeError):
        Patch([(owner, "x", 1), (int, "x", 1)])
    assert owner.x == 0


def test_a_method_is_wrapped_once():
    def doubled(method):
        return lambda x: 2 * method(x)

    assert wrapped(wrapped(abs, doubled), doubled)(-3) == 6
