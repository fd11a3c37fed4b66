"""What a packed variable is, which component it stands for, and what it does across them."""

import copy
import pickle
import threading

import pytest
import torch
from stream_tools import assert_values, made_on, nth_lane, on_host, read_on, sent_to
from torch import nn
from torch.testing import assert_close

import crosslane as cl


@pytest.fixture
def homes(lanes):
    """The components' lanes, in an order of their own."""
    return [lanes[2], lanes[0], lanes[1]]


@pytest.fixture
def tensors(homes):
    return [nn.Parameter(sent_to(lane, torch.rand(2, 2) + 1)) for lane in homes]


@pytest.fixture
def pack(tensors, homes):
    return cl.PackedVariable(tensors, homes, name="w")


def test_it_shares_its_tensors_and_keeps_their_order(pack, tensors, homes):
    assert pack.devices == [cl.Lane(lane) for lane in homes]
    assert all(pack.get_var_on_device(lane) is t for lane, t in zip(homes, tensors, strict=True))
    assert (pack.name, pack.shape, pack.dtype) == ("w", (2, 2), torch.float32)
    assert pack.requires_grad and pack.is_initialized()


def test_defaults(device):
    one, other = (cl.PackedVariable([torch.ones(1, device=device)]) for _ in range(2))
    assert one.devices == [cl.Lane(device)]
    assert one.name != other.name
    assert not one.requires_grad


def test_a_component_on_meta_is_not_initialized():
    real = torch.ones(2)
    pack = cl.PackedVariable([real, torch.empty(2, device="meta")], ["cpu:0", "cpu:1"])
    assert not pack.is_initialized()
    with pytest.raises(ValueError, match="cpu:1 is on the meta device"):
        pack.all_reduce()
    assert real.tolist() == [1, 1]


def test_the_current_lane_picks_for_its_own_thread(pack, tensors, lanes):
    elsewhere = []
    with cl.on_lane(lanes[2]):
        assert pack.value() is pack.get_var_on_current_device() is tensors[0]
        thread = threading.Thread(target=lambda: elsewhere.append(pack.value()))
        thread.start()
        thread.join()
    assert elsewhere[0] is pack.value() is tensors[1]


@pytest.mark.accelerator
def test_with_no_lane_the_current_stream_picks(pack, tensors, lanes):
    assert pack.value() is tensors[1]
    stream = cl.Lane(lanes[1]).stream
    # In torch 2.12, entering a stream does not enter its device.
    with torch.accelerator.device_index(stream.device_index), stream:
        assert pack.value() is tensors[2]


@pytest.mark.several_devices
def test_with_no_lane_the_current_device_picks(lanes):
    homes = [lanes[1], lanes[0], nth_lane(lanes.device_of(1), 1)]
    tensors = [made_on(lane) for lane in homes]
    pack = cl.PackedVariable(tensors, homes)
    assert pack.value() is tensors[1]
    with torch.accelerator.device_index(1):
        assert pack.value() is tensors[0]
        with cl.Lane(homes[2]).stream:
            assert pack.value() is tensors[2]


def test_a_view_stays_on_its_lane(pack, tensors, lanes):
    view = pack.on_device(lanes[1])
    with cl.on_lane(lanes[2]):
        assert view.device == cl.Lane(lanes[1])
        assert view.var() is view.value() is tensors[2]
    assert (view.name, view.shape, view.dtype) == (pack.name, pack.shape, pack.dtype)


def ones(beside, *shape):
    return torch.ones(shape, device=beside[0].device)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        torch.sin,
        lambda w: torch.cat([w, w]),
        lambda w: torch.add(ones(w, 2), other=w),
        lambda w: nn.functional.linear(ones(w, 3, 2), w),
        lambda w: nn.functional.embedding(ones(w, 1).long(), w),
        lambda w: nn.functional.softmax(w, 0),
        lambda w: torch.einsum("ij,jk", w, w),
        lambda w: ones(w, 2) @ w - 1 / w + w**2 * -w[0],
        lambda w: abs(w) % 1,
        lambda w: w * (w > 1.5) + w * (w <= 1.5) * 2,
        lambda w: w * (w == w[0, 0]) + w * (w != 1) * 2,
    ],
)
def test_torch_takes_it_as_the_component(use, pinned, pack, tensors, lanes):
    # A read through a view is not ordered with its lane, so the reader waits for that itself.
    reader = nth_lane(lanes.device_of(1), 3) if pinned else lanes[1]
    plain = cl.copy(tensors[2].detach(), lanes[1], reader).requires_grad_()
    with cl.on_lane(reader):
        actual, expected = use(pack.on_device(lanes[1]) if pinned else pack), use(plain)
        (actual + expected).sum().backward()
    assert_close(on_host((actual, tensors[2].grad)), on_host((expected, plain.grad)))
    assert tensors[0].grad is tensors[1].grad is None


