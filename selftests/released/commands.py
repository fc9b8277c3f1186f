# SPDX-License-Identifier: GPL-2.0
"""What a checkout lets a person type. Most commands take minutes, so none is carried out."""

import ast
import os
import re
from collections.abc import Iterable
from pathlib import Path

from bed import host
from install import make


def _plan(top: Path, target: str, **variables: str) -> str:
    """Return the commands that make would run. It runs the recursive ones, so it gets no shell."""
    done = make(top, "--dry-run", "--silent", target, SHELL="true", **variables)
    return "" if done.returncode else done.stdout


def targets(top: Path, wanted: dict[str, list[str]]) -> dict[str, list[str]]:
    """Keep the targets that do something, each with the variables that change its commands."""
    return {
        target: [name for name in names if _plan(top, target, **{name: "x"}) not in ("", usual)]
        for target, names in wanted.items()
        if (usual := _plan(top, target))
    }


def _code(script: Path) -> str:
    return re.sub(r"^\s*#.*", "", script.read_text(), flags=re.MULTILINE)


def _scripts(top: Path, names: Iterable[str]) -> dict[str, Path]:
    return {name: top / name for name in names if os.access(top / name, os.X_OK)}


def script_words(top: Path, names: Iterable[str]) -> dict[str, list[str]]:
    """Give the flags and verbs of each script: the words that the shell compares."""

    def words(script: Path) -> list[str]:
        patterns = re.findall(r"^\s*([^\s(][^(\n]*)\)|[ !]= (\S+) \]", _code(script), re.MULTILINE)
        return re.findall(r"[\w-]+", " ".join(map("".join, patterns)))

    return {name: words(script) for name, script in _scripts(top, names).items()}


def script_variables(top: Path) -> list[str]:
    """List the variables that the shell scripts take from the environment, with a default."""
    code = "".join(_code(path) for path in (top / "scripts").iterdir() if path.is_file())
    return re.findall(r"\$\{([A-Z][A-Z0-9_]*):?[-+]", code)


def bed_variables(top: Path) -> list[str]:
    """List the variables that the test bed looks up."""
    readers = {"setting", "number", "choices", "os.environ.get"}
    return [
        str(node.args[0].value)
        for path in (top / "selftests").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in readers
        and node.args
        and isinstance(node.args[0], ast.Constant)
    ]


def bed_commands(top: Path) -> list[str]:
    """List the commands of selftests/run."""
    choices = re.findall(r"\{(.*?)\}", host(top / "selftests/run", "--help"))
    return str(choices[0]).split(",")


def linters(top: Path) -> list[str]:
    """List the names that scripts/lint takes."""
    return host(top / "scripts/lint", "--list").split()
