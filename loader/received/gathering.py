"""Making a trainer's DTensors whole, one at a time and in the same order on all ranks."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from shardload.loader.ranks.agreement import Agreement
from shardload.loader.ranks.groups import ranks_in


class Gathering(ExitStack):
    """A collective would hang without one of its ranks, or mix up two tensors of one shape.

    So the ranks first tell each other what comes next. A mesh may have ranks that hold other
    copies of the model, and those get an agreement of their own.
    """

    def __init__(self, agreement: Agreement) -> None:
        super().__init__()
        self._own = agreement
        self._of_meshes: dict[object, Agreement] = {}

    def meet(self, tensor: Any) -> Agreement | None:
        """From now on, the ranks of its mesh learn of a failure. None if they do already."""
        mesh, has_all = tensor.device_mesh, self._own.size >= dist.get_world_size()
        if has_all or mesh in self._of_meshes or not _is_gathered(tensor):
            return None
        self._of_meshes[mesh] = self.enter_context(Agreement(ranks_in(mesh)))
        return self._of_meshes[mesh]

    def whole(self, name: str, tensor: Any) -> Any:
        """On the meta device, or outside its mesh, the result has no values."""
        if not _is_gathered(tensor):
            return torch.empty(0, device="meta") if tensor.is_meta else tensor
        what = f"{name} {tensor.dtype} {list(tensor.shape)} {list(tensor.placements)}"
        self.require_next(what)
        if agreement := self.meet(tensor):
            agreement.require_same({"the next DTensor": what})
        with torch.no_grad():
            whole = tensor.full_tensor()
        return whole.wait() if hasattr(whole, "wait") else whole

    def require_next(self, what: str | None) -> None:
        """None is the end."""
        for agreement in (self._own, *self._of_meshes.values()):
            agreement.require_same({"the next DTensor": what})


def _is_gathered(tensor: Any) -> bool:
    return tensor.device_mesh.get_coordinate() is not None and not tensor.is_meta
