"""`ds-train check`: everything that start-up checks, and what takes too long for that."""

import argparse

from ds_train.cli.train import read_recipe, start
from ds_train.utils.errors import UserError
from ds_train.utils.log import log


def run(arguments: argparse.Namespace) -> int:
    recipe, mistake = read_recipe(arguments)
    start(recipe, mistake)
    # These import DeepSpeed, which has to wait until the recipe has chosen the device.
    from ds_train.speech.checks.audit import check_data
    from ds_train.startup.estimates import check_disk, print_memory
    from ds_train.startup.from_recipe import job_from_recipe
    from ds_train.startup.sequence import rehearse

    unplanned, model = job_from_recipe(recipe, arguments.deepspeed_config)
    job, precision = rehearse(unplanned)

    assert job.data is not None
    problems = list(check_data(job.data.training, job.data.validation, job.settings, model.vocabularies()))
    problems += check_disk(job)
    print_memory(job, precision)

    if problems:
        noun = "problem" if len(problems) == 1 else "problems"
        heading = f"{len(problems)} {noun} would stop or spoil the run:"
        raise UserError("\n  ".join([heading, *problems]))
    log.info("\nnothing found that would stop or spoil the run")
    return 0
