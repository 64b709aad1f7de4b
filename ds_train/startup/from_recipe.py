"""Builds a `Job` from a recipe, through the recipe's back end.

The recipe travels one way, and no stage changes it in place: a quick check of what the user typed, then resolving and
parsing, then the model, then the data.
"""

import random
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse
from pathlib import Path

import yaml

from ds_train import backends, distributed
from ds_train.backends.base import Backend, SpeechModel
from ds_train.checkpoint.folder import RECIPE, Assets, RunFolder
from ds_train.checkpoint.weights import Weights
from ds_train.config.engine_config import EngineConfig, load_engine_config
from ds_train.config.parsing import parse_settings, warn_of_unknown_keys
from ds_train.config.recipe import Recipe
from ds_train.config.settings import DataSettings, Settings
from ds_train.data.corpus import Corpus
from ds_train.data.dataset import evenly_spaced
from ds_train.data.seeds import fingerprint_of
from ds_train.engine import runtime
from ds_train.engine.deepspeed_config import check_config
from ds_train.metrics.stats import CER, ERROR_RATES, WER, primary_metric
from ds_train.model import meta_device
from ds_train.resume.origins import Origins
from ds_train.resume.record import record_settings, values_in_effect
from ds_train.speech.augmentation import Augmentation
from ds_train.speech.checks.inventory import require_named_columns
from ds_train.speech.checks.vocabulary import TextLoss, Vocabulary
from ds_train.speech.corpus.formats import find_manifests, find_paths
from ds_train.speech.corpus.source import ReadOptions
from ds_train.speech.dataset import SpeechDataset, fingerprint_of_audio
from ds_train.speech.scoring.decoding import SpeechDecoder
from ds_train.speech.scoring.error_rates import is_written_without_spaces
from ds_train.speech.word_lists import read_words
from ds_train.startup import held_out, starting_weights
from ds_train.startup.cuda_flags import set_cuda_flags
from ds_train.startup.job import Data, Job
from ds_train.startup.precision import choose_precision
from ds_train.startup.provenance import provenance_of
from ds_train.utils import log as logs
from ds_train.utils.errors import UserError
from ds_train.utils.log import announce, log

_TOLERATED_TEXT_LOSS = 0.01
_MOST_OF_THE_TEXT = 0.5
_TEXTS_SAMPLED = 5000
_RANKING = "avg_keep_nbest_models_type"


@dataclass(frozen=True)
class _ResolvedRecipe:
    """A recipe that has been merged with its base model's recipe and parsed, with the back end that builds it."""

    backend: Backend
    given: Recipe  # only what the user wrote
    recipe: Recipe
    settings: Settings
    engine_config: EngineConfig


def job_from_recipe(recipe: Recipe, json_path: str | None) -> tuple[Job, SpeechModel]:
    """Build the model and open the datasets that a recipe names, and return the job and the model.

    `json_path` is the command line's DeepSpeed config, if any. A mistake that only one rank meets stops them all.
    All ranks must call it.
    """
    began = time.monotonic()
    resolved = _resolve(recipe, json_path)
    backend, settings = resolved.backend, resolved.settings

    with distributed.together():
        optimization = backend.optimization(settings)
        announce("building the model")
        model, origins = _build_model(resolved)
        start = None
        if distributed.is_master():
            start = starting_weights.record_start(resolved.given, resolved.recipe, settings, backend, model)

        announce("reading the data")
        data = _open_data(model, settings)
        _require_given_columns(data, resolved.given)
        unspaced = [name for name, each in data.validation.items() if is_written_without_spaces(_sampled_texts(each))]
        assets = model.assets(settings.output_dir)
        if next(iter(data.validation), None) in unspaced and _ranks_by_wer_by_default(resolved):
            log.info("the validation text is written without spaces between words, so CER ranks the checkpoints")
            resolved, assets = _switch_to_cer(resolved, assets)
            settings = resolved.settings
        window = _base_window(resolved)
        provenance = provenance_of(resolved.given, resolved.recipe, settings, data.training, origins, window, unspaced)
    if resolved.engine_config.stage == 3:
        meta_device.take_loose_tensors_from_rank_0(model.module)

    start = distributed.from_master(start)
    assert start is not None
    with distributed.together():
        in_effect = values_in_effect(resolved.recipe, settings) | model.run_defining_settings(resolved.recipe)
        record = record_settings(resolved.given, in_effect, resolved.engine_config, data.training, start)
        decoder = _make_decoder(resolved, model) if settings.train_conf.decodes and data.validation else None

    can_read_start = start.fingerprint or settings.train_conf.max_forgetting is not None
    job = Job(
        model=model.module,
        settings=settings,
        engine_config=resolved.engine_config,
        optimization=optimization,
        data=data,
        passes=model.passes,
        fast_passes=model.fast_passes,
        find_stacks=model.find_stacks,
        decoder=decoder,
        assets=assets,
        library_weights=model.library_weights,
        read_start=partial(_read_starting_weights, resolved) if can_read_start else None,
        blend_metric=primary_metric(
            settings.train_conf.avg_keep_nbest_models_type, ERROR_RATES, has_spaces=not unspaced
        ),
        record=record,
        run_defining_settings=model.run_defining_settings,
        vocabulary=model.vocabulary_fingerprint(),
        origins=origins,
        provenance=provenance,
        began=began,
    )
    return job, model


