"""Refuses a command that would pass off an earlier run's results as its own."""

from collections.abc import Iterator
from pathlib import Path

from ds_train.checkpoint.ledger import SettingsRecord, StartRecord
from ds_train.config.setting_classes import SettingClass, class_of
from ds_train.utils.errors import UserError

_ACCUMULATION = "train_conf.accum_grad"
_CHANGES_SHOWN = 5
_LONGEST_VALUE_SHOWN = 80


def require_same_run(then: SettingsRecord, now: SettingsRecord, folder: Path) -> None:
    """Refuse a start whose weights, labels or features are not those of the run in the output folder."""
    changes = list(_other_start(then.start, now.start))
    changes += [_describe(name, then, now) for name in _changed(then, now) if _contradicts(name, then, now)]
    if changes:
        raise another_run(folder, changes)


def another_run(folder: Path, changes: list[str]) -> UserError:
    """Return the error for a command that contradicts the run in the output folder in these ways."""
    return UserError(
        f"{folder} holds another run: {_joined(changes)}.\n"
        "  Choose a new output_dir for this one. To carry on with that run, give its settings again."
    )


def require_nothing_left_to_apply(
    then: SettingsRecord, now: SettingsRecord, folder: Path, limit: str = "max_epoch"
) -> None:
    """For a run with no steps left: refuse a change that only further steps could act on."""
    changes = [_describe(name, then, now) for name in _changed(then, now)]
    if then.training_data and now.training_data and then.training_data != now.training_data:
        changes.insert(0, "the training data (train_data_set_list) is not what it was trained on")
    if then.start.fingerprint and now.start.fingerprint == "":
        changes.insert(0, f"it started from {then.start.name}, and this command names no weights")
    if changes:
        raise no_steps_left(folder, changes, limit)


def no_steps_left(folder: Path, changes: list[str], limit: str) -> UserError:
    """Return the error for changes that cannot apply, because the run has reached the setting named by `limit`."""
    return UserError(
        f"the run in {folder} has no steps left, so nothing would be trained with these settings: "
        f"{_joined(changes)}.\n"
        f"  Choose a new output_dir to train anew, or raise train_conf.{limit} to carry on."
    )


def _other_start(then: StartRecord, now: StartRecord) -> Iterator[str]:
    if then.fingerprint is None:  # the release that began the run kept no record
        return
    was = f"it started from {then.name or 'random weights'}"
    if now.fingerprint and now.fingerprint != then.fingerprint:
        if now.name == then.name:
            yield f"{was}, which now gives other weights (the file, its revision, scope_map or excludes has changed)"
        else:
            yield f"{was}, and {now.name} has other weights"
    if now.is_missing and now.name not in (then.name, *then.paths):
        yield f"{was}, and {now.name} is not found"
    if now.resumed_from and not _may_be_the_same(then.resumed_from, now.resumed_from):
        yield f"it did not begin at train_conf.resume={now.resumed_from}"


def _may_be_the_same(then: str, now: str) -> bool:
    """Whether two values of `train_conf.resume` may name one checkpoint. A path that is gone may have been moved."""
    if not then:
        return False
    earlier = Path(then).expanduser()
    return not earlier.exists() or earlier.resolve() == Path(now).expanduser().resolve()


def _changed(then: SettingsRecord, now: SettingsRecord) -> list[str]:
    """The settings that the user has changed. One that the user gave neither time has only a new default."""
    names = []
    for name in dict.fromkeys([*now.given, *then.given]):
        is_same_value = then.values.get(name, "null") == now.values.get(name, "null")
        is_same_file = name in then.files and then.files[name] == now.files.get(name)
        is_same_step = name == _ACCUMULATION and then.batches_per_step == now.batches_per_step
        if not (is_same_value or is_same_file or is_same_step):
            names.append(name)
    return names


def _contradicts(name: str, then: SettingsRecord, now: SettingsRecord) -> bool:
    """Where one side leaves an option to its class's default, or names no file here, the two may yet be equal."""
    if name not in then.values or name not in now.values:
        return False
    is_comparable = (name in then.files) == (name in now.files) or "null" in _both(name, then, now)
    return is_comparable and class_of(name) is SettingClass.DEFINES_THE_RUN


def _both(name: str, then: SettingsRecord, now: SettingsRecord) -> tuple[str, str]:
    return then.values.get(name, "null"), now.values.get(name, "null")


def _describe(name: str, then: SettingsRecord, now: SettingsRecord) -> str:
    before, after = map(_shown, _both(name, then, now))
    return f"{name} was {before} and is now {after}"


def _shown(value: str) -> str:
    if value == "null":
        return "not set"
    return value.strip('"')[:_LONGEST_VALUE_SHOWN]


def _joined(changes: list[str]) -> str:
    text = "; ".join(changes[:_CHANGES_SHOWN])
    if len(changes) > _CHANGES_SHOWN:
        text += f"; and {len(changes) - _CHANGES_SHOWN} more"
    return text
