"""The self-test's model and data, and the plain PyTorch loop that the trainer is compared with."""

from collections.abc import Iterable

import torch
from torch import nn

from ds_train.checkpoint.weights import Weights

Batch = dict[str, torch.Tensor]

# Odd sizes do not divide evenly into shards.
_INPUTS = 23
_HIDDEN = 47
_OUTPUTS = 31


class SmallModel(nn.Module):
    """A regression with the trainer's `(loss, stats, weight)` contract."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(
            nn.Linear(_INPUTS, _HIDDEN),
            nn.LayerNorm(_HIDDEN),
            nn.Tanh(),  # smooth, so that rounding cannot switch a unit on or off
            nn.Linear(_HIDDEN, _OUTPUTS),
        )

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, dict[str, float], int]:
        """Return the mean squared error, no stats, and the batch size as the weight."""
        outputs = self.layers(inputs).to(targets.dtype)
        return nn.functional.mse_loss(outputs, targets), {}, len(inputs)


def make_optimizer(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    """Return SGD with momentum.

    Adam would hide a wrongly scaled gradient, and momentum gives a resume some state to restore.
    """
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def make_batches(count: int) -> list[Batch]:
    """Return random batches of uneven sizes, so that a wrongly weighted mean shows and no two gradients are alike."""
    generator = torch.Generator().manual_seed(0)
    batches = []
    for number in range(count):
        size = 4 + number % 5
        inputs = torch.randn(size, _INPUTS, generator=generator)
        targets = torch.randn(size, _OUTPUTS, generator=generator)
        batches.append({"inputs": inputs, "targets": targets})
    return batches


def plain_loop(batches: list[Batch], batches_per_step: int) -> list[Weights]:
    """Train without the engine, and return the weights at the start and after each step.

    It runs on the CPU in fp64, so it shares no fault with the device.
    """
    model = SmallModel().double()
    optimizer = make_optimizer(model.parameters())
    history = [_copy_of_weights(model)]
    for first in range(0, len(batches), batches_per_step):
        step = batches[first : first + batches_per_step]
        inputs = torch.cat([batch["inputs"] for batch in step])
        targets = torch.cat([batch["targets"] for batch in step])
        loss, _, _ = model(inputs.double(), targets.double())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(_copy_of_weights(model))
    return history


def _copy_of_weights(model: nn.Module) -> Weights:
    """Return a clone of each tensor in the model's `state_dict`, by name."""
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}