def _resolve(recipe: Recipe, json_path: str | None) -> _ResolvedRecipe:
    """Return the back end, the recipe as given and as merged with its base model's, and the parsed settings.

    This also checks the recipe, loads the DeepSpeed config, sets the CUDA flags, imports trusted `remote_code` and adds
    `new_tokens`. All ranks must call it.
    """
    with distributed.together():
        with logs.muted():
            typed_settings = _check_without_backend(recipe, json_path)
        recipe = starting_weights.with_own_copy_of_a_deleted_base(recipe, typed_settings)

    backend = backends.for_recipe(recipe)
    given = backend.normalize_recipe(recipe)
    warn_of_unknown_keys(given, backend.own_keys)
    recipe = backend.resolve_recipe(given)
    settings = parse_settings(recipe)
    engine_config = load_engine_config(settings, json_path)
    set_cuda_flags(settings)  # before the user's code is imported, which may set its own

    with distributed.together():
        recipe = _import_trusted_code(backend, recipe, settings)
        backend.check_for_training(recipe)
        if settings.dataset_conf.new_tokens:
            recipe = backend.with_new_tokens(recipe, read_words(settings.dataset_conf.new_tokens))
            settings = parse_settings(recipe)  # the back end may have set `init_token_list`
        if settings.train_conf.max_forgetting is not None:
            _require_weights_for_blending(recipe, settings)
    return _ResolvedRecipe(backend, given, recipe, settings, engine_config)


def _check_without_backend(recipe: Recipe, json_path: str | None) -> Settings:
    """Check the user's own settings and data paths, and return the parsed settings.

    This comes first because importing a back end takes many seconds.
    """
    settings = parse_settings(recipe)
    engine_config = load_engine_config(settings, json_path)
    check_config(engine_config)
    choose_precision(settings.train_conf, engine_config)
    if not settings.train_data_set_list:
        raise UserError("train_data_set_list is not set. Add ++train_data_set_list=<train.jsonl>.")
    if settings.train_conf.max_forgetting is not None and len(settings.valid_data_set_list) < 2:
        raise UserError(
            "train_conf.max_forgetting needs a second validation set, of speech that the model must not forget: "
            "++valid_data_set_list='{target:new.jsonl,general:old.jsonl}'"
        )
    conf = settings.dataset_conf
    if conf.new_tokens:
        read_words(conf.new_tokens)
    may_have_own_reader = settings.trust_remote_code or conf.index_ds != DataSettings().index_ds
    for path in [*settings.train_data_set_list, *filterfalse(held_out.is_auto, settings.valid_data_set_list.values())]:
        if may_have_own_reader:
            find_paths(path)
        else:
            find_manifests(path, ReadOptions.of(conf))
    return settings


