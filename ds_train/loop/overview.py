"""The short summary that start-up prints."""

from ds_train import distributed
from ds_train.config.zero import EngineConfig
from ds_train.data.corpus import Corpus
from ds_train.engine import runtime
from ds_train.engine.emulation import is_emulated
from ds_train.engine.optimizers import Optimization
from ds_train.engine.precision import compute_dtype
from ds_train.log import log
from ds_train.loop import preflight
from ds_train.loop.job import Job


def print_overview(job: Job, config: EngineConfig, optimization: Optimization) -> None:
    parameters = list(job.model.parameters())
    frozen = [parameter.numel() for parameter in parameters if not parameter.requires_grad]
    total, ranks = sum(parameter.numel() for parameter in parameters), distributed.world_size()
    rows = [
        (
            "model",
            f"{type(job.model).__name__}, {_count(total)} parameters"
            + f"; {len(frozen)} tensors frozen, with {_count(sum(frozen))} of them" * bool(frozen),
        ),
        (
            "engine",
            f"{ranks} rank{'s' * (ranks > 1)} on {runtime.device().type}, ZeRO stage {config.stage}"
            f"{' with offload' * config.offloads}, {config.precision.value}, accum_grad {config.accum_grad}",
        ),
    ]
    warnings = [note for corpus in job.feeds.corpora for note in preflight.filter_notes(corpus)]
    if is_emulated(compute_dtype(config)):
        warnings.append(f"this CPU has no instructions for {config.precision.value}, which makes it slower than fp32")
    if feed := job.feeds.training:
        rows.append(("train", _size(feed.corpus, job.settings.seed)))
        rows += [(name, _size(other.corpus, job.settings.seed)) for name, other in job.feeds.validation.items()]
        with distributed.together():
            rate, is_too_low = preflight.learning_rate_note(optimization, job.model, job.total_steps)
        epochs = job.settings.train_conf.max_epoch
        rows.append(
            ("steps", f"{feed.steps_per_epoch:,} steps per epoch, {epochs} epochs" + f"; {rate}" * (not is_too_low))
        )
        warnings += [rate] * is_too_low
        warnings += ["there is no validation set, so the newest checkpoints count as the best"] * (
            not job.feeds.validation
        )
    rows.append(("output", str(job.settings.output_dir)))
    width = max(len(label) for label, _ in rows)
    log.info("\n".join(f"{label:<{width}}  {text}" for label, text in rows))
    for warning in warnings:
        log.warning(warning)


def _size(corpus: Corpus, seed: int) -> str:
    hours = corpus.hours(corpus.usable())
    shown = sum(len(corpus.members(seed, 0, number)) for number in range(corpus.slices))
    text = f"{corpus.size:,} utterances, {hours:.2f} hours" if hours else f"{corpus.size:,} items"
    return (
        text
        + f", in {corpus.slices} slices" * (corpus.slices > 1)
        + f"; {shown:,} shown per epoch" * (shown != corpus.size)
    )


def _count(number: int) -> str:
    return f"{number / 1e6:,.2f}M" if number >= 100_000 else f"{number:,}"
