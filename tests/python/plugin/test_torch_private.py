"""Each name in crosslane._torch_private still does what we rely on."""

import inspect
import itertools
import re
import subprocess
import sys
import threading
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from functorch.compile import aot_function, make_boxed_func, nop
from pinned_names import pinned_in, pins
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torchscript import trace

import crosslane as cl
from crosslane import _torch_private as private
from crosslane._pipeline.patches import patched

PACKAGE = Path(private.__file__).parent
aten = torch.ops.aten


def dynamo_graphs(function, *args, fullgraph=True):
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    torch.compile(function, backend=keep, fullgraph=fullgraph)(*args)
    return graphs


def target_names(function, *args):
    (graph,) = dynamo_graphs(function, *args)
    return {getattr(node.target, "__name__", node.target) for node in graph.graph.nodes}


def test_every_name_is_pinned():
    stated = {name for name in vars(private) if not name.startswith("_")}
    imports = {"Any", "pkgutil", "sys", "torch", "parametrize"}
    not_torchs = {*imports, "LATE", "ATTRIBUTES"}
    pinned = {name.partition(".")[0] for name in pinned_in(globals())}
    assert pinned == (stated | set(private.LATE)) - not_torchs


def test_every_member_of_pytree_that_we_use_is_pinned():
    sources = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    assert set(re.findall(r"\bpytree\.\w+", sources)) <= pinned_in(globals())


def test_importing_looks_up_no_late_name_and_no_compiler():
    code = (
        "import sys, crosslane; private = crosslane._torch_private;"
        "print(*set(private.LATE) & set(vars(private)), *{'torch._dynamo'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize("path", ["torch._ops:Gone", "torch._gone:Name"])
def test_a_late_name_that_is_gone_is_named_in_the_error(path, monkeypatch):
    monkeypatch.setitem(private.LATE, "gone", path)
    with pytest.raises(ImportError, match=f"has no {path.replace(':', '.')}; install"):
        from crosslane._torch_private import gone  # noqa: F401


TREE = {"a": (1, None), "b": ["x"]}
PYTREE = {
    "TreeSpec": lambda kind: (
        isinstance(spec := private.pytree.tree_structure(TREE), kind)
        and (spec.type, spec.num_leaves, spec.unflatten([1, None, "x"])) == (dict, 3, TREE)
    ),
    "keystr": lambda f: f(private.pytree.tree_flatten_with_path(TREE)[0][1][0]) == "['a'][1]",
    "tree_flatten": lambda f: f(TREE)[0] == [1, None, "x"],
    "tree_flatten_with_path": lambda f: [leaf for _, leaf in f(TREE)[0]] == [1, None, "x"],
    "tree_is_leaf": lambda f: f(None) and f(torch.ones(2)) and not f(()),
    "tree_leaves": lambda f: f(TREE) == [1, None, "x"],
    "tree_map": lambda f: f(str, TREE) == {"a": ("1", "None"), "b": ["x"]},
    "tree_map_only": lambda f: f(int, str, TREE) == {"a": ("1", None), "b": ["x"]},
    "tree_structure": lambda f: f(TREE) == f({"a": (0, 0), "b": [0]}) != f(OrderedDict(TREE)),
    "tree_unflatten": lambda f: f(*private.pytree.tree_flatten(TREE)) == TREE,
}


@pins(*(f"pytree.{member}" for member in PYTREE))
def test_pytrees_keep_their_order_and_take_none_for_a_leaf(name):
    member = name.partition(".")[2]
    assert PYTREE[member](getattr(private.pytree, member))


@pins("BatchNormBase", "NormBase")
def test_the_base_covers_its_norms_and_no_others(name):
    batch_norms = {nn.BatchNorm1d, nn.BatchNorm3d, nn.LazyBatchNorm2d, nn.SyncBatchNorm}
    kinds = batch_norms | {nn.InstanceNorm1d, nn.LayerNorm, nn.GroupNorm}
    covered = {kind for kind in kinds if issubclass(kind, getattr(private, name))}
    assert covered == batch_norms | ({nn.InstanceNorm1d} if name == "NormBase" else set())


@pins("count_function_modes", "pop_function_mode", "push_function_mode")
def test_function_modes_are_a_stack(name):
    outside = private.count_function_modes()
    with BaseTorchFunctionMode(), BaseTorchFunctionMode() as inner:
        popped, left = private.pop_function_mode(), private.count_function_modes()
        private.push_function_mode(popped)
        assert (popped, left, private.count_function_modes()) == (inner, outside + 1, outside + 2)


@pins("get_tracing_state", "set_tracing_state")
def test_the_jit_tracer_can_be_paused(name):
    def paused(x):
        state = private.get_tracing_state()
        private.set_tracing_state(None)
        assert not torch.jit.is_tracing()
        private.set_tracing_state(state)
        return x.sin()

    assert "aten::sin" in str(trace(paused, torch.ones(1), check_trace=False).graph)


@pins("current_graph_task_id")
def test_each_backward_pass_has_a_number(name):
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(private.current_graph_task_id()))
    x.sin().backward()
    x.sin().backward()
    assert len({*seen, private.current_graph_task_id()}) == 3


