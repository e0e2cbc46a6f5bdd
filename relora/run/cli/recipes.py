"""Finding and reading recipes: flat YAML files whose keys are the flags' names."""

import re
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from relora.util.errors import UserError, did_you_mean
from relora.util.textfile import read_text

_MAX_BYTES = 1_000_000
_MAX_DEPTH = 20

# A wheel holds the recipes inside the package; a checkout holds them beside it.
_PACKAGE = Path(__file__).parents[2]
_SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def find_recipe(name: str) -> Path:
    for path in (Path(name).expanduser(), _SHIPPED / f"{name}.yaml", _SHIPPED / name):
        if path.is_file():
            return path
    shipped = sorted(path.stem for path in _SHIPPED.glob("*.yaml"))
    raise UserError(
        f"there is no recipe {name}: it is neither a file nor one of {', '.join(shipped)}."
        + did_you_mean(name, shipped)
    )


def is_shipped(recipe: Path) -> bool:
    return recipe.resolve().parent == _SHIPPED.resolve()


def find_model_config(name: str, recipe: Path | None) -> str:
    """Look for --model_config as typed, then beside the recipe, then in recipes/models."""
    beside_recipe = [recipe.parent / name] if recipe else []
    places = [Path(name).expanduser(), *beside_recipe, _SHIPPED / "models" / f"{name}.json"]
    return next((str(path) for path in places if path.exists()), name)


def read_settings(path: Path) -> dict[str, tuple[int, Any]]:
    """Return each key's line number and value.

    Values stay strings, because YAML would read `no` as false and `1e-4` as a string anyway.
    """
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is over {_MAX_BYTES:,} bytes, too large for a recipe.")
    root, sizes = _compose(path), count()
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} is not a recipe: it must hold lines of the form `key: value`.")

    def value_of(node: yaml.Node, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise UserError(f"{path} nests over {_MAX_DEPTH} levels deep; a recipe is flat.")
        if next(sizes) > _MAX_BYTES:
            raise UserError(f"{path} has aliases that expand too far. Write their values out.")
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            pairs = [(str(key.value), value_of(inner, depth + 1)) for key, inner in node.value]
            merged = next((v for key, v in pairs if key == "<<" and isinstance(v, dict)), {})
            return merged | {key: inner for key, inner in pairs if key != "<<"}
        return None if node.tag.endswith(":null") else node.value

    entries: dict[str, tuple[int, Any]] = {}
    for key, node in root.value:
        line, value = key.start_mark.line + 1, value_of(node)
        name = str(key.value).strip().lower().replace("-", "_")
        if entries.setdefault(name, (line, value))[1] != value:
            raise UserError(f"{path}, line {line}: {name} is also on line {entries[name][0]}.")
    return entries


def flat(value: Any, where: str) -> str | list[str] | None:
    """Convert a recipe's value to a flag's form: a mapping becomes a list of KEY=VALUE."""
    if not isinstance(value, dict | list):
        return value
    inner = value.values() if isinstance(value, dict) else value
    items = ["null" if item is None else item for item in inner]
    if not all(isinstance(item, str) for item in items):
        raise UserError(f"{where}: a key takes a value or a list, with no nesting.")
    if isinstance(value, dict):
        return [f"{key}={item}" for key, item in zip(value, items, strict=True)]
    return items


def _compose(path: Path) -> yaml.Node | None:
    text = re.sub(r"(?m)^([\w-]+:)\xa0", r"\1 ", read_text(path))  # as pasted from a web page
    try:
        return yaml.compose(text, yaml.SafeLoader)
    except RecursionError:
        raise UserError(f"{path} nests over {_MAX_DEPTH} levels deep; a recipe is flat.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise UserError(f"{path}, line {line}: not valid YAML ({error.problem}).") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML ({error}).") from None
