"""A FunASR recipe as a job for the loop."""

from ds_train import distributed
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.config.zero import EngineConfig
from ds_train.data.corpus import Corpus
from ds_train.data.feed import Planning
from ds_train.data.plan import STOCK_SAMPLERS, Planner
from ds_train.data.survey import evenly_spaced
from ds_train.engine import runtime
from ds_train.errors import UserError
from ds_train.funasr_compat import model_folder, registry
from ds_train.funasr_compat.datasets import FunasrSet
from ds_train.funasr_compat.initial_weights import load_initial_weights
from ds_train.funasr_compat.model import Built, build_model, freeze
from ds_train.funasr_compat.own_sampler import OwnSampler
from ds_train.funasr_compat.patches import prepare_for_engine
from ds_train.funasr_compat.tokens import unknown_tokens
from ds_train.funasr_compat.transcriber import FunasrTranscriber
from ds_train.log import log
from ds_train.loop.job import Data, Job

_TOLERATED_UNKNOWN = 0.01


def make_job(recipe: Recipe, settings: Settings, engine: EngineConfig) -> tuple[Job, Built]:
    """Collective, so that a mistake which only one rank meets stops them all."""
    train = settings.train_conf
    with distributed.together():
        code = registry.import_remote_code(recipe) if settings.trust_remote_code else None
        # The output folder gets a copy of exactly the code that was trusted.
        recipe = {key: value for key, value in recipe.items() if key != "remote_code"}
        recipe |= {"remote_code": str(code)} if code else {}
        optimization = registry.optimization(settings)
        built = build_model(recipe)
        starts_trained = load_initial_weights(built, settings)
        freeze(built.model, settings)
        prepare_for_engine(built.model, fast=train.fast)
        data = _data(built, settings)
        decodes = train.decodes and bool(data.validation)
        transcriber = (
            FunasrTranscriber(build_model(recipe), runtime.device(), train.decode_batch_size) if decodes else None
        )
        home = settings.output_dir.resolve()
        assets = model_folder.assets(recipe, home, reads_llm_weights=built.family.reads_llm_weights)
    job = Job(built.model, settings, engine, optimization, data, assets, built.vocabulary, transcriber, starts_trained)
    return job, built


def _data(built: Built, settings: Settings) -> Data:
    conf, options = settings.dataset_conf, built.options.get("dataset_conf") or {}
    if options.get("dataloader", "DataloaderMapStyle") != "DataloaderMapStyle":
        raise UserError(
            f"dataset_conf.dataloader={options['dataloader']} is not supported: batches are planned from a manifest"
        )
    sets = [FunasrSet(path, built, settings, training=True) for path in settings.train_data_set_list]
    training = Corpus(sets, list(settings.train_data_set_list.values()), conf.data_split_num)
    validation = {
        name: Corpus([FunasrSet(path, built, settings, training=False)])
        for name, path in settings.valid_data_set_list.items()
    }
    for part in sets:
        unknown = unknown_tokens(built.tokenizer, map(part.target, evenly_spaced(len(part.source_len), 1000)))
        if unknown.rate > _TOLERATED_UNKNOWN:
            log.warning(f"{part.name}: {unknown}")
    is_stock = registry.look_up("dataset_conf.batch_sampler", conf.batch_sampler).__module__.startswith("funasr.")
    planner: Planning = Planner(conf, settings.seed)
    if not (is_stock and conf.batch_sampler in STOCK_SAMPLERS):
        planner = OwnSampler(conf.batch_sampler, options, settings.seed)
    return Data(training, validation, planner)
