"""Make the base model and the data of the tiny studies in docs/reference/defaults.md.

    python benchmarks/prepare_studies.py

The base learns Python's standard library. The studies' text is in the installed PyTorch: its C++
headers are the other domain, and its short documented functions are the instructions.
"""

import ast
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import train_relora

FOLDER = Path("runs/studies")  # as the study_* recipes name it
TORCH = Path(torch.__file__).parent
LONGEST_EXAMPLE = 280  # characters, so that nearly all fit in 128 tokens


def headers() -> Iterator[dict[str, str]]:
    """Not ATen's, since most of those are generated from one template."""
    for part in ("c10", "torch/csrc"):
        for file in sorted((TORCH / "include" / part).rglob("*.h")):
            if "generated" not in file.parts:
                yield {"text": file.read_text(encoding="utf-8")}


def instructions() -> Iterator[dict[str, str]]:
    """The first line of a function's docstring asks for its code."""
    for file in sorted(TORCH.rglob("*.py")):
        try:
            tree = ast.parse(file.read_bytes())
        except SyntaxError:  # written for a newer Python
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                node.body, node.decorator_list = node.body[1:], []
                request, code = docstring.splitlines()[0], ast.unparse(node)
                if node.body and len(request + code) <= LONGEST_EXAMPLE:
                    yield {"prompt": request, "response": code}


def write(name: str, records: Iterator[dict[str, str]], held_out: int) -> None:
    """Whole files and functions are held out, and the same ones for every run."""
    lines = list(dict.fromkeys(json.dumps(record) + "\n" for record in records))
    random.Random(0).shuffle(lines)
    (FOLDER / f"{name}_test.jsonl").write_text("".join(lines[:held_out]))
    (FOLDER / f"{name}_train.jsonl").write_text("".join(lines[held_out:]))
    print(f"{name}: {len(lines) - held_out:,} records to train on, and {held_out} held out")


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    write("headers", headers(), held_out=30)
    write("instructions", instructions(), held_out=300)
    base = ["--config", "small_full_muon", "--seed", "1", "--output_dir", str(FOLDER / "base")]
    train_relora.main([*base, "--resume_from_checkpoint", "auto"])


if __name__ == "__main__":
    main()
