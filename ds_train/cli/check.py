"""`ds-train check`: runs every check of start-up, and the slower checks that start-up leaves out."""

import argparse

from ds_train.cli.train import read_recipe, start
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.text import counted


def run(arguments: argparse.Namespace) -> int:
    """Check the command line's recipe, data and disk space without training, and print memory estimates.

    Return 0, or raise a UserError that lists the problems.
    """
    recipe, mistake = read_recipe(arguments)
    start(recipe, mistake)
    # These import DeepSpeed, which has to wait until the recipe has chosen the device.
    from ds_train.speech.checks.audit import check_data
    from ds_train.startup.estimates import check_disk, print_memory
    from ds_train.startup.from_recipe import job_from_recipe
    from ds_train.startup.sequence import check_job

    unplanned, model = job_from_recipe(recipe, arguments.deepspeed_config)
    job, precision = check_job(unplanned)

    assert job.data is not None
    problems = list(check_data(job.data.training, job.data.validation, job.settings, model.vocabularies()))
    problems += check_disk(job)
    print_memory(job, precision)

    if problems:
        heading = f"{counted(len(problems), 'problem')} would stop or spoil the run:"
        raise UserError("\n  ".join([heading, *problems]))
    log.info("\nnothing found that would stop or spoil the run")
    return 0
