"""At stage 3, the ranks other than 0 build a model without its large parameters' values."""

import pytest
import torch
from torch import nn

from ds_train import distributed
from ds_train.model import meta_device
from tests.support.processes import run
from tests.support.runs import assert_close


class Built(nn.Module):
    """Has what builders do: a tie, a frozen layer, a recurrent one, and tensors that are drawn after the weights."""

    def __init__(self, width=64, reads_weights=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(100, width)
        self.head = nn.Linear(width, 100)
        self.head.weight = self.embedding.weight
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.recurrent = nn.LSTM(width, width)
        self.register_buffer("saved", torch.randn(3))
        self.register_buffer("unsaved", torch.randn(3), persistent=False)
        self.plain = torch.randn(3)
        self.tables = {"projections": [torch.randn(3)]}
        self.order = torch.randperm(20).tolist()
        if reads_weights:
            self.scale = self.frozen.weight.std().item()
        self.to("cpu")


def build_on_meta_device(**options):
    return meta_device.build_on_meta_device(lambda: Built(**options), lambda model: model)


def bytes_held(model):
    return sum(parameter.untyped_storage().nbytes() for parameter in model.parameters())


def layout(model):
    return [(name, each.shape, each.dtype, each.requires_grad) for name, each in model.named_parameters()]


@pytest.mark.parametrize("reads_weights", [False, True])
def test_it_keeps_shapes_and_ties_and_can_be_filled(reads_weights):
    whole = Built(reads_weights=reads_weights)
    model = build_on_meta_device(reads_weights=reads_weights)
    assert layout(model) == layout(whole)
    assert bytes_held(model) < bytes_held(whole) / 20

    meta_device.fill(model, whole.state_dict().items(), torch.device("cpu"))
    assert_close(model.state_dict(), whole.state_dict())
    assert model.head.weight is model.embedding.weight


def test_tables_that_were_drawn_are_copied():
    whole = Built()
    model = build_on_meta_device()
    assert model.order != whole.order
    meta_device.copy_loose_tensors(whole, model)
    torch.testing.assert_close((model.tables, model.order), (whole.tables, whole.order), rtol=0, atol=0)


def test_large_parameters_hold_nothing_even_while_the_model_is_built():
    devices = []

    def build():
        model = Built()
        devices.append(model.frozen.weight.device.type)
        return model

    meta_device.build_on_meta_device(build, lambda model: model)
    assert devices == ["meta"]


def loose_tensors_on_each_rank(width_on_rank_1):
    distributed.initialize()
    model = Built() if distributed.is_master() else build_on_meta_device(width=width_on_rank_1)
    meta_device.take_loose_tensors_from_rank_0(model)
    return {"saved": model.saved, "unsaved": model.unsaved, "plain": model.plain}


def test_buffers_and_plain_tensors_come_from_rank_0():
    whole = Built()
    assert not torch.equal(build_on_meta_device().plain, whole.plain), "a rank that has drawn no weights draws others"
    received = run(loose_tensors_on_each_rank, 64, ranks=2).ok().values[1]
    assert_close(received, {"saved": whole.saved, "unsaved": whole.unsaved, "plain": whole.plain})


def test_ranks_that_build_different_models_stop():
    finished = run(loose_tensors_on_each_rank, 32, ranks=2)
    assert 0 not in finished.statuses
    assert "built different models" in finished.output
