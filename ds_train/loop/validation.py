"""Validation: each utterance once, in batches that do not depend on the world size."""

import math
from collections.abc import Callable, Iterable, Mapping

import torch

from ds_train import distributed
from ds_train.checkpoint.weights import Weights
from ds_train.data.bad_data import BadData
from ds_train.data.batches import Window
from ds_train.data.corpus import Corpus
from ds_train.data.feed import ValidationFeed
from ds_train.hooks.events import ValidationReport
from ds_train.log import log
from ds_train.loop.decoding import Decoding, from_all_ranks
from ds_train.loop.step import Stepper
from ds_train.metrics.error_rates import character_errors, word_errors
from ds_train.metrics.totals import Tally

_EXAMPLES = 5


class Validator:
    def __init__(
        self, stepper: Stepper, feeds: Mapping[str, ValidationFeed], bad_data: BadData, decoding: Decoding | None
    ) -> None:
        self._stepper = stepper
        self._feeds = feeds
        self._bad_data = bad_data
        self._decoding = decoding
        self.loaders: Callable[[], Mapping[str, Iterable[Window]]] = dict  # sets whose batches the caller brings

    def reports(self, weights: Weights | None = None) -> Iterable[ValidationReport]:
        """Scores the live model. `weights` are the ones that it holds, if the caller has them at hand."""
        engine, watchdog = self._stepper.engine, self._stepper.watchdog
        if self._decoding and self._feeds:
            distributed.synchronize_params(engine.model, buffers_only=True)
            self._decoding.transcriber.load(weights or engine.full_weights(on_every_rank=True))
        for name, feed in self._feeds.items():
            report = self._score(name, feed.windows(), feed.corpus)
            if self._decoding:
                mine = self._decoding.transcribe(feed.corpus, watchdog.beating)
                with watchdog.patient():
                    rows = from_all_ranks(mine)
                rates = {"cer": character_errors(rows).percent, "wer": word_errors(rows).percent}
                report = ValidationReport(name, report.stats | rates, report.utterances, rows[:_EXAMPLES])
            yield report
        yield from (self._score(name, windows) for name, windows in self.loaders().items())

    def _score(self, name: str, windows: Iterable[Window], corpus: Corpus | None = None) -> ValidationReport:
        stepper, engine = self._stepper, self._stepper.engine
        tally, utterances = Tally(engine.device), 0
        unreadable: list[tuple[int, str]] = []
        non_finite = torch.zeros(1, dtype=torch.float64, device=engine.device)
        distributed.synchronize_params(engine.model, buffers_only=True)
        engine.model.eval()
        with torch.no_grad():
            for window in windows:
                unreadable += window.unreadable
                # Only stage 3 needs every rank to run as many forwards as the others.
                for batch in (batch for batch in window.batches if not batch.is_filler or engine.config.stage == 3):
                    with stepper.running(batch):
                        output, _ = stepper.forward(batch, tally)
                    if not batch.is_filler:
                        utterances += len(batch.keys)
                        non_finite += ~output.loss.isfinite()
        engine.model.train()
        engine.take_route()
        with stepper.watchdog.patient():
            unreadable = [item for part in distributed.gather(unreadable) for item in part]
        reduced = stepper.reducer.reduce(tally, torch.cat([non_finite, torch.full_like(non_finite, utterances)]))
        if corpus is not None:
            self._bad_data.report(corpus, unreadable)
        if reduced.counts[0]:
            log.warning(
                f"{reduced.counts[0]:.0f} batches of {name} have a loss that is not finite; the mean is without them"
            )
        # A model's own cer and wer are teacher-forced fractions; these names are for decoded error rates.
        stats = {f"model_{key}" if key in ("cer", "wer") else key: x for key, x in reduced.everyone.means().items()}
        return ValidationReport(name, {"loss": math.nan} | stats, int(reduced.counts[1]))
