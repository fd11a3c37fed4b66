"""All that we use of torch and that torch keeps private. Each name has a test of its own.

No other file imports a private name or spells out its path.
"""

import pkgutil
import sys
from typing import Any

import torch
from torch.jit._state import _add_script_class as add_script_class
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils import parametrize
from torch.overrides import _pop_mode as pop_function_mode
from torch.overrides import _push_mode as push_function_mode
from torch.utils import _pytree as pytree

__all__ = ["add_script_class", "pop_function_mode", "push_function_mode", "pytree"]

BatchNormBase = _BatchNorm
NormBase = _NormBase
count_function_modes = torch._C._len_torch_function_stack
get_tracing_state = torch._C._get_tracing_state
set_tracing_state = torch._C._set_tracing_state  # type: ignore[attr-defined]
computes_tangents = torch._C._is_fwd_grad_enabled
current_graph_task_id = torch._C._current_graph_task_id
queue_callback = torch.autograd.Variable._execution_engine.queue_callback
top_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
pop_saved_tensors_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
push_saved_tensors_hooks = torch._C._autograd._push_saved_tensors_default_hooks
# Unlike torch.compiler.disable, this imports Dynamo at the first call.
disable_dynamo = torch._disable_dynamo

# These are looked up at their first use, as Dynamo takes seconds to import, and as one that torch
# has dropped should break only the part that needs it.
LATE = {
    # Compiled code.
    "graph_break": "torch._dynamo:graph_break",
    "Unsupported": "torch._dynamo.exc:Unsupported",
    "UserError": "torch._dynamo.exc:UserError",
    "FailOnRecompileLimitHit": "torch._dynamo.exc:FailOnRecompileLimitHit",
    "lookup_backend": "torch._dynamo:lookup_backend",
    "dynamo_config": "torch._dynamo:config",
    "eval_frame": "torch._dynamo:eval_frame",
    "get_current_node": "torch._dynamo.utils:get_current_node",
    "BaseHOP": "torch._higher_order_ops:BaseHOP",
    "BaseHOPVariable": "torch._dynamo.variables.higher_order_ops:BaseHOPVariable",
    "hop_variable_classes": "torch._dynamo.variables.higher_order_ops:_hop_name_to_variable_class",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "inductor_state": "torch._inductor.virtualized:V",
    "CompiledFxGraph": "torch._inductor.output_code:CompiledFxGraph",
    # A plan from shapes alone.
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    # Muon's learning rate for a shape.
    "adjust_muon_lr": "torch.optim._muon:_adjust_lr",
    # Moving parameters.
    "has_compatible_shallow_copy_type": "torch:_has_compatible_shallow_copy_type",
}

# What we know by its name alone.
DYNAMO_MODULE = "torch._dynamo"
INDUCTOR_MODULE = "torch._inductor"
COMPILED_GRAPH_MODULE = "torch._inductor.output_code"
COMPILED_CHILD = "_orig_mod"  # Of the module that torch.compile returns.
STANCE = "_stance"  # In eval_frame, what torch.compiler.set_stance sets.
STOP_ERROR_PREFIX = "_Stop"  # Of the exception with which a checkpoint ends its recompute.
# The targets of the nodes that Dynamo makes for `.data`, a custom Function and torch.func.
DATA_TARGET = "_get_data_attr"
FUNCTION_TARGET = "autograd_function_apply"
TRANSFORM_TARGETS = ("_vmap_increment_nesting", "_grad_increment_nesting", "_jvp_increment_nesting")

# The keys of random scopes and of observers, as in ops/core/torch_private.h.
BORROWED_KEYS = ("DeferredInit", "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper")

