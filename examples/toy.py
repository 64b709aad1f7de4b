"""Your own module on your own dataset: `python examples/toy.py`, or `deepspeed --num_gpus 2 examples/toy.py`."""

import torch
from torch import nn

import ds_train


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))

    def forward(self, point, label):
        logits = self.layers(point)
        return (
            nn.functional.cross_entropy(logits, label),
            {"acc": (logits.argmax(-1) == label).float().mean()},
            len(label),
        )


torch.manual_seed(0)
points = [point for point in torch.randn(2700, 2) if not 1.05 < point.norm() < 1.35]  # a disc, a gap and a ring
data = [{"point": point, "label": int(point.norm() > 1.2)} for point in points]
ds_train.train(Classifier(), data[:2000], data[2000:], output_dir="outputs/toy", max_epoch=8, avg_nbest_model=3)
