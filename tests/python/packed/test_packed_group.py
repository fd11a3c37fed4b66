"""A group does what each of its variables would, in few copies."""

import pickle

import pytest
import torch
from backends import simulator, synchronize
from torch.testing import assert_close

import crosslane as cl

MAKERS = [
    lambda: torch.randn(3, 2),
    lambda: torch.randn(()),
    lambda: torch.randn(0),
    lambda: torch.randn(4, 3).T,
    lambda: torch.randn(5).bfloat16(),
    lambda: torch.randint(9, (4,)),
    lambda: torch.randn(70_000),
    lambda: torch.randn(2),
]


def variables_on(lanes, makers=MAKERS):
    torch.manual_seed(0)
    names, made = lanes.first(3), []
    for number, make in enumerate(makers):
        components = []
        for at, name in enumerate(names):
            with cl.on_lane(name):
                component = make().to(lanes.device_of(at))
                if component.is_floating_point() and (number, at) != (1, 2):
                    component.requires_grad_().grad = make().to(lanes.device_of(at))
            components.append(component)
        made.append(cl.PackedVariable(components, names))
    return made


def contents_of(variables):
    found = []
    for variable in variables:
        for lane in variable.devices:
            with cl.on_lane(lane):
                found.append(
                    [
                        one if one is None else one.cpu()
                        for one in (variable.value(), variable.value().grad)
                    ]
                )
    return found


@pytest.mark.parametrize("method", ["broadcast", "all_reduce", "reduce_grads"])
def test_it_gives_the_same_bits_as_each_variable(method, lanes):
    together, apart = variables_on(lanes), variables_on(lanes)
    arguments = [lanes[1]] if method == "broadcast" else []
    getattr(cl.PackedGroup(together), method)(*arguments)
    for variable in apart:
        getattr(variable, method)(*arguments)
    assert_close(contents_of(together), contents_of(apart), rtol=0, atol=0)
    synchronize()


@pytest.mark.simulator
@pytest.mark.several_devices
def test_many_variables_take_one_copy_for_each_device(lanes):
    group = cl.PackedGroup(variables_on(lanes, MAKERS[:1] * 50))
    simulator.reset_counters()
    group.broadcast(lanes[0])
    assert simulator.counters().device_copies == 2


def test_a_write_is_counted_and_a_group_pickles():
    first, second = torch.ones(2), torch.zeros(2)
    group = cl.PackedGroup([cl.PackedVariable([first, second], ["cpu:0", "cpu:1"])])
    group.broadcast("cpu:0")
    assert (first._version, second._version) == (0, 1)
    other, copied = pickle.loads(pickle.dumps((group, second)))
    other.all_reduce()
    assert (copied.tolist(), second.tolist()) == ([2, 2], [1, 1])


def test_what_is_refused():
    one, other = (cl.PackedVariable([torch.ones(2)], [lane]) for lane in ("cpu:0", "cpu:1"))
    for variables, message in ([], "empty"), ([one, other], "other lanes"), ([one, one], "twice"):
        with pytest.raises(ValueError, match=message):
            cl.PackedGroup(variables)
    with pytest.raises(TypeError, match="item 0 is a Tensor"):
        cl.PackedGroup([torch.ones(2)])
    with pytest.raises(ValueError, match="cpu:1"):
        cl.PackedGroup([one]).broadcast("cpu:1")


def pairs_of(count, dtype=torch.float32):
    def pair():
        return [torch.ones(2, dtype=dtype, requires_grad=True) for _ in range(2)]

    return [cl.PackedVariable(pair(), ["cpu:0", "cpu:1"]) for _ in range(count)]


def test_gradients_that_share_memory_are_each_summed_once():
    variables = pairs_of(2)
    (a, b), (c, d) = ([one.get_var_on_device(lane) for lane in one.devices] for one in variables)
    shared = torch.ones(3)
    a.grad, c.grad = shared[:2], shared[1:]
    b.grad, d.grad = torch.full((2,), 10.0), torch.full((2,), 100.0)
    cl.PackedGroup(variables).reduce_grads()
    assert [one.grad.tolist() for one in (a, b, c, d)] == [[11, 11]] * 2 + [[101, 101]] * 2


def test_a_gradient_loses_the_history_of_one_lane():
    (variable,) = pairs_of(1)
    components = [variable.get_var_on_device(lane) for lane in variable.devices]
    for one in components:
        one.grad = one.square()
    cl.PackedGroup([variable]).reduce_grads()
    assert [(one.grad.tolist(), one.grad.grad_fn) for one in components] == [([2, 2], None)] * 2


def test_autocast_of_the_other_half_type():
    variables = pairs_of(2, torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        cl.PackedGroup(variables).all_reduce()
    assert variables[1].get_var_on_device("cpu:1").tolist() == [2, 2]


def test_a_freed_component_is_refused():
    (variable,) = pairs_of(1)
    variable.get_var_on_device("cpu:1").untyped_storage().resize_(0)
    for handle in (variable, cl.PackedGroup([variable])):
        with pytest.raises(ValueError, match="on cpu:1 has been freed"):
            handle.all_reduce()


@pytest.mark.parametrize("call", [lambda one: one.all_reduce(), lambda one: one.broadcast("cpu:0")])
@pytest.mark.parametrize("fault", ["expanded", "made in inference mode"])
def test_a_component_that_takes_no_writes_is_refused_before_any(call, fault):
    with torch.inference_mode(fault != "expanded"):
        last = torch.ones(1).expand(3) if fault == "expanded" else torch.ones(3)
    lanes = ["cpu:0", "cpu:1", "cpu:2"]
    strided = [torch.full((6,), float(number))[::2] for number in range(3)]
    tensors = [torch.full((3,), 2.0), torch.zeros(3), last]
    earlier, variable = (cl.PackedVariable(one, lanes) for one in (strided, tensors))
    for handle in (variable, cl.PackedGroup([earlier, variable])):
        with pytest.raises(ValueError, match=f"on cpu:2 .*{fault}"):
            call(handle)
    assert [one[0] for one in strided + tensors] == [0, 1, 2, 2, 0, 1]
    variable.broadcast("cpu:2")
    assert [one[0] for one in tensors] == [1, 1, 1]
