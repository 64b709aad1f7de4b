"""Reads a user's `remote_code`, without running it, for the files that it needs and the settings that it names."""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# These are installed. A checkout of one may lie beside the user's code, and is no part of it.
_INSTALLED_PACKAGES = ("funasr", "ds_train")


@dataclass
class OwnCode:
    """What goes with a user's code wherever the model goes."""

    files: dict[str, Path] = field(default_factory=dict)  # by their names relative to the code's folder
    names: set[str] = field(default_factory=set)  # its arguments and strings, among which are the settings it reads

    @classmethod
    def read(cls, main_file: Path) -> "OwnCode":
        """Follows imports through the modules and packages beside the file."""
        code = cls()
        root = main_file.parent
        waiting = [main_file]
        while waiting:
            file = waiting.pop()
            name = str(file.relative_to(root))
            if name in code.files:
                continue
            code.files[name] = file
            if file.suffix != ".py":
                continue
            nodes = _nodes_run_on_import(file)
            code.names.update(_names_in(nodes))
            waiting += _imported_files(nodes, file, root)
            waiting += _data_files(nodes, file)
        return code


def _nodes_run_on_import(file: Path) -> list[ast.AST]:
    """Without the part for running the file as a script, which may well name the user's data."""
    try:
        module = ast.parse(file.read_bytes())
    except SyntaxError:
        return []  # it was not imported, or that would have failed
    nodes = []
    for statement in module.body:
        is_for_scripts = isinstance(statement, ast.If) and "__main__" in _strings_in(list(ast.walk(statement.test)))
        if not is_for_scripts:
            nodes += list(ast.walk(statement))
    return nodes


def _strings_in(nodes: list[ast.AST]) -> set[str]:
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _names_in(nodes: list[ast.AST]) -> set[str]:
    arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
    return arguments | _strings_in(nodes)


def _imported_files(nodes: list[ast.AST], importer: Path, root: Path) -> Iterator[Path]:
    package = importer.relative_to(root).parts[:-1]
    for node in nodes:
        for module in _modules_named(node, package):
            if module and module[0] not in _INSTALLED_PACKAGES:
                yield from _files_of_module(module, root)


def _modules_named(node: ast.AST, package: tuple[str, ...]) -> Iterator[list[str]]:
    """Each as the parts of its whole dotted name."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.name.split(".")
    elif isinstance(node, ast.ImportFrom):
        parent: list[str] = []
        if node.level:
            parent += package[: len(package) + 1 - node.level]
        if node.module:
            parent += node.module.split(".")
        for alias in node.names:
            yield [*parent, alias.name]  # the name may be a module too
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
        for name in _strings_in(list(node.args[:1])):
            yield name.split(".")


def _files_of_module(module: list[str], root: Path) -> Iterator[Path]:
    """Importing a.b runs a's `__init__.py` first."""
    folder = root
    for part in module:
        for file in (folder / f"{part}.py", folder / part / "__init__.py"):
            if file.is_file():
                yield file
        folder = folder / part


def _data_files(nodes: list[ast.AST], module: Path) -> Iterator[Path]:
    """Those that a module finds from its own place, as in `Path(__file__).parent / "table.json"`."""
    knows_its_place = any(isinstance(node, ast.Name) and node.id == "__file__" for node in nodes)
    if not knows_its_place:
        return
    for text in _strings_in(nodes):
        is_within_folder = not text.startswith((".", "/")) and ".." not in text
        is_a_file = os.path.isfile(module.parent / text)  # noqa: PTH113  (`Path.is_file` raises for a long text)
        if is_within_folder and is_a_file:
            yield module.parent / text