def test_broadcast_and_all_reduce_write_to_parameters(pack, tensors, lanes):
    source = read_on(lanes[1], tensors[2])
    pack.broadcast(lanes[1]).all_reduce()
    assert_values(tensors, [3 * on_host(source)] * 3)


def test_reduce_grads_adds_in_the_order_of_devices(pack, tensors, homes):
    for tensor, lane, value in zip(tensors, homes, [1e20, -1e20, 1.0], strict=True):
        tensor.grad = sent_to(lane, torch.full((2, 2), value))
    pack.reduce_grads()
    assert_values([tensor.grad for tensor in tensors], [torch.ones(2, 2)] * 3)
    assert len({tensor.grad.data_ptr() for tensor in tensors}) == 3


@pytest.mark.parametrize("layout", [torch.clone, torch.Tensor.to_sparse])
def test_reduce_grads_with_missing_gradients(layout, pack, tensors, homes):
    pack.reduce_grads()
    assert all(tensor.grad is None for tensor in tensors)
    for index in (1, 2):
        tensors[index].grad = sent_to(homes[index], layout(torch.eye(2)))
    pack.reduce_grads()
    assert_values([tensor.grad for tensor in tensors], [2 * torch.eye(2)] * 3)


def test_a_tensor_on_two_lanes_has_its_gradient_counted_once(device):
    tensor = torch.zeros(2, 2, device=device, requires_grad=True)
    tensor.grad = torch.ones_like(tensor)
    cl.PackedVariable([tensor] * 2, [device, nth_lane(device, 1)]).reduce_grads()
    assert_values(tensor.grad, torch.ones(2, 2))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_it_pickles_with_its_views_and_tensors(clone, pack, tensors, lanes):
    values = on_host(tensors)  # Also lets the current streams read every component.
    new_pack, view, new_tensors = clone((pack, pack.on_device(lanes[1]), tensors))
    assert (new_pack.name, new_pack.devices) == (pack.name, pack.devices)
    assert view.var() is new_pack.get_var_on_device(lanes[1]) is new_tensors[2]
    assert_values(new_tensors, values)
    assert [new.device for new in new_tensors] == [old.device for old in tensors]
    assert new_tensors[2] is not tensors[2]


ONE = torch.ones(2)


@pytest.mark.parametrize(
    ("args", "error", "says"),
    [
        (([],), ValueError, "empty"),
        ((ONE,), TypeError, "one tensor"),
        (([ONE, 1.0],), TypeError, "component 1 is a float"),
        (([ONE, ONE[:1]], ["cpu:0", "cpu:1"]), ValueError, "component 1 has shape"),
        (([ONE, ONE.int()], ["cpu:0", "cpu:1"]), ValueError, "component 1 is Int"),
        (([ONE, ONE],), ValueError, "components 0 and 1 are both on"),
        (([ONE, ONE], ["cpu", "cpu:0"]), ValueError, "components 0 and 1 are both on"),
        (([ONE], ["meta"]), ValueError, "component 0 is on cpu"),
        (([ONE], ["cpu:0", "cpu:1"]), ValueError, "1 components but 2 devices"),
        (([ONE], ["cuda:99"]), ValueError, "cuda:99"),
        (([ONE], "cpu:0"), TypeError, "devices is one lane"),
        (([ONE], None, 3), TypeError, "name is"),
    ],
)
def test_bad_components_are_refused(args, error, says):
    with pytest.raises(error, match=says):
        cl.PackedVariable(*args)


@pytest.mark.several_devices
def test_a_lane_must_fit_its_tensor(lanes):
    with pytest.raises(ValueError, match=f"1 is on {lanes[0]} but its lane is {lanes[1]}"):
        cl.PackedVariable([made_on(lanes[0]), made_on(lanes[0])], lanes.first(2))


@pytest.mark.parametrize("method", ["get_var_on_device", "on_device", "broadcast"])
def test_an_unknown_lane_is_refused(method, pack, homes, lanes):
    says = f"'w' has no component on {lanes[3]}.*{', '.join(homes)}"
    with pytest.raises(ValueError, match=says):
        getattr(pack, method)(lanes[3])
