"""A valid call of every op, constructor and method. Wrong calls are these with a part replaced.

An op goes by its name, and a method by "Class.method".
"""

import contextlib
import functools
from types import SimpleNamespace

import torch
import torch.utils.checkpoint
from torch.utils import _pytree as pytree

import crosslane as cl
from crosslane import _optimizer_host
from crosslane._map_body import Body

ops, classes = torch.ops.crosslane, torch.classes.crosslane

BODY = """crosslane.body 1
slice $0 [?]
arg $1 [?]
%0 = aten::mul.Tensor($0, $1)
return (%0)
"""
LANES = ["cpu:0", "cpu:1"]
CLASS_PREFIX = "__torch__.torch.classes.crosslane."


def leaf(*shape):
    """A tensor like a parameter after backward. By default, it has four rows of three."""
    tensor = torch.ones(shape or (4, 3), requires_grad=True)
    tensor.grad = torch.ones_like(tensor)
    return tensor


def phony():
    return cl.fork(leaf())[1]


def ticket():
    return ops.portal_blue(leaf())[0]


def mailbox():
    return classes.Portal._put_grad(None, torch.ones(4, 3))


def rows():
    return torch.tensor([0, 2, 2, 1])


def body_handle():
    return Body(lambda x: x * 2, None, ()).__enter__()


def stages_handle():
    """What stands for a Python model, whose stages each double their one value."""
    tensor = torch.empty(0)
    tensor.call = SimpleNamespace(
        run=lambda stage, micro_batch, phase, own_phase, inputs: [[(inputs[0][0] * 2).sum()]],
        begin_run=lambda: None,
        host_lane=classes._PipelineStages.run_tasks,
        gradients_ready=lambda stage, leaves, grads: None,
    )
    return tensor


def saved_by_a_function():
    return torch.utils.checkpoint.CheckpointFunction.apply(torch.sin, False, leaf())


def micro_batches():
    return [[[leaf()]], [[leaf()]]]


def saved(name):
    return method_of(make(name), "__getstate__")()


def plan_options():
    return [0.5] * len(classes._OptimizerHost.option_names())


def step_handle():
    """What stands for a running step of a stock optimizer."""
    optimizer = torch.optim.Adam([leaf()])
    host = _optimizer_host.Host(_optimizer_host.rule_of(torch.optim.Adam), compensates=False)
    host.capture_groups(optimizer, [None])
    _optimizer_host._running[id(host)] = host, optimizer, [None]
    return id(host)


def statistics():
    return [torch.zeros(3), torch.ones(3), torch.tensor(0)]


def followed():
    """A call of one micro-batch has been followed, whose output is a sum."""
    following = classes._Following(make("_Layout"), 2, None)
    handle = stages_handle()
    stages = classes._PipelineStages(handle, [], [[], []], [[], []], [[], []], [])
    stages.follow(following)
    make("_PipelineRunner").forward(stages, [[[leaf()], []]])
    return following


def surveyed():
    walk = classes._Walk()
    walk.begin_survey(make("_Layout"), [x := leaf()], 1, make("_Undo"))
    try:
        walk.begin_module(0, False, [x])
        output = x.sin().sum()
        walk.end_module()
        return walk.profile([output])
    finally:
        walk.end()


_LAID_OUT = torch.ones(4, 3)


def _each(prefix, names, arguments):
    return {prefix + name: arguments for name in names.split()}


def profile():
    walk = make("_Walk")
    walk.begin_survey(make("_Layout"), [], 1, make("_Undo"))
    try:
        walk.count_memory(True)
        return walk.profile([_LAID_OUT.sin().cos()])
    finally:
        walk.end()


_PLANNED_CALL = 2, 2, 1.0, "1f1b", "auto", False, 2.0, 1.0, 0, [0.0, 0.0]

