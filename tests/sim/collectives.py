"""The process group backend "simccl", which is to the simulator what NCCL is to CUDA.

It takes only the device's tensors, works on a stream of its own, and its `wait` makes the current
stream wait. Between several ranks the values go through gloo, for which the host does wait.
"""

import torch
import torch.distributed as dist

sent_from: list[tuple[torch.device, torch.dtype, int]] = []
"""The device, dtype and size of each tensor that was summed."""


class _Work(dist.Work):
    def __init__(self, tensor, stream):
        super().__init__()
        self._tensor, self._done = tensor, stream.record_event()

    def wait(self, timeout=None):
        torch.accelerator.current_stream(self._tensor.device).wait_event(self._done)
        return True


class _Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)  # Older torch has no subclass that takes the store.
        self._store = store
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._streams = {}

    def get_group_store(self):
        return self._store

    def getBackendName(self):
        return "simccl"

    def allreduce(self, tensors, options=None):
        sent_from.append((tensors[0].device, tensors[0].dtype, tensors[0].numel()))
        return self._run(tensors[0], self._gloo.allreduce)

    def broadcast(self, tensors, options=None):
        return self._run(tensors[0], self._gloo.broadcast)

    def _run(self, tensor, exchange):
        if tensor.device.type != "sim":
            raise RuntimeError(f"simccl: it cannot send a tensor that is on {tensor.device}")
        if tensor.device not in self._streams:
            self._streams[tensor.device] = torch.Stream(tensor.device)
        stream = self._streams[tensor.device]
        stream.wait_stream(torch.accelerator.current_stream(tensor.device))
        tensor.record_stream(stream)
        with stream:
            values = tensor.cpu() if self.size() > 1 else tensor.clone()
            if self.size() > 1:
                exchange([values]).wait()
            tensor.copy_(values)
        return _Work(tensor, stream)


dist.Backend.register_backend("simccl", _Group, devices=["sim"])
