"""Every private name of another library that ds_train relies on. After an upgrade, look here first."""

import ast
import importlib
import inspect
from functools import reduce

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support import toy
from tests.support.processes import ROOT, run

# Reached from a module.
IN_MODULES = {
    "torch": [
        "_C._will_engine_execute_node",
        "Tensor._base",
        "Tensor._version",
        "_foreach_mul_",
        "cpu._is_avx512_bf16_supported",
        "cpu._is_amx_tile_supported",
        "ops.mkldnn._is_mkldnn_fp16_supported",
        "distributed.distributed_c10d._set_pg_timeout",
        "nn.modules.batchnorm._NormBase",
        "nn.modules.conv._ConvNd",
        "nn.parallel.DistributedDataParallel._remove_autograd_hooks",
        "utils._python_dispatch.TorchDispatchMode",
    ],
    "torch._dynamo.config": ["cache_size_limit", "specialize_float"],
    "torch._dynamo.exc": ["TorchDynamoException"],
    "torch._functorch.config": ["force_non_lazy_backward_lowering"],
    "torch._inductor.lowering": ["force_fallback"],
    "torch._inductor.runtime.cache_dir_utils": ["default_cache_dir"],
    "torch.fx.experimental._config": ["use_duck_shape"],
    "deepspeed.comm.comm": ["cdb"],
    "deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine": [
        "TorchCheckpointEngine.makedirs",
        "TorchCheckpointEngine.save",
    ],
    "deepspeed.runtime.fp16.loss_scaler": ["LossScaler", "DynamicLossScaler"],
    "deepspeed.runtime.keep_in_fp32": ["keep_in_fp32_pattern", "tensors_to_keep_in_fp32"],
    "deepspeed.runtime.precision_config": ["DeepSpeedFP16Config.model_fields"],
    "deepspeed.runtime.zero.config": ["ZeroStageEnum", "DeepSpeedZeroConfig.model_fields"],
    "deepspeed.runtime.zero.linear": ["zero3_linear_wrap"],
    "deepspeed.runtime.zero.parameter_offload": ["FWD_MODULE_STACK"],
    "deepspeed.runtime.zero.stage3": ["DeepSpeedZeRoOffload._register_deepspeed_module"],
    "deepspeed.runtime.zero.partition_parameters": ["ZeroParamStatus"],
    "deepspeed.runtime.zero.utils": ["ZERO_SUPPORTED_OPTIMIZERS"],
    "deepspeed.utils.tensor_fragment": ["fragment_address"],
    "transformers": [
        "Wav2Vec2ForCTC._get_feat_extract_output_lengths",
        "Wav2Vec2BertForCTC._get_feat_extract_output_lengths",
        "ParakeetForCTC._get_subsampling_output_length",
    ],
    "transformers.models.fun_asr_nano.feature_extraction_fun_asr_nano": [
        "FunAsrNanoFeatureExtractor._extract_fbank_features"
    ],
    "transformers.models.wavlm.modeling_wavlm": ["WavLMAttention.torch_multi_head_self_attention"],
    "funasr.auto.auto_model": ["download_model"],
    "funasr.datasets.audio_datasets.datasets": ["load_audio_text_image_video"],
    "funasr.datasets.audio_datasets.index_ds": ["IndexDSJsonlRankFull"],
    "funasr.models.contextual_paraformer.model": [
        "ContextualParaformer.encode",
        "ContextualParaformer._calc_ctc_loss",
        "ContextualParaformer._calc_att_clas_loss",
    ],
    "funasr.models.ctc.ctc": ["CTC.loss_fn"],
    "funasr.models.paraformer.cif_predictor": ["cif_v1"],
    "funasr.models.sense_voice.model": ["SenseVoiceSmall._calc_ctc_loss", "SenseVoiceSmall._calc_rich_ce_loss"],
    "funasr.optimizers.sgd": ["SGD"],
    "funasr.utils.fbank": ["fbank"],
    "funasr.utils.version_checker": ["check_for_update"],
}

