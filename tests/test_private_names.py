"""The private names of torch, Lightning and torchmetrics: used in two packages alone, and all still there.

An override or an assignment would silently do nothing if its name moved.
"""

import ast
import inspect
import re
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

ROOT = Path(__file__).parent.parent
INTERNALS = sorted([*ROOT.glob("harness/training/lightning/*.py"), *ROOT.glob("harness/compat/*.py")])
OTHERS = sorted({*ROOT.glob("harness/**/*.py"), *ROOT.glob("plugins/**/*.py")} - {*INTERNALS})

LOOPS, CONNECTORS = "lightning.pytorch.loops", "lightning.pytorch.trainer.connectors"
LAUNCHERS, FSDP = "lightning.pytorch.strategies.launchers", "torch.distributed.fsdp._fully_shard"
PRIVATE = {
    "lightning.fabric.utilities.distributed": "_set_num_threads_if_needed",
    "lightning.fabric.utilities.device_dtype_mixin": "_update_properties",
    "lightning.pytorch:LightningModule": "_compiler_ctx _device_mesh",
    "lightning.pytorch.callbacks:BatchSizeFinder": "_early_exit",
    "lightning.pytorch.overrides.distributed": "_register_ddp_comm_hook",
    "lightning.pytorch.trainer.call": "_call_lightning_datamodule_hook _call_lightning_module_hook",
    "lightning.pytorch.utilities.exceptions": "_TunerExitException",
    LAUNCHERS: "_MultiProcessingLauncher _SubprocessScriptLauncher",
    f"{LAUNCHERS}:_MultiProcessingLauncher": "_collect_rank_zero_results _recover_results_in_main_process _strategy "
    "_wrapping_function",
    f"{LAUNCHERS}:_SubprocessScriptLauncher": "_call_children_scripts",
    "lightning.pytorch:Trainer": "_accelerator_connector _checkpoint_connector _data_connector _logger_connector _run "
    "_run_stage _signal_connector",
    "lightning.pytorch.strategies:DDPStrategy": "_configure_launcher _ddp_comm_hook _ddp_comm_state _ddp_comm_wrapper "
    "_ddp_kwargs _enable_model_averaging _launcher _layer_sync _model_averaging_period _pl_static_graph_delay_done "
    "_start_method _timeout",
    "lightning.pytorch.utilities:CombinedLoader": "_load_state_dicts _mode",
    f"{LOOPS}:_FitLoop": "_combined_loader _combined_loader_states_to_load _data_fetcher _load_combined_loader_states "
    "_should_reload_train_dl",
    f"{LOOPS}:_TrainingEpochLoop": "_batches_that_stepped _broadcast_sigterm_tensor "
    "_get_monitor_value _on_after_fetch _on_before_fetch _results _should_check_val_fx",
    f"{LOOPS}:_EvaluationLoop": "_combined_loader _evaluation_step _is_sequential _max_batches _results "
    "_print_results _store_dataloader_outputs _on_evaluation_epoch_end _trainer_fn",
    f"{LOOPS}:_PredictionLoop": "_combined_loader _predict_step _predictions _return_predictions "
    "_store_data_for_prediction_writer",
    f"{LOOPS}.fetchers:_PrefetchDataFetcher": "_start_profiler _stop_profiler",
    f"{CONNECTORS}.checkpoint_connector:_CheckpointConnector": "_ckpt_path _loaded_checkpoint _parse_ckpt_path "
    "_restore_modules_and_callbacks",
    f"{CONNECTORS}.accelerator_connector": "_AcceleratorConnector",
    f"{CONNECTORS}.accelerator_connector:_AcceleratorConnector": "_lazy_init_strategy",
    f"{CONNECTORS}.data_connector": "_parse_num_batches _worker_check",
    f"{CONNECTORS}.data_connector:_DataConnector": "_prepare_dataloader",
    f"{CONNECTORS}.logger_connector:_LoggerConnector": "_callback_metrics _first_loop_iter",
    f"{CONNECTORS}.logger_connector.result": "_ResultCollection",
    f"{CONNECTORS}.signal_connector": "_SignalConnector",
    "multiprocessing.forkserver": "_forkserver",
    "multiprocessing.forkserver:ForkServer": "_preload_modules",
    "multiprocessing:Process": "_popen _start_method _target",
    "torch": "_C _dynamo _foreach_norm _subclasses",
    "torch._C": "_TorchDispatchModeKey _dispatch_has_kernel_for_dispatch_key _get_dispatch_mode _is_alias_of",
    "torch._C._distributed_c10d": "_create_work_from_future _dump_fr_trace",
    "torch._ops:OpOverload": "_schema",
    "torch.distributed.distributed_c10d": "_resolve_process_group",
    "torch.nn:Module": "_apply",
    "torch.nn:RNNBase": "_flat_weight_refs _init_flat_weights",
    "torch.utils": "_python_dispatch _pytree",
    "torch._dynamo.convert_frame": "_compile",
    "torch:Tensor": "_backward_hooks _post_accumulate_grad_hooks _version",
    "torch.distributed.tensor:DTensor": "_local_tensor",
    "torch.distributed.fsdp": "_fully_shard",
    "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state",
    FSDP: "_fsdp_common _fsdp_param_group",
    f"{FSDP}._fsdp_param:FSDPParam": "_unsharded_param",
    f"{FSDP}._fsdp_param_group:FSDPParamGroup": "_all_gather_result _to_sharded _to_unsharded _training_state "
    "_init_mp_dtypes _orig_dtype _wait_all_gather_streams_on_event",
    f"{FSDP}._fsdp_state:FSDPState": "_lazy_init _pre_forward _root_post_backward_final_callback",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter": "_shutdown_workers",
    "torch.utils.data.dataloader:_SingleProcessDataLoaderIter": "_dataset_fetcher",
    "torch.cuda": "_is_in_bad_fork",
    "torch.distributed": "_broadcast_coalesced",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "_MEM_FORMAT_ENCODING",
    "torch.nn.parallel:DistributedDataParallel": "_post_forward _remove_autograd_hooks",
    "torch.serialization": "_get_layout",
    "torch.utils.data:DataLoader": "_iterator",
    "torch.utils.data._utils.worker": "_worker_loop",
    "torchmetrics:Metric": "_computed _reductions _sync_dist _update_count",
}
ONLY_WITH_NCCL, SET_FROM_OUTSIDE = "_dump_nccl_trace", "_val_check_time_interval"
OF_A_MODULE = (
    "_buffers",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_modules",
    "_non_persistent_buffers_set",
    "_parameters",
)
LISTED = {
    *("_exit", "_getframe"),  # Python's
    *("_module", "_steps"),  # ours
    *OF_A_MODULE,
    *("_fsdp_param_groups", "_should_skip_dynamo"),  # of newer versions only
    "_wrapped_bw_compiler",  # a local function, which the test of a slow backward pass finds
    "_hparams_name",  # set by `save_hyperparameters`, which the test of an exported .ckpt relies on
    "_ddp_params_and_buffers_to_ignore",
    ONLY_WITH_NCCL,
    SET_FROM_OUTSIDE,
    *re.findall(r"\b_\w+", str(PRIVATE)),
}
ELSEWHERE = {
    *("_batch", "_checker", "_closed", "_groups", "_thread", "_waits", "_watch"),  # ours
    *("_config", "_data", "_empty_text_encoder", "_sharding"),  # ours, of a base class
    *("_dataloader", "_next", "_rep"),  # the ends of names
    *("_last_lr", "_schedulers"),  # in a scheduler's state dict
    *("_init_weights", "_reset_parameters", "_tp_plan"),  # conventions of users' modules, and of transformers'
    *(
        "_asdict",
        "_clear",
        "_current_frames",
        "_fields",
        "_make",
        "_exit",
        "_getframe",
        "_is_protocol",
        "_replace",
        "_run_exitfuncs",
    ),  # Python's
    *("_class_name", "_diffusers_version", "_no_split_modules"),  # diffusers'
    *("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"),  # in the keys of LongLive's files
}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*(?<!_)", name)