def _import_trusted_code(backend: Backend, recipe: Recipe, settings: Settings) -> Recipe:
    """Import `remote_code` if the user trusts it, and return a recipe that names exactly the imported file.

    Untrusted code is dropped from the recipe, because the output folder gets a copy of the code that the recipe names.
    """
    trusted = {key: value for key, value in recipe.items() if key != "remote_code"}
    if settings.trust_remote_code:
        path = backend.import_remote_code(recipe)
        if path is not None:
            trusted["remote_code"] = str(path)
    return trusted


def _require_weights_for_blending(recipe: Recipe, settings: Settings) -> None:
    """Raise a UserError unless the starting weights can be read again after training, as `max_forgetting` needs."""
    start = starting_weights.starting_path(recipe, settings)
    if not start:
        raise UserError("train_conf.max_forgetting needs trained weights to start from: set `model` or init_param")
    if starting_weights.is_written_by_the_run(start, settings.output_dir):
        raise UserError(
            f"train_conf.max_forgetting needs the starting weights after training, which would overwrite {start}. "
            "Choose another output_dir."
        )
    # A finished run that has its blend does not need them. Whether it is finished is known once it has been resumed.
    if not (start.exists() or RunFolder(settings.output_dir).ledger.blend):
        raise UserError(f"train_conf.max_forgetting needs the starting weights, and {start} is not found")


def _build_model(resolved: _ResolvedRecipe) -> tuple[SpeechModel, Origins]:
    """Build the model, load its initial weights and freeze what the recipe asks.

    Return it with the record of which file each tensor came from. At ZeRO stage 3, only rank 0 allocates the weights.
    """
    settings = resolved.settings
    # At stage 3 only rank 0 holds the whole model, and the engine sends the other ranks their shards.
    if resolved.engine_config.stage == 3 and not distributed.is_master():
        model = _build_on_meta_device(resolved)
    else:
        model = resolved.backend.build_model(resolved.recipe)
    origins = model.load_initial_weights(settings, resumes=bool(RunFolder(settings.output_dir).ledger.resume))
    model.freeze(settings)
    return model, origins


def _build_on_meta_device(resolved: _ResolvedRecipe) -> SpeechModel:
    """Build the recipe's model without allocating memory for its weights."""
    build = partial(resolved.backend.build_model, resolved.recipe)
    return meta_device.build_on_meta_device(build, lambda model: model.module)


def _read_starting_weights(resolved: _ResolvedRecipe) -> Weights:
    """Build the model again and return its state dict as it was before training, including random tensors."""
    with logs.muted():
        model = resolved.backend.build_model(resolved.recipe)
        model.load_initial_weights(resolved.settings, resumes=False)
    return model.module.state_dict()


def _base_window(resolved: _ResolvedRecipe) -> float | None:
    """Return the most seconds of audio that the base model should get at once, or None without a base model."""
    folder = resolved.recipe.get("model_path")
    return resolved.backend.window_seconds(Path(folder)) if folder else None


def _make_decoder(resolved: _ResolvedRecipe, model: SpeechModel) -> SpeechDecoder:
    """Return the `SpeechDecoder` that transcribes and scores the validation sets.

    The decoder uses a second model, which has weights only during decoding.
    """
    second_model = _build_on_meta_device(resolved)
    meta_device.copy_loose_tensors(model.module, second_model.module)
    second_model.decode_as(model)
    return second_model.as_decoder(runtime.device(), resolved.settings)


def _ranks_by_wer_by_default(resolved: _ResolvedRecipe) -> bool:
    """Return whether WER ranks the checkpoints although the user did not ask for it."""
    is_default = _RANKING not in (resolved.given.get("train_conf") or {})
    return is_default and resolved.settings.train_conf.avg_keep_nbest_models_type == WER.name


