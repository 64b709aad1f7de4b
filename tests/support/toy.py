"""A toy model and its data, and the plain PyTorch loop that the trainer is compared with."""

import json
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from torch import nn

import ds_train

# Tiny models would otherwise stay whole at stage 3, which hides hangs.
TIGHT = {
    "stage3_max_reuse_distance": 0,
    "stage3_max_live_parameters": 0,
    "stage3_param_persistence_threshold": 0,
    "sub_group_size": 30,
}
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
DECAY = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)


class Toy(nn.Module):
    """Has a frozen layer, a tied weight, and sizes that do not divide among two ranks."""

    def __init__(self, branching=False, batch_norm=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.frozen = nn.Linear(5, 7).requires_grad_(False)
        self.norm = nn.BatchNorm1d(7) if batch_norm else nn.Identity()
        self.first, self.second, self.tied = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.tied.weight = self.first.weight
        self.head = nn.Linear(7, 3)
        self.branching = branching

    def forward(self, x, y, factor=1.0, route=0):
        hidden = self.norm(self.frozen(x))
        routes = [
            (self.first, self.second, self.tied),
            (self.second, self.first),
            (self.tied,),
            (self.second, self.first, self.tied),
        ]
        for layer in routes[route if self.branching else 0]:
            hidden = layer(hidden).tanh() + hidden
        logits = self.head(hidden).float()
        loss = nn.functional.cross_entropy(logits, y) * factor
        stats = {"acc": (logits.argmax(-1) == y).float().mean(), "nothing": None, f"route{route}": route}
        return loss, stats, len(y)


def batches(count, seed=1):
    """Of uneven sizes, so that weights matter."""
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(2 + (5 * number) % 7, 5, generator=generator) for number in range(count)]
    return [{"x": x, "y": (x[:, :3]).argmax(-1), "route": number % 3} for number, x in enumerate(inputs)]


def zero_json(folder, stage, offload=False, **sections):
    zero = (
        {"stage": stage} | (TIGHT if stage == 3 else {}) | ({"offload_optimizer": {"device": "cpu"}} if offload else {})
    )
    path = folder / f"zero{stage}{'_offload' * offload}.json"
    path.write_text(json.dumps({"zero_optimization": zero, **sections}))
    return path


def first(items):
    return dict(items[0])


class Recorder(ds_train.Hook):
    every_rank = True

    def __init__(self):
        self.steps = []

    def after_step(self, run, report):
        self.steps.append(report)


def allowing_fp16():
    """Patch the hardware probe by which DeepSpeed refuses fp16 on most CPUs. It then runs for real."""
    from deepspeed.accelerator import get_accelerator

    return mock.patch.object(get_accelerator(), "is_fp16_supported", lambda: True)


def train(
    output, data, valid=None, *, model=None, optimizer=SGD, scheduler=DECAY, hooks=(), fp16_probe=False, **options
):
    """Each item of the data is one batch. Returns the last weights, and the report of each step."""
    model, recorder = model or Toy(), Recorder()
    options = {"max_epoch": 1, "grad_clip": 0.5, "shuffle": False} | options
    with allowing_fp16() if fp16_probe else nullcontext():
        ds_train.train(
            model,
            data,
            valid,
            output_dir=output,
            optimizer=optimizer,
            scheduler=scheduler,
            batch_size=1,
            collate_fn=first,
            hooks=[recorder, *hooks],
            **options,
        )
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}, recorder.steps


def plain_loop(data, per_step, *, model=None, optimizer=SGD, epochs=1, clip=0.5, norm=2.0, equal=False, skip=()):
    """Returns the weights, and each step's gradient norm."""
    model = model or Toy()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optimizer(trained)
    scheduler, norms = DECAY(optimizer), []
    for _ in range(epochs):
        for step, start in enumerate(range(0, len(data), per_step)):
            if step in skip:
                continue
            outputs = [model(**batch) for batch in data[start : start + per_step]]
            weights = [1 if equal else weight for _, _, weight in outputs]
            loss = sum(output[0] * weight for output, weight in zip(outputs, weights, strict=True)) / sum(weights)
            for parameter in trained:
                parameter.grad = torch.zeros_like(parameter)
            loss.backward()
            norms.append(float(nn.utils.clip_grad_norm_(trained, clip or float("inf"), norm)))
            optimizer.step()
            scheduler.step()
    return model.state_dict(), norms
