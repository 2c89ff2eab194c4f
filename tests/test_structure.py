"""The picture at the top of `docs/internals.md` is true."""

import ast
import graphlib
import importlib.util
from collections import Counter, defaultdict

import pytest
from helpers import ROOT

# Each may import only those after it.
LAYERS = {
    "mmbuf": "cli adapters distributed archives dataset buffer base jobs handle batching sampling "
    "storage fields arguments errors",
    "mmbuf.storage": "settings pace store resizing index write recovery priorities blocks read "
    "files budget format kernels system",
}
# The frameworks fix these names.
SHARED_CLASS_NAMES = {"Buffer", "ReplayBuffer", "PrioritizedReplayBuffer"}


def parsed():
    for path in sorted((ROOT / "mmbuf").rglob("*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        yield name, ".".join(parts[:-1]), ast.parse(path.read_text(encoding="utf-8"))


MODULES = {name: (package, tree) for name, package, tree in parsed()}


def imports_of(name):
    """The modules of mmbuf that one imports, at its top or inside a function."""
    package, tree = MODULES[name]
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            members = [f"{source}.{alias.name}" for alias in node.names]
            found |= {member if member in MODULES else source for member in members}
    return found & MODULES.keys()


IMPORTS = [(name, other) for name in MODULES for other in sorted(imports_of(name))]


def is_within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def room(name, package):
    """The child of `package` that holds a module, if any does."""
    if name.startswith(f"{package}."):
        return name.removeprefix(f"{package}.").partition(".")[0]


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_down(package):
    order = LAYERS[package].split()
    assert {room(name, package) for name in MODULES} - {None, "__main__"} == set(order)
    for name, other in IMPORTS:
        rooms = room(name, package), room(other, package)
        if set(rooms) <= set(order):
            assert order.index(rooms[0]) <= order.index(rooms[1]), f"{name} imports {other}"


def test_no_two_parts_of_a_package_import_each_other():
    for package in {package for package, _ in MODULES.values()}:
        graph = defaultdict(set)
        for name, other in IMPORTS:
            rooms = room(name, package), room(other, package)
            if None not in rooms and rooms[0] != rooms[1]:
                graph[rooms[0]].add(rooms[1])
        assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


def test_sampling_sees_storage_only_through_the_index():
    seen = {other for name, other in IMPORTS if is_within(name, "mmbuf.sampling")}
    assert {name for name in seen if is_within(name, "mmbuf.storage")} == {"mmbuf.storage.index"}


def test_adapters_import_only_what_is_public_and_their_base():
    allowed = {"mmbuf", "mmbuf.errors", "mmbuf.arguments", "mmbuf.adapters.common"}
    shared = {"cleanrl": "adapters._slot_buffer", "sb3": "adapters._slot_buffer"}
    shared |= {"ray": "distributed"}
    for name, other in IMPORTS:
        if (adapter := room(name, "mmbuf.adapters")) not in (None, "common"):
            own = f"mmbuf.adapters.{adapter}", f"mmbuf.{shared.get(adapter)}"
            assert other in allowed or is_within(other, *own), f"{name} imports {other}"


def test_a_class_name_means_one_thing():
    names = Counter(
        node.name
        for name, (_, tree) in MODULES.items()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and name != "mmbuf.storage.system.windows"
    )
    assert {name for name, count in names.items() if count > 1} <= SHARED_CLASS_NAMES