def _switch_to_cer(resolved: _ResolvedRecipe, assets: Assets) -> tuple[_ResolvedRecipe, Assets]:
    """Return copies of `resolved` and `assets` in which CER ranks the checkpoints.

    The recipe, the settings and the output folder's config.yaml all get the change.
    """

    def with_cer(recipe: Recipe) -> Recipe:
        return recipe | {"train_conf": recipe.get("train_conf", {}) | {_RANKING: CER.name}}

    train_conf = resolved.settings.train_conf.model_copy(update={_RANKING: CER.name})
    settings = resolved.settings.model_copy(update={"train_conf": train_conf})
    stored = yaml.safe_dump(with_cer(yaml.safe_load(str(assets[RECIPE]))), sort_keys=False, allow_unicode=True)
    return replace(resolved, recipe=with_cer(resolved.recipe), settings=settings), {**assets, RECIPE: stored}


def _sampled_texts(corpus: Corpus[SpeechDataset]) -> list[str]:
    """Return the transcripts of an evenly spaced sample of the corpus's usable utterances."""
    ids = corpus.usable_ids()
    places = (corpus.find(ids[position]) for position in evenly_spaced(len(ids), _TEXTS_SAMPLED))
    return [dataset.text(row) for dataset, row in places]


def _require_given_columns(data: Data, given: Recipe) -> None:
    """Raise a UserError if the user's `dataset_conf.columns` names a column that the data does not have."""
    datasets = [dataset for corpus in (data.training, *data.validation.values()) for dataset in corpus.datasets]
    require_named_columns(datasets, (given.get("dataset_conf") or {}).get("columns") or {})


def _open_data(model: SpeechModel, settings: Settings) -> Data:
    """Return the training and validation corpora with their batch planner, as `Data`.

    This also sets up augmentation, adds a hash of the audio to each dataset's fingerprint, and checks that the
    tokenizer covers the training text.
    """
    splits = held_out.split_training_sets(model, settings)
    datasets = [
        model.open_dataset(path, settings, training=True, rows=splits[path].training if splits else None)
        for path in settings.train_data_set_list
    ]
    if settings.dataset_conf.noise or settings.dataset_conf.reverb:
        augmentation = Augmentation(settings.dataset_conf)
        for dataset in datasets:
            dataset.augmentation = augmentation
    repeats = list(settings.train_data_set_list.values())
    training = Corpus(datasets, repeats, slices=settings.dataset_conf.data_split_num)

    validation = {}
    listings = {}
    for name, path in settings.valid_data_set_list.items():
        if held_out.is_auto(path):
            parts = {each: split.validation for each, split in splits.items() if len(split.validation)}
            open_part = partial(model.open_dataset, settings=settings, training=False)
            validation[name] = Corpus([open_part(each, rows=rows) for each, rows in parts.items()])
            listings[held_out.FILE_NAME] = held_out.as_manifest(validation[name])
        else:
            validation[name] = Corpus([model.open_dataset(path, settings, training=False)])

    # A clean and a noisy copy of a corpus have the same texts and lengths, so some of the audio is hashed too.
    for dataset in [*datasets, *(each for corpus in validation.values() for each in corpus.datasets)]:
        dataset.contents_fingerprint = fingerprint_of(dataset.contents_fingerprint, fingerprint_of_audio(dataset))

    for vocabulary in model.vocabularies():
        for dataset in datasets:
            _check_lost_text(vocabulary, dataset, settings)
    return Data(training, validation, model.planner(settings), model.pads_to_longest, listings)


def _check_lost_text(vocabulary: Vocabulary, dataset: SpeechDataset, settings: Settings) -> None:
    """Warn of characters in a sample of the transcripts that the tokenizer cannot encode.

    Raise a UserError if they are most of the text and the run is new.
    """
    # Evenly spaced rows could all miss a fault that comes back at a fixed interval.
    rows = random.Random(0).sample(range(len(dataset)), min(len(dataset), _TEXTS_SAMPLED))
    loss = TextLoss(vocabulary)
    loss.add(dataset, sorted(rows))
    is_new_run = not RunFolder(settings.output_dir).ledger.resume
    if is_new_run and loss.exceeds(max(_MOST_OF_THE_TEXT, settings.dataset_conf.max_bad_fraction)):
        raise UserError(f"{dataset.name}: {loss}")
    if loss.exceeds(_TOLERATED_TEXT_LOSS):
        log.warning(f"{dataset.name}: {loss}")
    for fault in loss.other_faults():
        log.warning(fault)
