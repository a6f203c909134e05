"""A custom scorer's code, apart from the app's, with which it may share files. Nothing is run."""

import ast
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmobs_tui.engine.core.values import Json
from llmobs_tui.engine.jobs.app_files import last_written
from llmobs_tui.engine.store.folder import home_of
from llmobs_tui.engine.store.settings import digest_of

_DATA = re.compile(r"[\w./ -]+\.(jsonl?|[ct]sv|txt|md|ya?ml)")
_WRITTEN = re.compile(r"(?i)(?<![a-z])(logs?|caches?)(?![a-z])")  # by the scorer, as it runs
_FILLING = ("update", "append", "add", "extend", "register")
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def code_of(name: str, folder: Path) -> Json:
    """A function's source, and that of each name of the project that it leads to, and its data."""
    module, _, function = name.rpartition(":")
    top = home_of(folder).parent
    bases = [folder, folder / "src", top, top / "src"]
    if (file := _file_of(module, bases)) is None:
        return None
    asked, code = [(file, function.partition(".")[0])], list[str]()
    written = last_written(folder)
    for file, wanted in asked:  # which grows
        used = _statements_for(wanted, file)
        code += map(ast.unparse, used) if used is not None else [file.read_bytes().hex()]
        data = _data_named_in(used or [], [file.parent, folder])
        code += (digest_of(each) for each in data if os.path.relpath(each, folder) not in written)
        for level, module, imported in _imported_by(used or []):
            within = [file.parents[level - 1]] if level else [file.parent, *bases]
            if (found := _file_of(module, within)) and (found, imported) not in asked:
                asked.append((found, imported))
    return code


def _data_named_in(statements: list[ast.stmt], bases: Sequence[Path]) -> Iterator[Path]:
    for node in (node for each in statements for node in ast.walk(each)):
        name = "/".join(_steps_of(node))
        if _DATA.fullmatch(name) and not _WRITTEN.search(name):
            yield from (base / name for base in bases if os.path.isfile(base / name))


def _steps_of(node: ast.AST) -> list[str]:
    """The texts in a path that is written whole, or put together with `/` or `join`."""
    match node:
        case ast.Constant(value=str(text)):
            return [text]
        case ast.BinOp(op=ast.Div()):
            return _steps_of(node.left) + _steps_of(node.right)
        case ast.Call(func=ast.Attribute(attr="join" | "joinpath") | ast.Name(id="Path")):
            return [step for each in node.args for step in _steps_of(each)]
    return []


def _file_of(module: str, bases: Sequence[Path]) -> Path | None:
    stem = module.removesuffix(".py") if module.endswith(".py") else module.replace(".", "/")
    files = (each for base in bases for each in (base / f"{stem}.py", base / stem / "__init__.py"))
    return next(filter(Path.is_file, files), None)


def _statements_for(name: str, file: Path) -> list[ast.stmt] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(file.read_bytes()).body
    except (SyntaxError, ValueError):  # it may be for a newer Python
        return None
    wanted, used = {name}, list[ast.stmt]()
    defines = {e: _defined_by(e) | _registered_in(e, statements) for e in statements}
    while found := [e for e in statements if e not in used and wanted & defines[e]]:
        used += found
        wanted |= {n.id for each in found for n in ast.walk(each) if isinstance(n, ast.Name)}
    return [each for each in statements if each in used]


def _imported_by(statements: list[ast.stmt]) -> Iterator[tuple[int, str, str]]:
    """How many packages up, the module, and a name that may be taken from it."""
    nodes = [node for each in statements for node in ast.walk(each)]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    attributes = sorted({node.attr for node in nodes if isinstance(node, ast.Attribute)})
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, each.name, name) for each in node.names for name in attributes)
        elif isinstance(node, ast.ImportFrom):
            for each in (e for e in node.names if (e.asname or e.name) in names or not names):
                yield node.level, node.module or "", each.name
                inner = ".".join(filter(None, [node.module, each.name]))
                yield from ((node.level, inner, name) for name in attributes)


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _Definition):
        return {statement.name}
    return _bound_in(statement) | _filled_in(statement)


def _registered_in(statement: ast.stmt, statements: list[ast.stmt]) -> set[str]:
    """The tables that a definition's decorators put it in."""
    decorators = statement.decorator_list if isinstance(statement, _Definition) else []
    names = {n.id for each in decorators for n in ast.walk(each) if isinstance(n, ast.Name)}
    own = [each for each in statements if isinstance(each, _Definition) and each.name in names]
    return {name for each in (*decorators, *own) for name in _filled_in(each) - _bound_in(each)}


def _bound_in(code: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(code):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.Name(ctx=ast.Store()):
                names.add(node.id)
    return names


def _filled_in(code: ast.AST) -> set[str]:
    return {
        node.value.id
        for node in ast.walk(code)
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.value, ast.Name)
        if isinstance(node.ctx, ast.Store) or getattr(node, "attr", None) in _FILLING
    }
