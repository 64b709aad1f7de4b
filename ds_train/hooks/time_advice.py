"""What the end of a run says about its time: where it went, and what to change."""

from collections.abc import Mapping

from ds_train.config.settings import Settings

TOLERATED_WAIT = 0.1  # for data, as a share of the time
_TOLERATED_PAUSES = 0.2  # for validation, or for saves
_PHASES = {
    "forward_time": "forward",
    "backward_time": "backward",
    "optim_time": "optimizer and waiting for devices",
    "data_load": "waiting for data",
    "validation": "validation",
    "save_pause": "saves",
}


def where_time_went(seconds: Mapping[str, float], settings: Settings, *, could_compile: bool) -> str:
    total = sum(seconds.get(phase, 0.0) for phase in _PHASES)
    shares = {phase: seconds.get(phase, 0.0) / total for phase in _PHASES}
    parts = ", ".join(f"{shares[phase]:.0%} {words}" for phase, words in _PHASES.items())
    return f"time: {parts}. {_advice(shares, settings, could_compile)}"


def for_slow_data(settings: Settings) -> str:
    return (
        f"Raise dataset_conf.num_workers (now {settings.dataset_conf.num_workers}) if cores are free, "
        "or keep the audio on a local disk as WAV at the model's rate."
    )


def _advice(shares: Mapping[str, float], settings: Settings, could_compile: bool) -> str:
    train_conf = settings.train_conf
    if shares["data_load"] > TOLERATED_WAIT:
        return for_slow_data(settings)
    if shares["validation"] > _TOLERATED_PAUSES:
        return "Use a smaller validation set: it is scored at each save and at the end of each epoch."
    if shares["save_pause"] > _TOLERATED_PAUSES:
        return "Put output_dir on a faster disk."
    if not train_conf.fast:
        return "For faster steps, try train_conf.fast=true."
    if could_compile and not train_conf.compile:
        return "For faster steps, try train_conf.compile=true."
    return "For more audio per second, try a larger dataset_conf.batch_size."
