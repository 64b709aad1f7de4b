"""`ds-train train`."""

import argparse

from ds_train import distributed, placement
from ds_train.config.recipe import Recipe, load_recipe
from ds_train.errors import UserError
from ds_train.signals import exit_status
from ds_train.startup.process import start_process


def run(arguments: argparse.Namespace) -> int:
    recipe = read_recipe_and_start(arguments)
    # These import DeepSpeed, which has to wait until the recipe has chosen the device.
    from ds_train.startup.from_recipe import job_from_recipe
    from ds_train.startup.sequence import open_trainer

    job, _ = job_from_recipe(recipe, arguments.deepspeed_config)
    with open_trainer(job) as trainer:
        result = trainer.fit()
    if result.signal:
        return exit_status(result.signal)
    return 0


def read_recipe_and_start(arguments: argparse.Namespace) -> Recipe:
    """On several ranks, a mistake in the recipe waits for the process group, so that it is printed once."""
    recipe: Recipe = {}
    mistake = None
    try:
        recipe = load_recipe(arguments.config_path, arguments.config_name, arguments.overrides)
    except UserError as error:
        if placement.discover().world_size == 1:
            raise
        mistake = error

    device = str(recipe.get("device") or "")
    start_process(keep_freed_memory=True, device=device, dist_backend=recipe.get("backend"))
    with distributed.together():
        if mistake:
            raise mistake
    return recipe
