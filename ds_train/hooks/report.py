"""Writes report.html after each validation and save, and at the end of the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from ds_train.checkpoint.folder import REPORT
from ds_train.hooks.base import Hook
from ds_train.hooks.events import Run, RunResult, SaveReport, ValidationReport
from ds_train.monitoring.report.examples import Example, add_examples
from ds_train.monitoring.report.page import write_report
from ds_train.utils.log import log, warn_once
from ds_train.utils.text import printable


class Report(Hook):
    """Keeps the run's HTML report, and the utterances that it shows, up to date."""

    priority = 90

    def __init__(self, last_set: str) -> None:
        self._last_set = last_set

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        """Store the set's example transcripts, and write report.html after the last validation set."""
        examples = [
            Example(
                key=printable(each.key),
                reference=printable(each.reference),
                hypotheses={run.progress.step: printable(each.hypothesis)},
            )
            for each in report.examples
        ]
        with _warn_on_write_error():
            if examples:
                add_examples(run.output_dir, report.set_name, examples)
            if report.set_name == self._last_set:
                self.write(run)

    def after_save(self, run: Run, report: SaveReport) -> None:
        """Write report.html again if a weight file was saved, because the ledger now ranks that checkpoint."""
        if report.weights:
            with _warn_on_write_error():
                self.write(run)

    def after_train(self, run: Run, result: RunResult) -> None:
        """Write the final report.html and log its path, unless the run was stopped."""
        if result.signal is None:  # a run that was asked to stop may be killed soon
            with _warn_on_write_error():
                self.write(run)
                log.info(f"report: {run.output_dir / REPORT}")

    def write(self, run: Run) -> None:
        """Write the run's report.html."""
        write_report([run.output_dir], run.output_dir / REPORT)


@contextmanager
def _warn_on_write_error() -> Iterator[None]:
    """Turn an OSError in the block into a warning, so that a failure to write the report does not end the run."""
    try:
        yield
    except OSError as error:
        warn_once(f"{REPORT} cannot be written: {error.strerror}")