VALID = {
    "fork": lambda: [leaf()],
    "_phony_of": lambda: [leaf()],
    "join": lambda: [leaf(), phony()],
    "copy": lambda: [leaf(), *LANES, False],
    "wait": lambda: [leaf(), *LANES],
    "portal_blue": lambda: [leaf(), mailbox(), False],
    "portal_orange": lambda: [ticket(), phony(), False],
    "portal_copy": lambda: [ticket(), phony(), *LANES, False],
    "input_buffer_add": lambda: [leaf(), leaf(), *LANES, False],
    "accumulate": lambda: [[leaf(), leaf()]],
    "fan_out": lambda: [leaf(), 2],
    "map": lambda: [BODY, [leaf()], [leaf(3)], 2, torch.tensor(7)],
    "_map_backward": lambda: [*VALID["map"](), [torch.ones(4, 3)], [0], [0, 1]],
    "_packed_assign": lambda: [leaf(), "assign_add", leaf(), "it"],
    "_packed_scatter": lambda: [leaf(), "scatter_div", rows(), leaf(), "it"],
    "_run_body": lambda: [body_handle(), [leaf()]],
    "_describe_body": lambda: [body_handle(), "slice", 0],
    "_run_stage": lambda: [stages_handle(), 0, 0, 1, 1, [[leaf()]]],
    "_gradients_ready": lambda: [stages_handle(), 0, [leaf()], [leaf()]],
    "_capture_groups": lambda: [step_handle()],
    "_fused_map": lambda: VALID["map"](),
    "_fused_map_backward": lambda: VALID["_map_backward"](),
    "_run_chunk": lambda: [*VALID["map"]()[:3], [], [], []],
    "_capture_state": lambda: [step_handle(), "a reason"],
    "_make_state": lambda: [step_handle(), [0]],
    "_predict_step": lambda: [[*LANES], "1f1b", "always", 4, [0], [[1.0] * 4] * 2],
    "_annotate_error": lambda: ["a note"],
    **_each("", "_build_info _is_exporting _is_inductor_compiling _handle_signals", list),
    **_each("", "_begin_run _host_lane", lambda: [stages_handle()]),
    "_evict_from_functions": lambda: [[saved_by_a_function()]],
    "_stage_generator": lambda: [torch.device("cpu"), False],
    "_route_skips": lambda: [[[], [0]], [[0], []], False],
    "_bare": lambda: [leaf()],
    #
    "Lane.__init__": lambda: ["cpu:1"],
    "Lane._of_stream": lambda: [torch.device("cpu"), 0],
    "Lane.__setstate__": lambda: [saved("Lane")],
    **_each("Lane.", "name device _stream _current __getstate__", list),
    "_LaneBlock.enter": lambda: ["cpu:1"],
    **_each("_LaneBlock.", "__init__ leave", list),
    #
    **_each("Portal.", "__init__ put_tensor", lambda: [leaf(), 9]),
    "Portal.blue": list,
    "Portal.copy": lambda: [*LANES, phony()],
    "Portal.orange": lambda: [phony()],
    "Portal.put_grad": lambda: [torch.ones(4, 3)],
    **_each("Portal.", "tensor tensor_life check_tensor_life use_tensor grad use_grad", list),
    "Portal._put_grad": lambda: [mailbox(), torch.ones(4, 3)],
    **_each("Portal.", "_grad _use_grad", lambda: [mailbox()]),
    #
    "InputBuffer.__init__": lambda: [2],
    "InputBuffer._from_tensors": lambda: [[leaf(), leaf()]],
    "InputBuffer.add": lambda: [0, leaf(), *LANES],
    "InputBuffer.__getitem__": lambda: [0],
    **_each("InputBuffer.", "__len__ variables", list),
    #
    "PackedVariable.__init__": lambda: [[leaf(), leaf()], [*LANES], "it"],
    "PackedVariable.__setstate__": lambda: [saved("PackedVariable")],
    **_each("PackedVariable.", "get_var_on_device on_device broadcast", lambda: ["cpu:1"]),
    **_each("PackedVariable.", "assign assign_add assign_sub", lambda: [leaf()]),
    **_each("PackedVariable.scatter_", "add sub mul div min max update", lambda: [rows(), leaf()]),
    **_each(
        "PackedVariable.",
        "name_getter devices_getter device_getter shape_getter dtype_getter requires_grad_getter "
        "is_initialized value var get_var_on_current_device all_reduce reduce_grads __getstate__",
        list,
    ),
    #
    "PackedGroup.__init__": lambda: [[make("PackedVariable")]],
    "PackedGroup.broadcast": lambda: ["cpu:1"],
    **_each("PackedGroup.", "all_reduce reduce_grads", list),
    #
    "CapturedOptimizer.__init__": lambda: ["AdamW", [leaf(), leaf(3)], {"lr": 0.5}, 1.0],
    "CapturedOptimizer.__setstate__": lambda: [saved("CapturedOptimizer")],
    "CapturedOptimizer.set_option": lambda: ["amsgrad", 1.0],
    **_each("CapturedOptimizer.", "step grad_norm __getstate__ zero_grad", list),
    #
    "_OptimizerHost.__init__": lambda: [1],
    "_OptimizerHost.step": lambda: [
        step_handle(),
        "a change",
        plan_options(),
        [None],
        1.0,
        torch.ones(()),
        torch.zeros(()),
    ],
    "_OptimizerHost.step_muon": lambda: [[leaf()], [torch.zeros(4, 3)], [None], [1.0], [0.5] * 9],
    "_OptimizerHost.option_names": list,
    "_OptimizerHost.clip": lambda: [[leaf(), leaf(3)], 1.0, torch.ones(())],
    #
    "_PythonMap.run": lambda: [body_handle(), 0, [leaf()], 2],
    **_each("_PythonMap.", "explain trace", lambda: [body_handle(), [leaf()], 2]),
    "_PythonMap.trace_closed": lambda: [body_handle(), [leaf()], 1],
    "_PythonMap.cache_use": list,
    #
    "_PipelineStages.__init__": lambda: [
        stages_handle(),
        [[-1, 0], [0, 1], [1, 2]],
        [[leaf()], []],
        [["count"], []],
        [[torch.zeros(())], []],
        [leaf()],
    ],
    **_each(
        "_PipelineStages.",
        "record spans report_gradients run_tasks rethrow reports ask_for_two_runs "
        "one_forward_at_a_time has_run_both_passes",
        list,
    ),
    "_PipelineRunner.__init__": lambda: [2, [*LANES], "1f1b", "always"],
    "_PipelineRunner.lanes": list,
    **_each("_PipelineRunner.", "schedule table", lambda: [2]),
    "_PipelineRunner.forward": lambda: [make("_PipelineStages"), micro_batches()],
    "_PipelineRunner.train_step": lambda: [
        make("_PipelineStages"),
        micro_batches(),
        torch.ones(2),
        torch.ones(()),
    ],
    #
    "_choose_cuts": lambda: [[1.0, 2.0], 3.0, [1.0, 1.0]],
    "_Layout.__init__": lambda: [[*LANES], [_LAID_OUT], [0]],
    "_Layout.add_copy": lambda: [_LAID_OUT, 1, leaf()],
    "_Layout.add_window": lambda: [_LAID_OUT, 1],
    "_Layout.set_fake": list,
    "_Undo.__init__": lambda: [[leaf()]],
    "_Undo.restore": list,
    **_each("_Profile.", "__init__ costs first_uses overheads writes_inputs calls", list),
    "_Profile.set_lanes": lambda: [[*LANES]],
    "_Planner.__init__": lambda: [profile(), [0, 1], [0, 1], [1e3, 1e3], [48.0], [0], [0]],
    "_Planner.fit": lambda: [(1, [1], [0], [0]), _PLANNED_CALL],
    "_Planner.search": lambda: [[_PLANNED_CALL], [1], True],
    "_Profile.cuts": lambda: [0, 3],
    "_Profile.obstacle_at": lambda: [1],
    **_each("_Profile.", "users crossings", lambda: [[2]]),
    **_each(
        "_Walk.", "__init__ begin_pause begin_unobserved end end_module has_missed_saved", list
    ),
    **_each("_Walk.", "count_scalars end_graph", list),
    "_Walk.begin_graph": lambda: [1, [leaf()], [leaf()]],
    "_Walk.begin": lambda: [make("_Layout")],
    "_Walk.begin_survey": lambda: [make("_Layout"), [leaf()], 1, make("_Undo")],
    "_Walk.begin_module": lambda: [0, False, [leaf()]],
    "_Walk.count_memory": lambda: [True],
    "_Walk.profile": lambda: [[leaf()]],
    "_Walk.enter": lambda: [1, [leaf()]],
    "_Following.__init__": lambda: [make("_Layout"), 2, make("_Undo")],
    **_each("_Following.", "coupling factors has_graphs", list),
    **_each("_Following.", "seen leaves watched_leaves extents", lambda: [0]),
    "_Following.join": lambda: [[[torch.ones(())], [torch.ones(())]]],
    "_Following.evaluate": lambda: [[torch.ones(())], []],
    "_Following.epsilon": list,
    **_each("_BackwardHabit.", "__init__ expect is_expected", list),
    "_PipelineStages.set_habit": lambda: [make("_BackwardHabit")],
    "_PipelineStages.set_policy": lambda: ["1f1b", "never", [0.0, 0.5]],
    "_PipelineStages.follow": lambda: [make("_Following")],
    #
    "_SavedTensor.evict": lambda: [leaf(), True],
    **_each("_SavedTensor.", "__init__ get meet_hooks", list),
    #
    **_each("_TiedWeights.", "__init__ copies", list),
    "_TiedWeights.component": lambda: [leaf(), "cpu:1"],
    "_TiedWeights.homes": lambda: [[[leaf()], [leaf()]], [*LANES]],
    #
    "_DeferredBatchNorm.add": statistics,
    "_DeferredBatchNorm.see": lambda: [0, leaf(), 0.1],
    "_DeferredBatchNorm.commit": lambda: [2],
    **_each("_DeferredBatchNorm.", "__init__ rewind", list),
}

