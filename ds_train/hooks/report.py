"""report.html, at the end of training."""

from ds_train.hooks.base import Hook
from ds_train.hooks.events import Run, RunResult
from ds_train.log import log
from ds_train.report.page import REPORT_NAME, write_report


class Report(Hook):
    priority = 90

    def after_train(self, run: Run, result: RunResult) -> None:
        if result.signal is None:
            write_report([run.output_dir], run.output_dir / REPORT_NAME)
            log.info(f"report: {run.output_dir / REPORT_NAME}")
