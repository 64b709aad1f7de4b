"""report.html, at the end of training."""

from ds_train.hooks.base import Hook
from ds_train.hooks.events import Run, RunResult
from ds_train.log import log
from ds_train.report.page import REPORT_NAME, write_report


class Report(Hook):
    """Writes the run's HTML report when training ends, unless a signal stopped it."""

    priority = 90

    def after_train(self, run: Run, result: RunResult) -> None:
        if result.signal is None:
            path = run.output_dir / REPORT_NAME
            write_report([run.output_dir], path)
            log.info(f"report: {path}")
