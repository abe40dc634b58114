"""New memory for a model: on `device=`, for one on the meta device above all, and for a tie that must part."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Hashable, Mapping

import torch
from torch.nn.parameter import Parameter, is_lazy

from toro._compat.load_hooks import swap_contents
from toro._core.errors import DeviceError
from toro._core.memory import memory_of, tie_of
from toro._core.messages import listing
from toro._weights.filling.conventions import COUNTER
from toro._weights.filling.slots import Slots


class Placement:
    """Stand-ins for the model's tensors, which themselves stay as they are until `install`."""

    def __init__(self, model: Slots, device: torch.device | None, declared_ties: Mapping[str, str]) -> None:
        self._model = model
        self.tensors = {name: model.slots[name] for name in filter(model.is_tensor, model.slots)}
        """For each slot, the tensor whose memory it will have."""
        self.separated: dict[str, Parameter] = {}
        self._empty: dict[str, torch.Tensor] = {}
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._memory: dict[Hashable, torch.Tensor] = {}
        if device is None:
            self._require_memory()
        elif device.type == "meta" or model.is_distributed:
            raise model.refusal("device= takes a real device, and no distributed model", DeviceError)
        else:
            with torch.inference_mode(False):
                self._place(torch.empty(0, device=device).device, declared_ties)  # which has an index

    def _require_memory(self) -> None:
        if name := next((name for name, tensor in self.tensors.items() if tensor.is_meta), None):
            cure = "Give it memory with toro.load_into(model, source, device=...)"
            if self._model.is_distributed:
                cure = (
                    "Call model.to_empty(device=...), tie its weights again and compute its unsaved buffers"
                )
            raise self._model.refusal(
                f"{name} is on the meta device, which holds no values. {cure}", DeviceError
            )

    def _place(self, device: torch.device, declared_ties: Mapping[str, str]) -> None:
        everything = self._model.tensors | self.tensors
        for prefix, module in self._model.modules:
            for key, value in vars(module).items():
                # One with a history was computed from the parameters, and is computed again in `forward`.
                if isinstance(value, torch.Tensor) and value.is_meta and value.is_leaf:
                    everything[prefix + key] = value
        self._empty = {name: tensor for name, tensor in everything.items() if tensor.is_meta}
        for name, tensor in everything.items():
            if tensor.device != device and id(tensor) not in self._stand_ins:
                # `init_empty_weights` can leave no trace of a tie that the model declares.
                like = self._empty.get(declared_ties.get(name, name), tensor) if tensor.is_meta else tensor
                like = like if like.data.shape == tensor.data.shape else tensor
                stand_in = self._stand_in(name, like.data, device).requires_grad_(tensor.requires_grad)
                self._stand_ins[id(tensor)] = tensor, stand_in
        for name, tensor in self.tensors.items():
            if id(tensor) in self._stand_ins and not is_lazy(tensor):
                self.tensors[name] = self._stand_ins[id(tensor)][1]

    def _stand_in(self, name: str, old: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Tensors that share memory get stand-ins that do."""
        if not old.is_meta:
            if (key := tie_of(old)) not in self._memory or isinstance(key, int):
                self._memory[key] = old.to(device)
            return self._memory[key].detach()
        if (key := memory_of(old)) not in self._memory:
            make = torch.zeros if name.endswith(COUNTER) else torch.empty  # a file may lack that one
            self._memory[key] = make(old.untyped_storage().nbytes(), dtype=torch.uint8, device=device)
        new = torch.empty(0, dtype=old.dtype, device=device)
        return new.set_(self._memory[key].untyped_storage(), old.storage_offset(), old.shape, old.stride())

    def separate(self, name: str) -> None:
        """Give a tied parameter memory of its own."""
        tied = self.tensors[name]
        self.tensors[name] = self.separated[name] = Parameter(torch.empty_like(tied), tied.requires_grad)

    def empty_ids(self) -> set[int]:
        """The ids of the tensors that have no values to keep."""
        return set(map(id, self._empty.values()))

    def require_filled(self, filled: Collection[str], file: str) -> None:
        """Raise if a meta tensor would be left with whatever its new memory holds."""
        memory = {name: memory_of(tensor.data) for name, tensor in self._empty.items()}
        written = {memory[name] for name in filled if name in memory}
        saved = self.tensors.keys() - filled
        left = [name for name in memory if name in saved or memory[name] not in written]
        if left := [name for name in left if not name.endswith(COUNTER)]:
            cure = "Build the model inside accelerate.init_empty_weights(), which leaves buffers real"
            if any(isinstance(self._empty[name], Parameter) for name in left):
                cure = "Build those parts of the model on a real device"
            cause = f"{listing(left)} would stay on the meta device, as {file} does not fill them. {cure}"
            raise self._model.refusal(cause, DeviceError)

    def install(self, undo: contextlib.ExitStack) -> None:
        """Give the model's tensors their new memory."""
        for tensor, stand_in in self._stand_ins.values():
            swap_contents(tensor, stand_in)
            undo.callback(swap_contents, tensor, stand_in)
        empty, first = self.empty_ids(), dict[Hashable, Parameter]()
        for prefix, module in self._model.modules if empty or self.separated else ():
            for key, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                new = self.separated.get(prefix + key, old)
                if id(new) in empty and not is_lazy(new):
                    # `init_empty_weights` makes two parameters of a tie, each with a part of the gradient.
                    new = first.setdefault(tie_of(new), new)
                if new is not old:
                    setattr(module, key, new)
                    undo.callback(setattr, module, key, old)
