"""Logs a run's curves to Weights & Biases."""

import os
import sys
from typing import Any

from ds_train.config.settings import TrainSettings
from ds_train.hooks.base import Hook
from ds_train.hooks.events import Run, StepReport, ValidationReport
from ds_train.hooks.tensorboard import step_curves, validation_curves
from ds_train.utils.errors import UserError
from ds_train.utils.redaction import has_secret, redacted


class WeightsAndBiases(Hook):
    """Logs the curves to W&B, if `train_conf.use_wandb` is set. A resumed run continues the same W&B run."""

    def __init__(self, settings: TrainSettings) -> None:
        try:
            import wandb
        except ImportError:
            raise UserError("train_conf.use_wandb needs the extra `wandb`: pip install wandb") from None
        self._wandb = wandb
        self._settings = settings
        self._resumed_id: str | None = None
        self._wandb_run: Any = None

    def before_train(self, run: Run) -> None:
        """Start the W&B run, or continue the resumed one, with secrets removed from its config."""
        settings = self._settings
        if settings.wandb_token:
            os.environ["WANDB_API_KEY"] = settings.wandb_token
        # W&B's metadata includes the command line, so turn it off if that may hold a secret.
        hides_command_line = bool(settings.wandb_token) or has_secret(" ".join(sys.argv))
        self._wandb_run = self._wandb.init(
            project=settings.wandb_project,
            entity=settings.wandb_team,
            name=settings.wandb_exp_name,
            config=redacted(settings.model_dump()),
            dir=run.output_dir,
            id=self._resumed_id,
            resume="allow",
            job_type="training",
            settings=self._wandb.Settings(console="off", x_disable_meta=hides_command_line),
        )

    def after_step(self, run: Run, report: StepReport) -> None:
        """Send the step's stats, learning rate and gradient norm to W&B, if the step is logged."""
        if report.is_logged:
            self._wandb_run.log(step_curves(report), step=run.progress.step)

    def after_validation(self, run: Run, report: ValidationReport) -> None:
        """Send one validation set's stats to W&B."""
        self._wandb_run.log(validation_curves(report), step=run.progress.step)

    def state_dict(self) -> dict[str, Any]:
        """Return the W&B run's id, so that a resumed run continues it."""
        return {"id": self._wandb_run.id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the id of the W&B run to continue."""
        self._resumed_id = state["id"]

    def close(self) -> None:
        """Finish the W&B run, if one was started."""
        if self._wandb_run is not None:
            self._wandb_run.finish()
