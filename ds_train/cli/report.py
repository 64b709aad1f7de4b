"""`ds-train report`."""

import argparse

from ds_train.checkpoint.folder import REPORT
from ds_train.log import log
from ds_train.report.page import write_report


def run(arguments: argparse.Namespace) -> int:
    path = arguments.output
    if path is None:
        path = arguments.output_dirs[0] / REPORT
    write_report(arguments.output_dirs, path)
    log.info(f"wrote {path}")
    return 0
