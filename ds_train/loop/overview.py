"""The short summary that start-up prints."""

from torch import nn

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
    rows = [("model", _model(job.model)), ("engine", _engine(config))]
    warnings = [note for corpus in job.feeds.corpora for note in preflight.filter_notes(corpus)]
    if is_emulated(compute_dtype(config)):
        warnings.append(f"this CPU has no instructions for {config.precision.value}, which makes it slower than fp32")
    if feed := job.feeds.training:
        rows.append(("train", _size(feed.corpus, job.settings.seed)))
        rows += [(name, _size(other.corpus, job.settings.seed)) for name, other in job.feeds.validation.items()]
        with distributed.together():
            rate, is_too_low = preflight.learning_rate_note(optimization, job.model, job.total_steps)
        steps = f"{feed.steps_per_epoch:,} steps per epoch, {job.settings.train_conf.max_epoch} epochs"
        rows.append(("steps", steps if is_too_low else f"{steps}; {rate}"))
        if is_too_low:
            warnings.append(rate)
        if not job.feeds.validation:
            warnings.append("there is no validation set, so the newest checkpoints count as the best")
    rows.append(("output", str(job.settings.output_dir)))
    width = max(len(label) for label, _ in rows)
    log.info("\n".join(f"{label:<{width}}  {text}" for label, text in rows))
    for warning in warnings:
        log.warning(warning)


def _model(model: nn.Module) -> str:
    text = f"{type(model).__name__}, {_count(sum(parameter.numel() for parameter in model.parameters()))} parameters"
    frozen = [parameter.numel() for parameter in model.parameters() if not parameter.requires_grad]
    return f"{text}; {len(frozen)} tensors frozen, with {_count(sum(frozen))} of them" if frozen else text


def _engine(config: EngineConfig) -> str:
    ranks = "1 rank" if distributed.world_size() == 1 else f"{distributed.world_size()} ranks"
    stage = f"ZeRO stage {config.stage}" + (" with offload" if config.offloads else "")
    return f"{ranks} on {runtime.device().type}, {stage}, {config.precision.value}, accum_grad {config.accum_grad}"


def _size(corpus: Corpus, seed: int) -> str:
    hours = corpus.hours(corpus.usable())
    text = f"{corpus.size:,} utterances, {hours:.2f} hours" if hours else f"{corpus.size:,} items"
    if corpus.slices > 1:
        text += f", in {corpus.slices} slices"
    shown = sum(len(corpus.members(seed, 0, number)) for number in range(corpus.slices))
    return text if shown == corpus.size else f"{text}; {shown:,} shown per epoch"


def _count(number: int) -> str:
    return f"{number / 1e6:,.2f}M" if number >= 100_000 else f"{number:,}"