# Names that we use only if they are there, so that a renaming would pass in silence. The source has to mention them.
IN_SOURCE_CODE = {
    "deepspeed.comm.torch": ["__compatible_ops__"],
    "deepspeed.ops.op_builder.cpu.comm": ["deepspeed_shm_comm"],
    "deepspeed.runtime.zero.stage_1_and_2": [  # these exist only with offload
        "self._offload_accumulated_param_ids",
        "self._offload_partition_only_param_ids",
        "self._offload_unpublished_param_ids",
    ],
    "funasr.datasets.sense_voice_datasets.datasets": ["self.retry", "self.batch_size"],
    "funasr.datasets.fun_asr_datasets.datasets": ["self.retry", "self.batch_size_token_max", "self.multiturn_num_max"],
    "funasr.datasets.audio_datasets.datasets": ["self.preprocessor_speech", "self.preprocessor_text"],
    "funasr.frontends.wav_frontend": ["kaldi.fbank(", "self.upsacle_samples"],
    "funasr.models.ctc.ctc": ["self.ctc_loss"],
    "funasr.models.sense_voice.model": ["self.textnorm_int_dict"],
    "funasr.tokenizer.char_tokenizer": ["self.seg_dict", "self.remove_non_linguistic_symbols"],
}

# Reached from objects of torch.
ON_AN_OPTIMIZER = ["_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"]
ON_A_MODULE = ["_buffers", "_parameters"]
ON_A_LOADER_ITERATOR = ["_shutdown_workers", "_workers"]
IN_A_GRAD_SCALERS_STATE = ["_growth_tracker"]

# Reached from a live engine, in fp16, by stage. `weight` is one of its parameters.
ON_EVERY_ENGINE = ["engine._copy_recovery_script", "engine.checkpoint_engine", "engine.timers.get_timers"]
ON_EVERY_ZERO_OPTIMIZER = [
    *(f"engine.optimizer.{name}" for name in ("optimizer", "override_loss_scale", "custom_loss_scaler", "loss_scale")),
    *(
        f"engine.optimizer.loss_scaler.{name}"
        for name in ("dynamic", "raise_error_at_min_scale", "cur_scale", "cur_iter", "last_overflow_iter")
    ),
    "engine.optimizer.loss_scaler.cur_hysteresis",
    "engine.optimizer.exit_backward",
]
ON_THE_REDUCER_OF_STAGE_2 = [
    *("_grad_acc_hooks", "_release_ipg_buffers", "setup_buckets", "ipg_buckets", "ready_for_gradients"),
    *("reduce_independent_p_g_buckets_and_remove_grads", "overlapping_partition_gradients_reduce_epilogue"),
    *("params_in_partition", "grads_in_partition", "params_already_reduced", "extra_large_param_to_reduce"),
    *("previous_reduced_grads", "averaged_gradients", "all_grad_tensors", "reset_cpu_buffers"),
    *("parallel_partitioned_bit16_groups", "_link_all_hp_params"),
]
ON_THE_COORDINATOR_OF_STAGE_3 = [
    "_PartitionedParameterCoordinator__prefetch_bucket_sz",
    "_PartitionedParameterCoordinator__n_available_params",
    "_PartitionedParameterCoordinator__max_n_available_params",
    "fetch_sub_module",
]
ON_AN_ENGINE = {
    0: ["engine.torch_autocast_z0_gradscaler", "engine.enable_backward_allreduce", "engine.communication_data_type"],
    2: [
        *ON_EVERY_ZERO_OPTIMIZER,
        *(f"engine.optimizer.{name}" for name in ON_THE_REDUCER_OF_STAGE_2),
        "engine.optimizer.bit16_groups",
        "engine.optimizer.single_partition_of_fp32_groups",
        "weight._hp_mapping.lp_fragment_address.numel",
        "weight._hp_mapping.hp_fragment_address.start",
    ],
    3: [
        *ON_EVERY_ZERO_OPTIMIZER,
        "engine.optimizer.fp16_partitioned_groups_flat",
        "engine.optimizer.fp32_partitioned_groups_flat",
        "engine.optimizer.get_param_id",
        "engine.optimizer.grad_position",
        "engine.optimizer.ipg_buckets",
        "engine.optimizer.parameter_offload.release_backward_leftovers",
        "engine.optimizer.parameter_offload.partition_all_parameters",
        *(f"engine.optimizer.parameter_offload.param_coordinator.{name}" for name in ON_THE_COORDINATOR_OF_STAGE_3),
        "engine.optimizer.persistent_parameters",
        "engine.module.ds_id",
        "weight.all_gather_coalesced",
        "weight.convert_to_zero_parameters",
        "weight.ds_id",
        "weight.ds_numel",
        "weight.ds_tensor",
    ],
}

