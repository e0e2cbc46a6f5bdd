"""The package stays small at the top, and a module imports only from its own layer or below."""

import ast
import graphlib
import subprocess
import sys

from tiny import ROOT

PACKAGE = ROOT / "relora"
LAYERS = [  # from the bottom up
    ["seeds", "sharded", "util"],
    ["formats"],
    ["restart", "inits", "rank", "reset", "schedule"],
    ["weights"],
    ["config", "data.options"],
    ["fast", "optimizers"],
    ["optim", "loss"],
    ["methods", "data"],
    ["dialects"],
    ["library", "distributed"],
    ["run", "merge", "analysis"],
]
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if path.name != "__init__.py"
}


def imported_names(module):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    names = (name for name in imported_names(module) if name.startswith("relora."))
    return {name.removeprefix("relora.") for name in names} & MODULES.keys()


def layer_of(module):
    heights = {name: height for height, names in enumerate(LAYERS) for name in names}
    return heights[module if module in heights else module.partition(".")[0]]


def test_no_module_imports_from_a_higher_layer():
    upward = [
        f"{module} imports {imported}"
        for module in sorted(MODULES)
        for imported in sorted(own_imports(module))
        if layer_of(imported) > layer_of(module)
    ]
    assert upward == []


def test_imports_form_no_cycle():
    graph = {module: own_imports(module) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_product_does_not_import_a_test_library():
    assert [module for module in MODULES if "unittest.mock" in imported_names(module)] == []


def test_the_top_of_the_package_and_the_script_stay_small():
    assert len(list(PACKAGE.glob("*.py"))) <= 12
    assert len((ROOT / "train_relora.py").read_text().splitlines()) <= 250


def test_the_drop_in_loads_little_of_the_package():
    program = (
        "import sys; from relora import ReLoRA; "
        "print(*(m.__file__ for n, m in sys.modules.items() if n.startswith('relora')), sep='\\n')"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    files = [ROOT / name for name in done.stdout.splitlines()]
    assert 0 < sum(len(file.read_text().splitlines()) for file in files) <= 2000