# It lends its fallbacks to the other ops, and has no kernel.
NEVER_SUCCEEDS = "_bare"

# Python implements these for the CPU, and no argument leads the dispatcher there.
_WITHOUT_TENSORS = {
    "_annotate_error",
    "_capture_groups",
    "_capture_state",
    "_describe_body",
    "_handle_signals",
    "_is_exporting",
    "_is_inductor_compiling",
    "_make_state",
}

# The calls that bring a new object to the state in which its methods have most to do.
_FIRST_CALLS = {
    "Portal": ["blue", "put_grad"],
    "InputBuffer": ["add"],
    "CapturedOptimizer": ["step"],
    "_DeferredBatchNorm": ["add"],
}


@functools.cache
def registered_schemas():
    """The schema of each op and method that torch knows of, by the names in `VALID`."""
    found = {}
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "crosslane":
            op, _, overload = name.partition(".")
            found[name] = getattr(getattr(ops, op), overload or "default")._schema
    loose = []
    for schema in torch._C._jit_get_custom_class_schemas():
        first = str(schema.arguments[0].type) if schema.arguments else ""
        if first.startswith(CLASS_PREFIX):
            found[f"{first.removeprefix(CLASS_PREFIX)}.{schema.name}"] = schema
        else:
            loose.append(schema)
    # A static method's schema does not name its class.
    for owner in {name.partition(".")[0] for name in (*found, *VALID) if "." in name}:
        for schema in loose:
            if is_static(owner, schema.name):
                found[f"{owner}.{schema.name}"] = schema
    return found