# Keys in a checkpoint's files, by stage.
IN_EVERY_MODEL_FILE = ["module", "dp_world_size", "param_shapes", "shared_params"]
IN_A_MODEL_FILE = {0: ["optimizer"], 2: [], 3: ["frozen_param_shapes", "frozen_param_fragments"]}
IN_AN_OPTIMIZER_FILE = {
    0: [],
    2: ["zero_stage", "single_partition_of_fp32_groups", "base_optimizer_state", "param_slice_mappings"],
    3: ["zero_stage", "fp32_flat_groups", "optimizer_state_dict"],
}


def lacks(root, dotted_name):
    try:
        reduce(getattr, dotted_name.split("."), root)
    except AttributeError:
        return True
    return False


def missing_in_modules():
    missing = []
    for module_name, names in IN_MODULES.items():
        module = importlib.import_module(module_name)
        missing += [f"{module_name}.{name}" for name in names if lacks(module, name)]
    for module_name, words in IN_SOURCE_CODE.items():
        source = inspect.getsource(importlib.import_module(module_name))
        missing += [f"{word} in {module_name}" for word in words if word not in source]
    return missing


def test_the_names_in_modules_exist():
    assert run(missing_in_modules).value == []


def missing_on_objects_of_torch():
    iterator = iter(DataLoader([1], num_workers=1, multiprocessing_context="fork"))
    scaler_state = torch.amp.GradScaler("cpu").state_dict()
    return [
        *(name for name in ON_AN_OPTIMIZER if lacks(torch.optim.SGD([nn.Parameter()]), name)),
        *(name for name in ON_A_MODULE if lacks(nn.Module(), name)),
        *(name for name in ON_A_LOADER_ITERATOR if lacks(iterator, name)),
        *(name for name in IN_A_GRAD_SCALERS_STATE if name not in scaler_state),
    ]


def test_the_names_on_objects_of_torch_exist():
    assert run(missing_on_objects_of_torch).value == []


def missing_on_an_engine(stage, folder):
    """The engine is DeepSpeed's alone, so that nothing of ours can have added a name."""
    from types import SimpleNamespace

    import deepspeed

    from ds_train.engine import runtime

    runtime.start()
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    model = toy.Toy()
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config = {"train_batch_size": 1, "zero_optimization": zero, "fp16": {"enabled": stage > 0}}
    optimizer = torch.optim.Adam(parameter for parameter in model.parameters() if parameter.requires_grad)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    live = SimpleNamespace(engine=engine, weight=model.head.weight)
    missing = [name for name in [*ON_EVERY_ENGINE, *ON_AN_ENGINE[stage]] if lacks(live, name)]

    engine.save_checkpoint(folder, "tag")
    model_file = torch.load(next(folder.glob("tag/*model_states.pt")), weights_only=False)
    missing += [key for key in [*IN_EVERY_MODEL_FILE, *IN_A_MODEL_FILE[stage]] if key not in model_file]
    if stage > 0:
        optimizer_file = torch.load(next(folder.glob("tag/*optim_states.pt")), weights_only=False)
        missing += [key for key in IN_AN_OPTIMIZER_FILE[stage] if key not in optimizer_file["optimizer_state_dict"]]
    return missing


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_names_on_an_engine_and_in_its_checkpoint_exist(tmp_path, stage):
    assert run(missing_on_an_engine, stage, tmp_path).value == []


def foreign_private_names(tree):
    """Imported, read from anything but `self`, or spelt out as a string."""
    f_strings = [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]
    pieces_of_text = {piece for f_string in f_strings for piece in f_string.values}
    for node in set(ast.walk(tree)) - pieces_of_text:
        names = []
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            names = [node.value]
        yield from (name for name in names if name.startswith("_") and not name.endswith("_"))


def test_no_private_name_in_the_source_is_missing_from_this_file():
    used = set()
    for path in (ROOT / "ds_train").rglob("*.py"):
        used.update(foreign_private_names(ast.parse(path.read_text(encoding="utf-8"))))
    of_python_itself = {"_replace", "_exit", "_current_frames", "_make"}
    tables = repr([value for name, value in globals().items() if name.startswith(("IN_", "ON_"))])
    assert "_hp_mapping" in used
    assert [name for name in used - of_python_itself if f"{name}'" not in tables and f"{name}." not in tables] == []
