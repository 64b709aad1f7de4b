"""Reads what a run left, as docs/checkpoints.md describes it."""

import csv
import json
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def weights_in(path):
    return torch.load(path, map_location="cpu", weights_only=True)["state_dict"]


def mean_of(*models):
    return {name: sum(model[name] for model in models) / len(models) for name in models[0]}


def assert_close(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)


def assert_identical(actual, expected):
    assert_close(actual, expected, tolerance=0)


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def metrics(output, kind):
    return [row for row in json_lines(output / "metrics.jsonl") if row["kind"] == kind]


def csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def curve(folder, tag):
    """Each (step, value) of one TensorBoard curve, read with TensorBoard's own loader."""
    points = []
    for path in folder.glob("*tfevents*"):
        for event in LegacyEventFileLoader(str(path)).Load():
            points += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
    return sorted(points)