@pins("queue_callback")
def test_a_queued_callback_runs_once_gradients_are_in_place(name):
    x, seen = torch.ones(1, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda _: private.queue_callback(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


@pins("add_script_class")
def test_a_python_class_can_stand_for_a_script_class(name):
    class StandIn:
        pass

    kind = torch.classes.crosslane.Lane("cpu")._type()
    private.add_script_class(StandIn, kind)
    assert torch.jit.annotations.ann_to_type(StandIn, None) == kind


@pins("disable_dynamo")
def test_dynamo_stays_out_of_a_disabled_function(name):
    @private.disable_dynamo
    def hidden(x, *, flag=None):
        assert not torch.compiler.is_dynamo_compiling()
        return x.cos()

    assert list(inspect.signature(hidden).parameters) == ["x", "flag"]
    graphs = dynamo_graphs(lambda x: hidden(x.sin()), torch.ones(1), fullgraph=False)
    assert ["cos" in graph.code for graph in graphs] == [False]


@pins("graph_break")
def test_a_graph_break_gives_its_message(name):
    def broken(x):
        private.graph_break(msg="for this reason")
        return x.sin()

    with pytest.raises(Exception, match="for this reason"):
        dynamo_graphs(broken, torch.ones(1))


@pins("UserError")
def test_a_size_that_depends_on_values_may_be_a_users_error(name):
    def branches(x):
        return x + 1 if x.item() > 0 else x

    with pytest.raises((getattr(private, name), private.Unsupported)):
        torch.compile(branches, backend="eager", fullgraph=True)(torch.ones(()))


@pins("FailOnRecompileLimitHit", "dynamo_config")
def test_one_graph_too_many_is_an_error(name):
    compiled = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)
    with private.dynamo_config.patch(recompile_limit=1, skip_nnmodule_hook_guards=False):
        compiled(torch.ones(1))
        with pytest.raises(private.FailOnRecompileLimitHit):
            compiled(torch.ones(1).double())
    torch.compiler.reset()


@pins("eval_frame", "STANCE")
def test_the_stance_is_one_object_that_can_be_replaced(name, monkeypatch):
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    assert compiled(torch.zeros(())) == 1
    stance = private.eval_frame.DynamoStance("force_eager")
    monkeypatch.setattr(private.eval_frame, private.STANCE, stance)
    assert compiled(torch.zeros(())) == 0


@pins("lookup_backend")
def test_a_backend_by_its_name(name):
    def backend(graph, inputs):
        compiled = private.lookup_backend("aot_eager")(graph, inputs)
        return lambda *args: [2 * one for one in compiled(*args)]

    assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(())) == 4


@pins("Unsupported")
def test_unsupported_from_a_function_in_the_graph_is_a_graph_break(name):
    @torch.compiler.allow_in_graph
    def refuses_fakes(x):
        if type(x) is not Tensor:
            raise private.Unsupported("not with fakes")
        return x + 1

    def model(x):
        return refuses_fakes(x.sin()).cos()

    assert len(dynamo_graphs(model, torch.ones(1), fullgraph=False)) >= 2


@pins("compiler_flags_to_restore")
@pytest.mark.compiled_lanes
def test_compiled_calls_that_overlap_leave_later_compiles_alone(name):
    entered, released = ([threading.Event() for _ in range(2)] for _ in range(2))

    def backend(graph, _):
        def run(*inputs):
            index = int(inputs[0].item())
            entered[index].set()
            released[index].wait()
            return graph(*inputs)

        return run

    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    compiled = torch.compile(lambda x: x + 1, backend=backend, fullgraph=True, dynamic=False)
    with patched(getattr(private, name)()):
        threads = [threading.Thread(target=compiled, args=[torch.tensor([at])]) for at in (0, 1)]
        for thread, event in zip(threads, entered, strict=True):
            thread.start()
            event.wait(60)
        for thread, event in zip(threads, released, strict=True):
            event.set()
            thread.join()
    assert len(dynamo_graphs(broken, torch.ones(1), fullgraph=False)) == 2
    assert private.dynamo_config.automatic_dynamic_shapes


@pins("adjust_muon_lr")
def test_muon_scales_its_rate_by_the_shape(name):
    assert getattr(private, name)(0.5, None, (16, 4)) == 1.0


