"""`ds-train doctor`: tests a machine or a cluster."""

import argparse

from ds_train.checkpoint.exports import require_writable_place
from ds_train.doctor import output
from ds_train.doctor.examination import examine


def run(arguments: argparse.Namespace) -> int:
    """Test the machine or cluster, and print the findings. Return 1 if a check has failed, and otherwise 0."""
    if arguments.folder is not None:
        require_writable_place(arguments.folder, "The test writes files, so name another folder.")
    printer = output.Printer(as_json=arguments.json)
    report = examine(arguments.folder, arguments.timeout, printer.show, times_steps=not arguments.no_speed)
    if report.ok:
        return 0
    return 1