def is_static(owner, method):
    return not method.startswith("__") and hasattr(getattr(classes, owner), method)


def parameters_of(name):
    """The schema's arguments, without `self`."""
    owner, _, method = name.rpartition(".")
    arguments = registered_schemas()[name].arguments
    return arguments[1:] if owner and not is_static(owner, method) else arguments


def method_of(instance, method):
    # Python's own __getstate__ and __len__ would hide the registered ones.
    return instance._get_method(method)


def make(owner):
    if maker := {"_Following": followed, "_Profile": surveyed}.get(owner):
        return maker()
    instance = getattr(classes, owner)(*VALID[f"{owner}.__init__"]())
    for method in _FIRST_CALLS.get(owner, []):
        method_of(instance, method)(*VALID[f"{owner}.{method}"]())
    return instance


def _on_cpu(op, *arguments):
    with torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.CPU):
        return op(*arguments)


@contextlib.contextmanager
def _walking(instance, method):
    """A walk observes this thread until it ends."""
    walk = classes._Walk() if instance is None else instance
    if method in ("count_memory", "has_missed_saved"):
        walk.begin_survey(*VALID["_Walk.begin_survey"]())
    if method in ("begin_module", "end_module", "profile", "enter", "begin_graph"):
        walk.begin_survey(*VALID["_Walk.begin_survey"]())
        walk.begin_module(*VALID["_Walk.begin_module"]())
    try:
        yield
    finally:
        walk.end()


def call(name, change, mode):
    """Makes the valid call with changed arguments. Only the call itself is in the mode.

    Returns the result, and the object that was called or made, if there is one.
    """
    owner, _, method = name.rpartition(".")
    instance = None
    if name in _WITHOUT_TENSORS:
        function = functools.partial(_on_cpu, getattr(ops, name))
    elif not owner:
        function = getattr(ops, name)
    elif method == "__init__":
        function = getattr(classes, owner)
    elif is_static(owner, method):
        function = getattr(getattr(classes, owner), method)
    else:
        instance = make(owner)
        function = method_of(instance, method)
    arguments = change(VALID[name]())
    with _walking(instance, method) if owner == "_Walk" else contextlib.nullcontext(), mode():
        result = function(*arguments)
    return (None, result) if method == "__init__" else (result, instance)


def backward_from(result):
    """Runs backward from each tensor in a result that has a graph, and reads the others."""
    for tensor in pytree.tree_leaves(result):
        if isinstance(tensor, torch.Tensor):
            copy = tensor.clone()
            if copy.requires_grad:
                copy.backward(copy.detach(), retain_graph=True)


_USES = {
    "Portal": ["blue", "copy", "orange", "put_grad", "use_grad", "tensor"],
    "InputBuffer": ["add", "variables"],
    "PackedVariable": ["scatter_div", "assign_add", "all_reduce", "reduce_grads", "broadcast"],
    "CapturedOptimizer": ["step", "__getstate__", "zero_grad"],
    "_OptimizerHost": ["step", "step"],
    "_DeferredBatchNorm": ["see", "rewind", "commit"],
    "_PipelineRunner": ["forward"],
    "_LaneBlock": ["leave"],
}


def go_on_with(owner, instance):
    """Uses an object that has accepted something odd, as the harm may come only later."""
    if owner == "_PipelineStages":
        backward_from(make("_PipelineRunner").forward(instance, micro_batches()))
    for method in _USES.get(owner, []):
        with contextlib.suppress(Exception):
            backward_from(method_of(instance, method)(*VALID[f"{owner}.{method}"]()))
