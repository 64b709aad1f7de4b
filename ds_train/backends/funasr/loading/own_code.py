"""Finds the files and the settings that a user's `remote_code` needs.

There are two sources: the code's syntax tree, and a record of the files that it opens while it is imported and builds
its model.
"""

import ast
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

# These are installed. A checkout of one may lie beside the user's code, and is no part of it.
_INSTALLED_PACKAGES = ("funasr", "ds_train")

_opened: set[str] = set()
_is_recording = False


@dataclass
class OwnCode:
    """The files that must be copied with a user's code, and the setting names that the code may read."""

    files: dict[str, Path] = field(default_factory=dict)  # by their names relative to the code's folder
    setting_names: set[str] = field(default_factory=set)  # its classes' arguments, attributes and strings
    mentioned_names: set[str] = field(default_factory=set)  # the same, also outside its classes
    passes_options_on: bool = False  # it iterates over or unpacks a mapping, so may read keys that it never names
    opened: set[Path] = field(default_factory=set)

    @classmethod
    def read(cls, main_file: Path) -> "OwnCode":
        """Return the files and the setting names that a Python file and its local imports use, without running them."""
        code = cls(opened=opened_files())
        root = main_file.parent
        waiting = [main_file]
        while waiting:
            module = waiting.pop()
            if module in code.files.values():
                continue
            nodes = _nodes_run_on_import(module)
            for file in (module, *code.data_files(nodes, module)):
                code.files[str(file.relative_to(root))] = file
            code.setting_names.update(_names_in_classes(nodes))
            code.mentioned_names.update(_names_in(nodes))
            code.passes_options_on |= any(map(_uses_a_mapping_whole, nodes))
            waiting += _imported_files(nodes, module, root)
        return code

    def has_opened(self, file: Path) -> bool:
        """Return whether the user's code was seen to open this file."""
        return file.parent.resolve() / file.name in self.opened or file.resolve() in self.opened

    def opened_in(self, folder: Path) -> set[Path]:
        """Return the files under `folder` that the user's code opened, other than Python files."""
        return {file for file in self.opened if file.is_relative_to(folder) and file.suffix not in (".py", ".pyc")}

    def data_files(self, nodes: list[ast.AST], module: Path) -> list[Path]:
        """Return the files beside a module that it both names and has opened.

        An example is `Path(__file__).parent / "table.json"`.
        """
        names = {Path(text).name for text in _strings_in(nodes)}
        return sorted(file for file in self.opened_in(module.parent) if file.name in names)


def code_file(path: Path) -> Path:
    """Return the absolute path under which a file of code is imported, and beside which its imports are looked for.

    A link is followed only to another module. In a hub's cache it leads to a blob, which has no name and no siblings.
    """
    target = path.resolve()
    if target.suffix == ".py" and target.stem.isidentifier():
        return target
    return path.parent.resolve() / path.name


def _nodes_run_on_import(file: Path) -> list[ast.AST]:
    """Return a file's syntax nodes, without its `if __name__ == "__main__"` block.

    That block often names the user's data, which must not be copied.
    """
    try:
        module = ast.parse(file.read_bytes())
    except SyntaxError:
        return []  # the file was never imported, because the import would have failed
    nodes = []
    for statement in module.body:
        is_for_scripts = isinstance(statement, ast.If) and "__main__" in _strings_in(list(ast.walk(statement.test)))
        if not is_for_scripts:
            nodes += list(ast.walk(statement))
    return nodes


def _strings_in(nodes: list[ast.AST]) -> set[str]:
    """Return the string literals among the nodes."""
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _names_in_classes(nodes: list[ast.AST]) -> set[str]:
    """Return the argument names, attribute names and string literals that occur inside class definitions."""
    inside = [each for node in nodes if isinstance(node, ast.ClassDef) for each in ast.walk(node)]
    return _names_in(inside)


def _names_in(nodes: list[ast.AST]) -> set[str]:
    """Return the argument names, attribute names and string literals among the nodes."""
    arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return arguments | attributes | _strings_in(nodes)


def _uses_a_mapping_whole(node: ast.AST) -> bool:
    """Return whether a syntax node calls `items`, `keys` or `values`, or passes `**kwargs` other than to a parent."""
    if not isinstance(node, ast.Call):
        return False
    callee = ast.unparse(node.func)
    if callee.endswith((".items", ".keys", ".values")):
        return True
    is_parents = callee.startswith("super(") or callee.endswith(".__init__")
    return not is_parents and any(keyword.arg is None for keyword in node.keywords)


def _imported_files(nodes: list[ast.AST], importer: Path, root: Path) -> Iterator[Path]:
    """Yield the files under `root` that the nodes' import statements load."""
    package = importer.relative_to(root).parts[:-1]
    for node in nodes:
        for module in _modules_named(node, package):
            if module and module[0] not in _INSTALLED_PACKAGES:
                yield from _files_of_module(module, root)


def _modules_named(node: ast.AST, package: tuple[str, ...]) -> Iterator[list[str]]:
    """Yield each module that a node may import, as the parts of its absolute dotted name."""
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
    """Yield the files under `root` that importing a module runs, including each parent's `__init__.py`."""
    folder = root
    for part in module:
        for file in (folder / f"{part}.py", folder / part / "__init__.py"):
            if file.is_file():
                yield file
        folder = folder / part


@cache
def install_open_hook() -> None:
    """Install the audit hook that sees which files are opened.

    Python cannot remove such a hook, so it is installed only when a user's code is imported.
    """
    sys.addaudithook(_on_audit_event)


@contextmanager
def recording_opened_files() -> Iterator[None]:
    """Record the files that are opened within the block, if the audit hook is installed."""
    global _is_recording
    _is_recording = True
    try:
        yield
    finally:
        _is_recording = False


def opened_files() -> set[Path]:
    """Return the files that were recorded as opened.

    Links are resolved in the folder but not in the file name, because every file in a hub's cache is a link.
    """
    paths = map(Path, _opened)
    return {path.parent.resolve() / path.name for path in paths if path.is_file()}


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Record the path of an `open` audit event, if recording is on."""
    if _is_recording and event == "open" and not isinstance(arguments[0], int):
        _opened.add(str(Path(os.fsdecode(arguments[0])).absolute()))
