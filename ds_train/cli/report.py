"""`ds-train report`: writes an HTML page about one or more runs."""

import argparse

from ds_train.checkpoint.exports import require_writable_place
from ds_train.checkpoint.folder import REPORT, RunFolder
from ds_train.monitoring.report.page import write_report
from ds_train.utils.log import log


def run(arguments: argparse.Namespace) -> int:
    """Write an HTML report of the runs in the given output folders, and return 0."""
    path = arguments.output
    if path is None:
        path = RunFolder.existing(arguments.output_dirs[0]).path / REPORT
    require_writable_place(path, "Choose another place with --output.")
    write_report(arguments.output_dirs, path)
    log.info(f"wrote {path}")
    return 0
