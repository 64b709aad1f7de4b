"""CUDA's rules for graphs, which the simulated device must keep as a GPU does, and our capture of a module."""

from functools import partial

import pytest
import torch
from torch import nn

from ds_train.model.graphs.capture import Buffers, GraphedModule, GraphMismatch, side_stream
from ds_train.utils.errors import RunError
from tests.cuda.on_device import run_on


def captured(work, pool=None, stream=None):
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        graph.capture_begin(pool)
        try:
            result = work()
        finally:
            graph.capture_end()
    return graph, result


def replays():
    seen = {}
    x, total, factor, calls = torch.ones(3).cuda(), torch.zeros(3).cuda(), [2], []

    def work():
        calls.append(None)
        total.add_(x * factor[0])
        return total + 1

    graph, output = captured(work)
    seen["a capture computes nothing"] = total.tolist() == [0] * 3
    x.fill_(5)
    factor[0] = 100
    graph.replay()
    seen["it reads the addresses anew, and keeps the host's numbers"] = output.tolist() == [11] * 3
    seen["no Python runs"] = len(calls) == 1

    graph, mask = captured(lambda: nn.functional.dropout(torch.ones(256, device="cuda"), 0.5))
    masks = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        graph.replay()
        masks.append(mask.tolist())
    seen["it draws from the current seed"] = masks[0] == masks[2] != masks[1]

    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    first, _ = captured(lambda: total.copy_(x + 1), pool, stream)
    second, kept = captured(lambda: x + 2, pool, stream)
    second.replay()
    first.replay()
    seen["graphs of one pool overwrite each other's memory"] = kept.tolist() == [6] * 3

    pinned = torch.zeros(3).pin_memory()
    graph, _ = captured(lambda: total.copy_(pinned, non_blocking=True))
    pinned.fill_(7)
    graph.replay()
    seen["a copy from pinned memory is made anew"] = total.tolist() == [7] * 3
    return seen


def test_a_replay_runs_the_recorded_operators_on_the_recorded_addresses(device):
    seen = run_on(device, replays, ranks=1).value
    assert seen == dict.fromkeys(seen, True)


FORBIDDEN = {
    "item": lambda x: x.sum().item(),
    "nonzero": lambda x: x.nonzero(),
    "to the host": lambda x: x.cpu(),
    "unpinned upload": lambda x: x.copy_(torch.zeros(3), non_blocking=True),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


def capture_forbidden(name):
    x = torch.ones(3).cuda()
    with pytest.raises(RuntimeError, match="captur"):
        captured(lambda: (x + 1, FORBIDDEN[name](x)))
    return x.sum().item()


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_capture_refuses_what_waits_for_the_device(device, name):
    assert run_on(device, capture_forbidden, name, ranks=1).value == 3


class Scaled(nn.Linear):
    def __init__(self, fault=None):
        super().__init__(4, 4)
        self.fault, self.first = fault, None

    def forward(self, x, scale):
        if self.fault == "stale input":
            if torch.cuda.is_current_stream_capturing():
                scale = self.first
            elif self.first is None:
                self.first = scale.clone()
        if self.fault == "sync" or (self.fault == "sync in capture" and torch.cuda.is_current_stream_capturing()):
            scale = scale.mean().item()
        return super().forward(x).tanh() * scale


def inputs_of(rows):
    return [torch.randn(rows, 4, device="cuda", requires_grad=True), torch.rand(rows, 1, device="cuda")]


def graphed(module):
    result = GraphedModule(module, None, Buffers())
    with side_stream():
        for rows in (5, 3):
            result.capture(partial(inputs_of, rows))
    return result


def accumulated_gradients():
    module = Scaled().cuda()
    results = []
    for forward in (module, graphed(module)):
        torch.manual_seed(0)
        module.zero_grad()
        batches = [inputs_of(rows) for rows in (3, 5, 5, 3)]
        outputs = []
        for batch in batches:
            outputs.append(forward(*batch))
            outputs[-1].square().sum().backward()
        tensors = [*outputs, *(x.grad for x, _ in batches), module.weight.grad, module.bias.grad]
        results.append([tensor.detach().cpu() for tensor in tensors])
    return results


def test_outputs_and_gradients_outlive_later_replays(device):
    expected, actual = run_on(device, accumulated_gradients, ranks=1).value
    torch.testing.assert_close(actual, expected)


def capture_with(fault, error, words):
    with pytest.raises(error, match=words):
        graphed(Scaled(fault).cuda())
    return nn.functional.dropout(torch.ones(64, device="cuda")).unique().tolist()


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [("stale input", GraphMismatch, "off the eager result"), ("sync", RuntimeError, "synchronizing")],
)
def test_a_planted_fault_fails_the_capture_and_leaves_the_device_usable(device, fault, error, words):
    assert run_on(device, capture_with, fault, error, words, ranks=1).value == [0, 2]


def capture_that_cuda_gives_up():
    with pytest.raises(RunError, match="given up the capture"):
        graphed(Scaled("sync in capture").cuda())


def test_a_capture_that_cuda_gives_up_ends_the_run(device):
    run_on(device, capture_that_cuda_gives_up, ranks=1).ok()


def states_between_forward_and_backward():
    module = Scaled().cuda()
    replay = graphed(module)
    with torch.no_grad():
        kept = replay(*inputs_of(3))
    is_free = [replay.is_free]
    loss = (replay(*inputs_of(3)) + kept).sum()
    is_free.append(replay.is_free)
    loss.backward(retain_graph=True)
    is_free.append(replay.is_free)
    with pytest.raises(RuntimeError, match="only one backward"):
        loss.backward()
    replay(*inputs_of(5))  # as after an error, its output is dropped
    is_free.append(replay.is_free)

    is_same = [replay.has_same_parameters]
    module.bias.data = module.bias.data.clone()
    return is_free, [*is_same, replay.has_same_parameters]


def test_a_module_tells_when_a_replay_would_be_wrong(device):
    assert run_on(device, states_between_forward_and_backward, ranks=1).value == (
        [True, False, True, True],
        [True, False],
    )
