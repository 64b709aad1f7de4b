"""Chooses SenseVoice's tags for a clip in a runtime, as its model in torch does."""

from typing import Any

from ds_train.config.recipe import Recipe
from ds_train.speech.corpus import languages
from ds_train.utils.log import warn_once

LANGUAGES = ("auto", "zh", "en", "yue", "ja", "ko")


def tags_for(defaults: Recipe, language: str = "", use_itn: bool | None = None) -> dict[str, Any]:
    """Return the `language`, which is `auto` if the model does not know it, and `use_itn`."""
    code = languages.code_of(language or str(defaults.get("language") or "auto"))
    if code not in LANGUAGES and not language:
        warn_once(f"the runtime does not know the language {code}, and will guess. It knows {', '.join(LANGUAGES)}.")
    if use_itn is None:
        use_itn = bool(defaults.get("use_itn", defaults.get("text_norm") == "withitn"))
    return {"language": code if code in LANGUAGES else "auto", "use_itn": use_itn}