@pins("inductor_state")
@pytest.mark.real_device
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_inductor_has_a_fake_mode_while_it_traces(name, backend):
    state, answers = getattr(private, name), []

    @torch.compiler.allow_in_graph
    def asks(x):
        answers.append(isinstance(state.fake_mode, private.FakeTensorMode))
        answers.append(state.aot_compilation is True)
        return x

    torch.compile(lambda x: asks(x), backend=backend)(torch.ones(1))
    assert any(answers[::2]) == (backend == "inductor") and not any(answers[1::2])


@pins("FakeTensorMode")
def test_a_fake_mode_computes_shapes_from_real_tensors_too(name):
    real = torch.ones(2, 3)
    with getattr(private, name)(allow_non_fake_inputs=True):
        product = real @ torch.empty(3, 2**40)
    assert (product.shape, product.device.type) == ((2, 2**40), "cpu")


@pins("get_current_node", "is_fake")
def test_dynamo_runs_a_node_on_fakes(name):
    ask = {
        "get_current_node": lambda x: getattr(private.get_current_node(), "target", None) is asks,
        "is_fake": lambda x: private.is_fake(x),
    }[name]
    answers = []

    @torch.compiler.allow_in_graph
    def asks(x):
        answers.append(ask(x))
        return x + 1

    dynamo_graphs(lambda x: asks(x), torch.ones(1))
    assert (answers[0], answers[-1]) == (True, False)


@pins("BaseHOP", "BaseHOPVariable", "hop_variable_classes")
def test_dynamo_gives_a_higher_order_op_its_subgraph_and_what_that_closes_over(name, monkeypatch):
    class Op(private.BaseHOP):
        def __call__(self, subgraph, *operands, option):
            calls.append((isinstance(subgraph, torch.fx.GraphModule), len(operands), option))
            return subgraph(*operands)

    class Variable(private.BaseHOPVariable):
        supports_aliasing = True

    op, calls = Op(f"pins_{name}"), []
    monkeypatch.setitem(private.hop_variable_classes, op.__name__, Variable)
    x = torch.ones(2)
    dynamo_graphs(lambda a, b: op(lambda: a + b, option=3), x, x[:])
    assert set(calls) == {(True, 2, 3)}


@pins("are_transforms_active")
def test_a_transform_shows_inside_it(name):
    answers = []

    def asks(x):
        answers.append(private.are_transforms_active())
        return x.sum()

    for run in (asks, torch.vmap(asks), torch.func.grad(asks)):
        run(torch.ones(2))
    assert answers == [False, True, True]


@pins("HigherOrderOperator")
def test_the_class_of_cond_and_its_kin(name):
    ops = aten.add.Tensor, torch.ops.higher_order.cond, torch.add
    assert [isinstance(one, private.HigherOrderOperator) for one in ops] == [False, True, False]


@pins("computes_tangents")
def test_a_functions_forward_can_be_told_from_a_block_without_grad(name):
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx):
            return private.computes_tangents()

    with torch.no_grad():
        assert (private.computes_tangents(), Asks.apply()) == (True, False)


@pins("COMPILED_CHILD")
def test_a_compiled_module_holds_the_plain_one(name):
    module = nn.ReLU()
    assert dict(torch.compile(module).named_children()) == {private.COMPILED_CHILD: module}


@pins("has_compatible_shallow_copy_type")
def test_which_tensor_can_take_over_the_data_of_which(name):
    x = torch.ones(1)
    assert private.has_compatible_shallow_copy_type(x, x.double())
    assert not private.has_compatible_shallow_copy_type(x, x.to_sparse())


@pins("DYNAMO_MODULE")
def test_compiling_imports_dynamo_under_this_name(name):
    dynamo_graphs(torch.sin, torch.ones(1))
    assert hasattr(sys.modules[private.DYNAMO_MODULE], "optimize")


@pins("INDUCTOR_MODULE")
def test_the_state_of_inductor_is_in_this_package(name):
    assert type(private.inductor_state).__module__.startswith(f"{private.INDUCTOR_MODULE}.")
    assert private.INDUCTOR_MODULE in sys.modules


@pins("CompiledFxGraph", "COMPILED_GRAPH_MODULE")
@pytest.mark.real_device
def test_inductor_calls_a_graph_that_knows_its_writes(name, monkeypatch):
    kind, seen = private.CompiledFxGraph, []
    run = kind.__call__

    def watched(graph, inputs):
        seen.extend(inputs[at] for at in graph.mutated_input_idxs)
        return run(graph, inputs)

    compiled, total = torch.compile(lambda x, total: total.add_(x.sin())), torch.zeros(2)
    compiled(torch.ones(2), total)
    monkeypatch.setattr(kind, "__call__", watched)
    compiled(torch.ones(2), total)
    assert len(seen) == 1 and seen[0] is total
    assert kind.__module__ == private.COMPILED_GRAPH_MODULE


