"""Reads a YAML recipe and its overrides with Hydra."""

import io
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ds_train.utils.errors import UserError, closest, one_line
from ds_train.utils.redaction import remember_secrets
from ds_train.utils.text import read_text

Recipe = dict[str, Any]

_NAME_IN_HYDRA = "the_recipe_given_to_ds_train"  # a file of this name beside the recipe would be read instead
_PACKAGE_HEADER = re.compile(r"\s*#\s*@package\s+(\S+)")


def load_recipe(config_path: str | None, config_name: str | None, overrides: Sequence[str]) -> Recipe:
    """Read a YAML recipe, apply the command line's overrides, and return it as a dict with `${...}` resolved.

    Without `config_name`, the recipe is only the overrides. Raise a UserError if it cannot be read.
    """
    try:
        composed = _compose(config_path, config_name, list(overrides))
        recipe: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OverrideParseException as error:
        raise UserError(
            f"cannot read the override {error.override}\n"
            "  Write ++key=value, and quote a value with special characters: ++key=\"'a b,c'\""
        ) from error
    except RecursionError:
        raise UserError(f"recipe {config_name}: nested too deeply") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise UserError(f"recipe {config_name}, line {line}: not valid YAML: {error.problem}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        raise UserError(f"cannot read the recipe: {one_line(error)}") from error
    remember_secrets(recipe)
    return recipe


def refers_to(name: str, config_path: str | None, config_name: str | None, overrides: Sequence[str]) -> bool:
    """Return whether a `${...}` in the recipe or its overrides refers to the dotted key `name`.

    A reference to a section that holds the key, or to a key below it, counts too.
    """
    unresolved = OmegaConf.to_yaml(_compose(config_path, config_name, list(overrides)))
    references = re.findall(r"\$\{\s*\.*([\w.]+)", unresolved)
    return any(f".{each}." in f".{name}." or f".{name}." in f".{each}." for each in references)


def value_at(recipe: Recipe, name: str) -> Any:
    """Return the value of a dotted name such as `optim_conf.lr`, or None if the recipe does not have it."""
    value: Any = recipe
    for part in name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def names_overlap(one: str, other: str) -> bool:
    """Return whether two dotted names are the same, or one is a section that holds the other."""
    return f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")


def _compose(config_path: str | None, config_name: str | None, overrides: list[str]) -> DictConfig:
    """Combine the recipe file, its `defaults` and the overrides with Hydra, without resolving `${...}`."""
    if not config_name:
        with hydra.initialize(version_base=None):
            return hydra.compose(None, overrides)

    # Hydra itself reads only UTF-8, so it is handed the parsed recipe. It still finds `defaults` in the folder.
    path = _find_recipe(config_path, config_name)
    text = read_text(path)
    header = _PACKAGE_HEADER.match(text)  # a comment to YAML, but Hydra puts the file's keys under that name
    package = header[1] if header else None
    ConfigStore.instance().store(_NAME_IN_HYDRA, OmegaConf.load(io.StringIO(text)), package=package)
    with hydra.initialize_config_dir(str(path.parent), version_base=None):
        return hydra.compose(_NAME_IN_HYDRA, overrides)


def _find_recipe(config_path: str | None, config_name: str) -> Path:
    """Return the recipe file's path, or raise a UserError.

    A relative path is tried from the current folder, and then from the script's folder.
    """
    # FunASR resolves a relative folder against its script; people expect the current folder.
    from_here = Path.cwd() / (config_path or "")
    from_script = Path(sys.argv[0]).resolve().parent / (config_path or "")
    for folder in (from_here, from_script):
        for name in (config_name, f"{config_name}.yaml", f"{config_name}.yml"):
            if (folder / name).is_file():
                return (folder / name).absolute()

    message = f"recipe {config_name} not found in {from_here}."
    match = closest(config_name, [path.stem for path in from_here.glob("*.yaml")])
    if match:
        message += f" Did you mean {match}?"
    raise UserError(message)


def flattened(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of a nested recipe with its dotted name."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
