"""Guards the promise that programs keep working: public_names.txt may only gain lines.

A line may change only by gaining optional arguments at its end.
"""

import argparse
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import shardline
import shardline.hf
import shardline.lightning
from shardline._cli import native
from shardline._cli.main import make_parser
from shardline._config.schema import ALIASES, KEYS, OLD_FLAGS

RECORD = Path("tests/public_names.txt")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("shardline")


def signature(name, thing):
    if not (is_ours(thing) and inspect.isfunction(thing)):
        return name
    params = inspect.signature(thing).parameters.values()
    text = ", ".join(str(p.replace(annotation=p.empty)) for p in params if p.name != "self")
    return f"{name}({re.sub(r'<[^>]*>', '...', text)})"


def members(name, kind):
    found = {}
    for base in reversed([base for base in kind.__mro__ if is_ours(base)]):
        found |= {key: v for key, v in vars(base).items() if key[0] != "_" or key == "__init__"}
    return [signature(f"{name}.{key}", value) for key, value in found.items()]


def python_names():
    seen = set()
    for path in sorted(sys.modules, key=lambda path: (path.count("."), path)):
        if path.partition(".")[0] != "shardline" or "._" in path:
            continue
        for key in sys.modules[path].__all__:
            name, thing = f"{path}.{key}", getattr(sys.modules[path], key)
            yield signature(name, thing)
            if inspect.isclass(thing) and thing not in seen:
                seen.add(thing)
                yield from members(name, thing)
    yield from members("shardline.get_accelerator()", type(shardline.get_accelerator()))


def flags(words, parser):
    if native.has(words):
        text = subprocess.check_output([native._PROGRAM, *words, "--help"], text=True, timeout=60)
        options = re.findall(r"^ +(--[\w-]+)", text, re.MULTILINE)
        yield from (" ".join(["command:", *words, option]) for option in options)
    for action in parser._actions:
        yield from (" ".join(["command:", *words, option]) for option in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for word, below in action.choices.items():
                yield from flags([*words, word], below)


def cpp_declarations():
    for header in Path("sdk/shardline").glob("*.h"):
        text = re.sub(r"(?m)//.*|^#.*", "", header.read_text())
        text = re.sub(r"(?s)namespace internal \{.*?\n\}\s*\n| private:.*?\n\};", "", text)
        text = re.sub(r"(?s)\) \{\n.*?\n\}", ");", text)
        for part in re.split(r";\s*\n|\{\n|public:", text):
            if re.search(r"\w", part):
                yield f"{header.name}: {' '.join(part.split())}"


def current():
    sections = {path.rpartition(".")[0] for path in KEYS} - {""}
    keys = [f"key: {path}" for path in (*KEYS, *sections, *ALIASES, *OLD_FLAGS)]
    commands = [line for line in flags([], make_parser()) if not line.endswith(("-h", "--help"))]
    return sorted({*python_names(), *keys, *commands, *cpp_declarations()})


def test_no_public_name_is_lost_and_each_is_recorded():
    recorded, now = set(RECORD.read_text().splitlines()), set(current())
    assert recorded <= now, "these are gone:\n" + "\n".join(sorted(recorded - now))
    assert now <= recorded, "record these, or hide them:\n" + "\n".join(sorted(now - recorded))


def test_public_classes_pickle_under_their_public_names():
    public = [m for path, m in sys.modules.items() if re.fullmatch(r"shardline(\.[a-z]\w*)*", path)]
    things = [getattr(module, key) for module in public for key in module.__all__]
    classes = [thing for thing in things if inspect.isclass(thing) and is_ours(thing)]
    assert shardline.runtime.lr_schedules.WarmupLR in classes
    for kind in classes:
        assert b"shardline._" not in pickle.dumps(kind)
        assert pickle.loads(pickle.dumps(kind)) is kind
