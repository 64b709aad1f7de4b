"""`ds-train report`."""

import argparse

from ds_train.checkpoint.exports import require_writable_place
from ds_train.checkpoint.folder import REPORT, RunFolder
from ds_train.log import log
from ds_train.report.page import write_report


def run(arguments: argparse.Namespace) -> int:
    path = arguments.output
    if path is None:
        path = RunFolder.existing(arguments.output_dirs[0]).path / REPORT
    require_writable_place(path, "Choose another place with --output.")
    write_report(arguments.output_dirs, path)
    log.info(f"wrote {path}")
    return 0
