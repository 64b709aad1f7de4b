"""`ds-train train`."""

import argparse
import os

from ds_train import distributed
from ds_train.config.recipe import Recipe, load_recipe
from ds_train.errors import UserError
from ds_train.log import quietly
from ds_train.loop.stopping import launchers


def run(arguments: argparse.Namespace) -> int:
    launchers()
    recipe = start(arguments)
    from ds_train.build import job_from_recipe, open_trainer

    job, _ = job_from_recipe(recipe, arguments.deepspeed_config)
    with open_trainer(job) as trainer:
        result = trainer.fit(job.assets)
    return 128 + result.signal if result.signal else 0


def start(arguments: argparse.Namespace) -> Recipe:
    """Read the recipe and join the process group. A mistake waits for the group, so that it is printed once."""
    recipe, mistake = {}, None
    try:
        recipe = load_recipe(arguments.config_path, arguments.config_name, arguments.overrides)
    except UserError as error:
        mistake = error
    if mistake and distributed.discover().world_size == 1:
        raise mistake
    if recipe.get("device") == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    with quietly():
        from ds_train.engine import runtime
    runtime.start(recipe.get("backend"))
    with distributed.together():
        if mistake:
            raise mistake
    return recipe