@pins("STOP_ERROR_PREFIX")
def test_a_checkpoint_stops_its_recompute_with_this_exception(name):
    seen = []

    def part(x):
        try:
            return x.sin()
        except Exception as error:
            seen.append(type(error).__name__.startswith(private.STOP_ERROR_PREFIX))
            raise

    checkpoint(part, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    assert seen == [True]


@pins("DATA_TARGET")
def test_dynamos_node_for_data(name):
    assert private.DATA_TARGET in target_names(lambda x: x.data + 1, torch.ones(1))


@pins("FUNCTION_TARGET")
def test_dynamos_node_for_a_custom_function(name):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    x = torch.ones(1, requires_grad=True)
    assert private.FUNCTION_TARGET in target_names(lambda x: Twice.apply(x), x)


@pins("TRANSFORM_TARGETS")
def test_dynamos_nodes_for_transforms(name):
    def model(x):
        vmapped, grad = torch.vmap(torch.sin)(x), torch.func.grad(torch.sum)(x)
        return vmapped + grad + torch.func.jvp(torch.sin, (x,), (x,))[1]

    assert set(private.TRANSFORM_TARGETS) <= target_names(model, torch.ones(2))


@pins("BORROWED_KEYS")
def test_the_library_borrows_the_same_keys(name):
    keys = [torch._C._dispatch_key_parse(key) for key in private.BORROWED_KEYS]
    assert all(map(torch._C._dispatch_has_backend_fallback, keys))


@pins("let_higher_order_ops_through")
@pytest.mark.parametrize("key_name", private.BORROWED_KEYS)
def test_old_and_new_higher_order_ops_pass_a_borrowed_key(name, key_name):
    class Later(private.HigherOrderOperator):
        def __call__(self):
            pass

    key = torch._C._dispatch_key_parse(key_name)
    for op in (torch.ops.higher_order.cond, Later(f"pins_{key_name}")):
        assert not op.non_fallthrough_keys.has(key)


@pins("keep_tangents_contiguous")
def test_backward_passes_through_an_expanded_output_of_compiled_code(name):
    x = torch.ones(1, requires_grad=True)
    torch.compiler.reset()
    y = torch.compile(lambda x: (x * 2).expand(3), backend="aot_eager")(x)
    y.backward(torch.tensor([1.0, 2.0, 3.0]))
    assert x.grad.item() == 12


@pins("let_compiled_backwards_overlap")
@pytest.mark.compiled_lanes
def test_two_lanes_may_be_in_compiled_backward_passes_at_once(name):
    meeting = threading.Barrier(2, timeout=30)

    def meets(graph, _):
        def run(*inputs):
            if next(turns) in (1, 2):  # The last stage's second, and the first stage's first.
                meeting.wait()
            return graph(*inputs)

        return make_boxed_func(run)

    turns, stages = itertools.count(), nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    for stage in stages:
        stage.forward = aot_function(lambda x: x * 2, fw_compiler=nop, bw_compiler=meets)
    pipe = cl.Pipeline(stages, [1, 1], devices=["cpu:0", "cpu:1"], chunks=2, checkpoint="never")
    x = torch.ones(2, 1, requires_grad=True)
    pipe(x).sum().backward()
    assert x.grad.tolist() == [[4], [4]]


@pins("top_saved_tensors_hooks", "pop_saved_tensors_hooks", "push_saved_tensors_hooks")
def test_saved_tensor_hooks_are_a_stack(name):
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.abs):
        hooks = private.top_saved_tensors_hooks(False)
        private.pop_saved_tensors_hooks()
        assert private.top_saved_tensors_hooks(False) is None
        private.push_saved_tensors_hooks(*hooks)
        assert private.top_saved_tensors_hooks(False) == (torch.neg, torch.abs)


@pins("is_in_data_parallel")
def test_distributed_data_parallel_says_when_it_calls_its_module(name):
    layer, seen = torch.nn.Linear(1, 1), []
    layer.register_forward_hook(lambda *_: seen.append(private.is_in_data_parallel()))
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        for model in (torch.nn.parallel.DistributedDataParallel(layer), layer):
            model(torch.ones(1))
    finally:
        torch.distributed.destroy_process_group()
    assert seen == [True, False]


@pins("is_caching_parametrizations", "parametrization_cache")
def test_parametrizations_are_cached_by_module_and_name(name):
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(1, 1))
    assert not private.is_caching_parametrizations()
    with torch.nn.utils.parametrize.cached():
        assert private.is_caching_parametrizations()
        assert layer.weight is private.parametrization_cache()[id(layer), "weight"]
