"""A user's small regression model, its data, and the plain PyTorch loop that the trainer is compared with."""

import math
from functools import partial

import torch
from torch import nn
from torch.utils.data import default_collate

ADAM = partial(torch.optim.Adam, lr=0.01)
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
DECAY = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)


def irregular(count, start):
    """Numbers between -1 and 1. Unlike torch's random ones, they are the same in every version and on every CPU."""
    return torch.tensor([(37 * number**2 + 11 * number) % 101 / 50 - 1 for number in range(start, start + count)])


class Layer(nn.Linear):
    """Remembers the weights that it last computed with, since at stage 3 they are whole only inside `forward`."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.weight.data = irregular(inputs * outputs, start=inputs).view(outputs, inputs) / math.sqrt(inputs)
        self.bias.data = irregular(outputs, start=outputs) / 10

    def forward(self, x):
        self.last_used = {name: value.detach().cpu().clone() for name, value in self.named_parameters()}
        return super().forward(x)


class Model(nn.Module):
    """Has a frozen layer, and sizes that do not divide between two ranks."""

    def __init__(self):
        super().__init__()
        self.frozen = Layer(3, 5).requires_grad_(False)
        self.hidden = Layer(5, 7)
        self.head = Layer(7, 1)

    def forward(self, x, y, number):
        self.last_numbers = number.tolist()
        prediction = self.head(self.hidden(self.frozen(x)).tanh())
        loss = nn.functional.mse_loss(prediction.float(), y)
        stats = {"mean_number": number.float().mean(), "one": 1, "nothing": None}
        return loss, stats, len(y)


class ModelWithAcc(Model):
    """Its `acc` is its loss, so ranking by the one is the reverse of ranking by the other."""

    def forward(self, x, y, number):
        loss, stats, weight = super().forward(x, y, number)
        return loss, stats | {"acc": loss.detach()}, weight


def items(count, offset=2.0):
    """Training raises the model's output, so the loss on items with a negative `offset` gets steadily worse."""
    inputs = irregular(3 * count, start=1).view(count, 3)
    return [{"x": x, "y": x[:1] / 2 + offset, "number": number} for number, x in enumerate(inputs)]


def in_groups(values, size):
    return [values[start : start + size] for start in range(0, len(values), size)]


def loss_of(weights, data):
    model = Model()
    model.load_state_dict(weights)
    loss, _, _ = model(**default_collate(data))
    return loss.item()


class PlainLoop:
    """Trains on each list of items in turn. Every attribute is a dict by step, counted from 1."""

    def __init__(self, steps, optimizer, scheduler=None, clip=10.0):
        self.weights = {}
        self.loss = {}
        self.grad_norm = {}
        model = Model()
        optimizer = optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
        schedule = scheduler(optimizer) if scheduler else None
        for step, data in enumerate(steps, start=1):
            optimizer.zero_grad()
            loss, _, _ = model(**default_collate(data))
            loss.backward()
            self.loss[step] = loss.item()
            self.grad_norm[step] = nn.utils.clip_grad_norm_(model.parameters(), clip).item()
            optimizer.step()
            if schedule:
                schedule.step()
            self.weights[step] = weights_of(model)


def weights_of(model):
    return {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