# Attributes of torch's objects, by owner. They are read, set or overridden where they are needed:
# an accessor would cost a call per module or tensor, and a frame for Dynamo to compile.
ATTRIBUTES = {
    "Tensor": (
        "_backward_hooks",
        "_base",
        "_indices",
        "_make_subclass",
        "_post_accumulate_grad_hooks",
        "_values",
        "_version",
    ),
    "Module": (
        "_apply",
        "_backward_hooks",
        "_backward_pre_hooks",
        "_buffers",
        "_call_impl",
        "_compiled_call_impl",
        "_forward_hooks",
        "_forward_pre_hooks",
        "_load_from_state_dict",
        "_load_state_dict_post_hooks",
        "_load_state_dict_pre_hooks",
        "_modules",
        "_non_persistent_buffers_set",
        "_parameters",
        "_save_to_state_dict",
        "_state_dict_hooks",
        "_state_dict_pre_hooks",
    ),
    "RNNBase": ("_flat_weight_refs", "_init_flat_weights"),
    "Optimizer": ("_init_group", "_opt_called"),
    "Optimizer.step": ("_wrapped_by_lr_sched",),
    "BackwardCFunction": ("_forward_cls", "_raw_saved_tensors"),
    "ScriptObject": ("_type",),
    "function": ("_dynamo_marked_constant",),
}


def is_caching_parametrizations() -> bool:
    """Whether any thread is in a `parametrize.cached()` block."""
    return parametrize._cache_enabled > 0


def is_in_data_parallel() -> bool:
    """Whether a DistributedDataParallel is calling its module."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def parametrization_cache() -> dict[tuple[int, str], Any]:
    """By a module's id and a tensor's name."""
    return parametrize._cache


def let_higher_order_ops_through(key_name: str) -> None:
    """Python dispatches torch.cond and its kin itself, and refuses a key that it does not know."""
    key = torch._C._dispatch_key_parse(key_name)
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(key)


def keep_tangents_contiguous() -> None:
    """Stop torch 2.12 from giving a compiled output's gradient the strides of that output."""
    if torch.__version__.startswith("2.12."):
        config = pkgutil.resolve_name("torch._functorch.config")
        config._config["guess_tangent_strides_as_outputs"].default = False


def let_compiled_backwards_overlap() -> None:
    """Torch 2.12 runs each in the caller's context, which only one thread can be in."""
    if torch.__version__.startswith("2.12."):
        native: Any = torch._C
        get = native._get_obj_in_tls

        def get_own(key: str) -> Any:
            found = get(key)
            return found.copy() if key == "context" and found is not None else found

        native._get_obj_in_tls = get_own


class _CompilerFlags:
    """Torch 2.11 sets them for the process during a compiled call, by `fullgraph` and `dynamic`.

    Calls that overlap leave them set, and later compiles skip frames or fix every size.
    """

    @property
    def values(self) -> list[Any]:
        frames: Any = torch._C._dynamo.eval_frame
        override = frames.set_eval_frame_override(frames._EvalFrameOverride.NONE)
        frames.set_eval_frame_override(override)
        return [override, *(one.user_override for one in self._entries())]

    @values.setter
    def values(self, values: list[Any]) -> None:
        frames: Any = torch._C._dynamo.eval_frame
        frames.set_eval_frame_override(values[0])
        for entry, value in zip(self._entries(), values[1:], strict=True):
            entry.user_override = value

    @staticmethod
    def _entries() -> list[Any]:
        entries = pkgutil.resolve_name("torch._dynamo:config")._config
        return [entries["assume_static_by_default"], entries["automatic_dynamic_shapes"]]


_compiler_flags = _CompilerFlags()


def compiler_flags_to_restore() -> list[tuple[Any, str, Any]]:
    """Each owner, attribute and present value."""
    is_shared = torch.__version__.startswith("2.11.") and DYNAMO_MODULE in sys.modules
    return [(_compiler_flags, "values", _compiler_flags.values)] if is_shared else []


def __getattr__(name: str) -> Any:
    if name not in LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = globals()[name] = pkgutil.resolve_name(LATE[name])
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"crosslane: torch {torch.__version__} has no {LATE[name].replace(':', '.')}; install "
            "one of the versions in the README's table"
        ) from error
    return found