@cache
def names_in(path):
    """The private names that a file mentions, and those of them that it defines."""
    mentioned, defined = set(), set()
    nodes = list(ast.walk(ast.parse(path.read_text())))
    pieces = {piece for node in nodes if isinstance(node, ast.JoinedStr) for piece in node.values}
    for node in [node for node in nodes if node not in pieces]:
        fields = [getattr(node, field, None) for field in ("attr", "id", "name", "arg", "value")]
        if isinstance(node, ast.ImportFrom | ast.alias):
            fields += (node.name if isinstance(node, ast.alias) else node.module).split(".")
        names = set(filter(is_private, fields))
        mentioned |= names
        assigns = isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node).count(".") <= 1
        if isinstance(node, ast.FunctionDef | ast.ClassDef) or (assigns and re.match(r"(self\.)?_", ast.unparse(node))):
            defined |= names
    return mentioned, defined


def foreign_names(paths):
    return {name for mentioned, defined in map(names_in, paths) for name in mentioned - defined}


@cache
def assigned_by(cls):
    try:
        return set(re.findall(r"self\.(_\w+)(?:: [^=\n]+)? = ", inspect.getsource(cls)))
    except (OSError, TypeError):  # not written in Python
        return set()


def has(owner, name):
    return hasattr(owner, name) or any(name in assigned_by(cls) for cls in getattr(owner, "__mro__", ()))


