"""Generate api.md from the commands' options and the exported names' docstrings: `make docs`."""

import ast
import enum
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

PAGE_PATH = Path(__file__).with_name("api.md")
PACKAGES = ("siglip_eval", "siglip_train")
PROGRAM_MODULES = {
    "siglip-eval": "siglip_eval.cli.eval",
    "siglip-train": "siglip_train.cli.app",
    "siglip-pack": "siglip_eval.cli.pack",
}
MAX_LINE_LENGTH = 100
SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?: {4}.*\n?)+)", re.M)
HEADER = """# API reference

Generated from the source by `make docs`. Do not edit.

[siglip-eval](#siglip-eval) | [siglip-train](#siglip-train) | [siglip-pack](#siglip-pack) |
[siglip_eval](#siglip_eval) | [siglip_train](#siglip_train)"""


def load_commands(program: str) -> dict[str, Any]:
    """Return the subcommands of `program` by name."""
    return typer.main.get_command(import_module(PROGRAM_MODULES[program]).app).commands


def _format_parameter(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = f"`{parameter.metavar or parameter.name.upper()}`"
    else:
        name = ", ".join(f"`{option}`" for option in (*parameter.opts, *parameter.secondary_opts))
    notes = [parameter.help or ""]
    if isinstance(annotation := parameter.type_descriptor.annotation, enum.EnumType):
        notes.append(f"One of {', '.join(f'`{member.value}`' for member in annotation)}.")
    if parameter.envvar:
        notes.append(f"Environment variable: `{parameter.envvar}`.")
    if parameter.required:
        default = "required"
    elif parameter.default is None or parameter.default is False:
        default = ""
    else:
        default = f"`{parameter.default}`"
    description = " ".join(" ".join(notes).split()).replace("|", "\\|")
    return f"| {name} | {default} | {description} |"


def _render_program(program: str) -> Iterator[str]:
    yield f"## {program}"
    for name, command in load_commands(program).items():
        yield f"### {program} {name}"
        yield inspect.cleandoc(command.help)
        rows = map(_format_parameter, command.params)
        yield "\n".join(["| Parameter | Default | Description |", "|---|---|---|", *rows])


def _format_section(match: re.Match[str]) -> str:
    """Convert one section of a Google-style docstring to Markdown."""
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title in ("Returns", "Yields"):
        return f"**{title}:** {' '.join(body.split())}\n"
    entries = [" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", body)]
    return f"**{title}:**\n\n" + "".join(f"- `{name}`: {text}\n" for name, _, text in entries)


def _format_docstring(node: ast.ClassDef | ast.FunctionDef) -> str:
    return SECTION_PATTERN.sub(_format_section, ast.get_docstring(node) or "").strip()


def _format_signature(name: str, node: ast.FunctionDef) -> str:
    """Format from the syntax tree, which keeps aliases and constants as the source names them."""
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    if any("property" in ast.unparse(decorator) for decorator in node.decorator_list):
        return name + returns.replace(" ->", ":", 1)
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    signature = f"{name}({arguments}){returns}"
    return textwrap.fill(signature, MAX_LINE_LENGTH, subsequent_indent=" " * 4)


def _parse_definition(definition: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


def _render_class(name: str, cls: type) -> Iterator[str]:
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith(PACKAGES)]
    statements = [statement for base in bases for statement in _parse_definition(base).body]
    fields = {ast.unparse(node.target): node for node in statements if type(node) is ast.AnnAssign}
    methods = {node.name: node for node in statements if type(node) is ast.FunctionDef}
    lines = [ast.unparse(node) for field, node in fields.items() if not field.startswith("_")]
    if "__init__" in methods:
        lines.insert(0, _format_signature(name, methods["__init__"]).removesuffix(" -> None"))
    if lines:
        yield "\n".join(["```text", *lines, "```"])
    yield _format_docstring(_parse_definition(cls))
    for method_name, node in methods.items():
        if not method_name.startswith("_"):
            yield f"```text\n{_format_signature(f'{name}.{method_name}', node)}\n```"
            yield _format_docstring(node)


def _render_package(package_name: str) -> Iterator[str]:
    package = import_module(package_name)
    yield f"## {package_name}"
    for name in sorted(package.__all__, key=str.lower):
        definition = getattr(package, name)
        yield f"### {name}"
        if inspect.isclass(definition):
            yield from _render_class(name, definition)
        else:
            node = _parse_definition(definition)
            yield f"```text\n{_format_signature(name, node)}\n```"
            yield _format_docstring(node)


def render_page() -> str:
    """Return the content of api.md."""
    blocks = [HEADER]
    for program in PROGRAM_MODULES:
        blocks += _render_program(program)
    for package_name in PACKAGES:
        blocks += _render_package(package_name)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
