"""The import hook that gives Shardline for `deepspeed`, and adapts the libraries that drive it.

Every Python under `shardline as-deepspeed` runs this file as it starts, without the package around
it. So at first it imports only what Python has loaded already, and names all else by a string.
"""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# The release whose interface Shardline has. Libraries choose their code by it.
VERSION = "0.19.6"

# For a module of another library: the functions of ours that get it, once it has been imported.
ADAPTERS: dict[str, str | tuple[str, ...]] = {
    "accelerate.state": "shardline._alias.accelerate_state:adapt",
    "accelerate.utils": "shardline._alias.libraries:add_deepspeed_names",
    "accelerate.accelerator": (
        "shardline._alias.libraries:add_deepspeed_names",
        "shardline._alias.libraries:keep_optimizers",
        "shardline._alias.libraries:report_idle_clipping",
    ),
    "lightning.pytorch.strategies.deepspeed": "shardline._alias.lightning_strategy:adapt",
    "pytorch_lightning.strategies.deepspeed": "shardline._alias.lightning_strategy:adapt",
    "transformers.integrations.deepspeed": (
        "shardline._alias.libraries:give_config_its_base",
        "shardline._hf.stock:keep_weights_under_autocast",
    ),
    "transformers.trainer": (
        "shardline._alias.libraries:add_deepspeed_names",
        "shardline._hf.stock:take_over",
    ),
    "trl.models.utils": "shardline._alias.libraries:leave_hooks_alone",
}

_METADATA = f"""\
Metadata-Version: 2.1
Name: deepspeed
Version: {VERSION}
Summary: Shardline, standing in for DeepSpeed
"""

# What to use for some of the modules that DeepSpeed has and Shardline lacks.
_INSTEAD = dict.fromkeys(
    ("sequence", "runtime.sequence_parallel"),
    ". Write the attention with torch's context_parallel or an all-to-all: see "
    '"Context parallelism" in its manual',
)


def install() -> None:
    """From now on `import deepspeed` gives Shardline in this process. It may be called again."""
    if is_installed():
        return
    if real := [name for name in sys.modules if name.partition(".")[0] == "deepspeed"]:
        importlib.import_module("shardline._util.logging").logger.warning(
            "DeepSpeed itself has been imported. Code that holds it keeps it, and every later "
            "`import deepspeed` gives Shardline"
        )
        for name in real:
            del sys.modules[name]
    sys.meta_path.insert(0, _Finder())
    for name in [name for name in ADAPTERS if name in sys.modules]:
        _adapt(sys.modules[name], name)


def is_installed() -> bool:
    return any(isinstance(finder, _Finder) for finder in sys.meta_path)


def _call(function: str, module: ModuleType) -> None:
    home, _, name = function.partition(":")
    getattr(importlib.import_module(home), name)(module)


def _adapt(module: ModuleType, name: str) -> None:
    functions = ADAPTERS[name]
    for function in (functions,) if isinstance(functions, str) else functions:
        _call(function, module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "deepspeed":
            return ModuleSpec(name, _Loader(), is_package=True)  # type: ignore[arg-type]
        if name.startswith("deepspeed."):  # Those that exist have come with the package.
            remedy = _INSTEAD.get(name.removeprefix("deepspeed."), "")
            raise ModuleNotFoundError(
                f"Shardline stands in for DeepSpeed here, and has no module {name!r}{remedy}"
            )
        if name not in ADAPTERS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = _AdaptingLoader(spec)  # type: ignore[assignment]
                return spec
        return None

    def find_distributions(self, context: object = None) -> Iterator[object]:
        """For `importlib.metadata`. A search of other directories, as pip's is, finds nothing."""
        name, path = getattr(context, "name", None), getattr(context, "path", sys.path)
        if (name or "deepspeed").lower() != "deepspeed" or path != sys.path:
            return
        from importlib.metadata import Distribution

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                return {"METADATA": _METADATA, "top_level.txt": "deepspeed\n"}.get(filename)

            def locate_file(self, path: object) -> object:  # type: ignore[override]
                return importlib.import_module("pathlib").Path(__file__).parent / path

        yield StandIn()


class _Loader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _call("shardline._alias.package:fill", module)


class _AdaptingLoader:
    """Stands for a module's own loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)  # type: ignore[union-attr]
        _adapt(module, self._spec.name)