@cache
def classes_of(path):
    module = ".".join(path.with_suffix("").relative_to(ROOT).parts).removeprefix("plugins.").removesuffix(".__init__")
    nodes = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
    return {resolve_name(f"{module}:{node.name}"): ast.unparse(node) for node in nodes}


def classes_in(paths):
    return {cls: source for path in paths for cls, source in classes_of(path).items()}


def inherited_names(paths):
    """The private names that the classes of `paths` share with a base class from torch, Lightning or torchmetrics."""
    return {
        name
        for cls, source in classes_in(paths).items()
        for name in re.findall(r"(?:self\.|def )(_[a-z]\w*)", source)
        if any(has(base, name) for base in cls.__mro__ if base.__module__.startswith(("torch", "lightning")))
    }


@pytest.mark.compat
@pytest.mark.parametrize("owner", PRIVATE)
def test_each_name_is_where_it_is_expected(owner):
    assert [name for name in PRIVATE[owner].split() if not has(resolve_name(owner), name)] == []


@pytest.mark.compat
def test_a_module_keeps_its_books_where_they_are_expected():
    assert vars(resolve_name("torch.nn:Module")()).keys() >= set(OF_A_MODULE)


@pytest.mark.gpu
def test_the_recorder_of_nccl_is_where_it_is_expected():
    assert hasattr(resolve_name("torch._C._distributed_c10d"), ONLY_WITH_NCCL)


def test_a_trainer_notes_an_interval_of_time_where_it_is_expected():
    trainer = Trainer(
        plugins=[LightningEnvironment()], accelerator="cpu", logger=False, val_check_interval={"hours": 1}
    )
    assert getattr(trainer, SET_FROM_OUTSIDE) == 3600


def test_the_list_is_complete_and_holds_nothing_unused():
    used = foreign_names(INTERNALS) | inherited_names(INTERNALS)
    assert used - LISTED == set()
    assert {name for names in PRIVATE.values() for name in names.split()} - used == set()


def test_a_method_overrides_one_or_is_called_by_the_core():
    """Private classes have public methods too."""
    core = "".join(path.read_text() for path in ROOT.glob("harness/**/*.py"))
    idle = [
        f"{cls.__name__}.{name}"
        for cls in classes_in(INTERNALS)
        for name, member in vars(cls).items()
        if inspect.isfunction(member) and member.__module__ == cls.__module__
        if not any(hasattr(base, name) for base in cls.__mro__[1:])
        if not name.startswith("__") and not re.search(rf"(?<!super\(\))\.{name}\b", core)
    ]
    assert idle == []


def test_no_other_file_uses_one():
    assert foreign_names(OTHERS) - ELSEWHERE == set()
    assert inherited_names(OTHERS) == set()


def test_torchmetrics_syncs_through_the_method_that_is_replaced():
    assert "self._sync_dist(" in inspect.getsource(resolve_name("torchmetrics:Metric.sync"))
