"""`ds-train check`: everything that start-up checks, and what takes too long for that."""

import argparse

from ds_train.cli.train import start
from ds_train.errors import UserError
from ds_train.log import log


def run(arguments: argparse.Namespace) -> int:
    recipe = start(arguments)
    from ds_train.build import job_from_recipe, rehearse

    job, built = job_from_recipe(recipe, arguments.deepspeed_config)
    rehearse(job)
    from ds_train.funasr_compat.audit import check_data
    from ds_train.loop.estimates import check_disk, print_memory

    problems = [*check_data(job, built), *check_disk(job)]
    print_memory(job)
    if problems:
        heading = f"{len(problems)} problem{'s' * (len(problems) > 1)} would stop or spoil the run:"
        raise UserError("\n  ".join([heading, *problems]))
    log.info("\nnothing found that would stop or spoil the run")
    return 0
