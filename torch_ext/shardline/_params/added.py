"""Parameters that a model gains after `initialize`, and that no engine averages or shards."""

import functools

from torch import nn
from torch.nn.modules import module as modules

from shardline._params.handle import find_handle
from shardline._runtime.edits import Edits
from shardline._util.checksum import checksum


class _Registrations:
    """Counts the parameters and submodules that any module is given, which spares a search."""

    def __init__(self) -> None:
        self.count = 0
        modules.register_module_parameter_registration_hook(self._note)
        modules.register_module_module_registration_hook(self._note)

    def _note(self, *_: object) -> None:
        self.count += 1


_registrations = functools.cache(_Registrations)


class AddedParameters:
    """A second optimizer would train these differently on each rank."""

    def __init__(self, model: nn.Module, edits: Edits) -> None:
        self._model, self._edits = model, edits
        self._count = _registrations().count
        # Those that the model has from the start and the engine does not take, as quantized ones.
        self._known = {id(p): p for p in model.parameters() if find_handle(id(p)) is None}
        self._added: dict[str, tuple[nn.Parameter, int]] = {}  # With the version seen last.

    def note_writes(self) -> None:
        """Has the ranks compare the trainable ones that have changed."""
        for name, (param, version) in self._added.items():
            if param.requires_grad and param._version != version and not find_handle(id(param)):
                self._edits.note(f"{name!r}, which was added after initialize,", checksum(param))
                self._added[name] = param, param._version
        if self._count != _registrations().count:
            self._count = _registrations().count
            self._added = {
                name: (param, param._version)
                for name, param in self._model.named_parameters()
                if find_handle(id(param)) is None and id(param) not in self._known
                if type(param) is nn.Parameter
            }
