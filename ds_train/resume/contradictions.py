"""Refuses a command whose settings contradict the run in its output folder.

Otherwise that run's results would be reported as if they came from the new settings.
"""

from collections.abc import Iterator
from pathlib import Path

from ds_train.checkpoint.ledger import SettingsRecord, StartRecord
from ds_train.config.setting_classes import SettingClass, class_of
from ds_train.utils.errors import UserError

_ACCUMULATION = "train_conf.accum_grad"
_CHANGES_SHOWN = 5
_LONGEST_VALUE_SHOWN = 80


def require_same_run(then: SettingsRecord, now: SettingsRecord, folder: Path) -> None:
    """Raise a UserError if the starting weights, or a setting that defines the run, differ from the stored run's."""
    changes = list(_start_differences(then.start, now.start))
    changes += [
        _describe_change(name, then, now) for name in _changed_settings(then, now) if _contradicts(name, then, now)
    ]
    if changes:
        raise another_run_error(folder, changes)


def another_run_error(folder: Path, changes: list[str]) -> UserError:
    """Return the error for a command that differs from the output folder's run in the listed ways."""
    return UserError(
        f"{folder} holds another run: {_join_changes(changes)}.\n"
        "  Choose a new output_dir for this one. To carry on with that run, give its settings again."
    )


def require_nothing_left_to_apply(
    then: SettingsRecord, now: SettingsRecord, folder: Path, limit: str = "max_epoch"
) -> None:
    """Raise a UserError if the training settings, data or starting weights differ from the stored run's.

    Call this only for a run that has no steps left. `limit` names the setting that ended the run.
    """
    changes = [_describe_change(name, then, now) for name in _changed_settings(then, now)]
    if then.training_data and now.training_data and then.training_data != now.training_data:
        changes.insert(0, "the training data (train_data_set_list) is not what it was trained on")
    if then.start.fingerprint and now.start.fingerprint == "":
        changes.insert(0, f"it started from {then.start.name}, and this command names no weights")
    if now.start.difference:
        changes.insert(0, now.start.difference)
    if changes:
        raise no_steps_left_error(folder, changes, limit)


def no_steps_left_error(folder: Path, changes: list[str], limit: str) -> UserError:
    """Return the error for changes that cannot apply, because the run has reached the setting named by `limit`."""
    return UserError(
        f"the run in {folder} has no steps left, so nothing would be trained with these settings: "
        f"{_join_changes(changes)}.\n"
        f"  Choose a new output_dir to train anew, or raise train_conf.{limit} to carry on."
    )


def _start_differences(then: StartRecord, now: StartRecord) -> Iterator[str]:
    """Yield a description of each way in which the starting weights differ from the stored run's."""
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
    if now.resumed_from and not _may_be_same_checkpoint(then.resumed_from, now.resumed_from):
        yield f"it did not begin at train_conf.resume={now.resumed_from}"


def _may_be_same_checkpoint(then: str, now: str) -> bool:
    """Return whether two values of `train_conf.resume` may name one checkpoint.

    An earlier path that no longer exists may have been moved, so it counts as the same.
    """
    if not then:
        return False
    earlier = Path(then).expanduser()
    return not earlier.exists() or earlier.resolve() == Path(now).expanduser().resolve()


def _changed_settings(then: SettingsRecord, now: SettingsRecord) -> list[str]:
    """Return the names of the settings that the user has changed.

    A setting that the user gave in neither run is left out, because only its default has changed.
    """
    names = []
    for name in dict.fromkeys([*now.given, *then.given]):
        is_same_value = then.values.get(name, "null") == now.values.get(name, "null")
        is_same_file = name in then.files and then.files[name] == now.files.get(name)
        is_same_step = name == _ACCUMULATION and then.batches_per_step == now.batches_per_step
        if not (is_same_value or is_same_file or is_same_step):
            names.append(name)
    return names


def _contradicts(name: str, then: SettingsRecord, now: SettingsRecord) -> bool:
    """Return whether a setting that looks changed must stay fixed for the whole run, and certainly differs.

    Return False if either run has no recorded value, or if both set it and only one value was found as a file: the
    setting may then be the same.
    """
    if name not in then.values or name not in now.values:
        return False
    is_comparable = (name in then.files) == (name in now.files) or "null" in _old_and_new(name, then, now)
    return is_comparable and class_of(name) is SettingClass.DEFINES_THE_RUN


def _old_and_new(name: str, then: SettingsRecord, now: SettingsRecord) -> tuple[str, str]:
    """Return a setting's old and new value as two JSON texts. A missing value is "null"."""
    return then.values.get(name, "null"), now.values.get(name, "null")


def _describe_change(name: str, then: SettingsRecord, now: SettingsRecord) -> str:
    """Return a phrase that gives a setting's old and new value."""
    before, after = map(_format_value, _old_and_new(name, then, now))
    return f"{name} was {before} and is now {after}"


def _format_value(value: str) -> str:
    """Format a JSON text for a message: without quotes, cut short if it is long, and "not set" for null."""
    if value == "null":
        return "not set"
    return value.strip('"')[:_LONGEST_VALUE_SHOWN]


def _join_changes(changes: list[str]) -> str:
    """Join the first few changes into one text, and say how many more there are."""
    text = "; ".join(changes[:_CHANGES_SHOWN])
    if len(changes) > _CHANGES_SHOWN:
        text += f"; and {len(changes) - _CHANGES_SHOWN} more"
    return text
