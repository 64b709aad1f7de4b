import pytest
from torch import nn

from ds_train import RunError
from ds_train.utils.patching import Patches, replace


class Owner:
    def __init__(self):
        self.own = "own"

    def method(self, word):
        return word

    @property
    def computed(self):
        return 1


def test_replacements_nest_and_are_undone():
    owner = Owner()
    with Patches() as patches:
        patches.replace(owner, "own", "other")
        patches.wrap(owner, "method", lambda method, word: f"({method(word)})")
        patches.wrap(owner, "method", lambda method, word: f"[{method(word)}]")
        assert (owner.own, owner.method("a")) == ("other", "[(a)]")
    assert vars(owner) == {"own": "own"}


@pytest.mark.parametrize("name", ["renamed", "computed"])
def test_a_name_that_an_assignment_would_not_reach_is_an_error(name):
    owner = Owner()
    with pytest.raises(RunError, match=f"Owner has no attribute `{name}` to replace"):
        replace(owner, name, 2)
    assert vars(owner) == {"own": "own"}


def test_a_submodule_can_give_way_to_a_function():
    model = nn.ModuleDict({"loss": (loss := nn.MSELoss())})
    undo = replace(model, "loss", abs)
    assert model.loss is abs
    undo()
    assert model.loss is loss
