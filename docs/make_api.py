"""Prints the API reference, from the docstrings. Run: python docs/make_api.py > docs/api.md"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jmoe

HEADER = """# API reference

Made from the docstrings by `python docs/make_api.py > docs/api.md`. T is the number of tokens, D
the model width, H the experts' hidden width, O their output width, E the number of experts, K the
choices a token makes, C an expert's capacity and R a number of rows.
"""


def is_defined_in_jmoe(value: Any) -> bool:
    return getattr(value, "__module__", "").startswith(("jmoe.", "pallas_kernels."))


def iterate_public_members(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """A module's functions and classes: those of `__all__`, or else those that it defines."""
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
        if inspect.isfunction(value := getattr(module, name)) or inspect.isclass(value):
            yield f"{module.__name__}.{name}", value


def format_arguments(value: Any) -> str:
    """The public ones as the source has them, which does not vary with JAX or Flax."""
    if hasattr(value, "__signature__") and not inspect.isclass(value):
        return "..."
    if inspect.isclass(value):
        init = inspect.unwrap(value.__init__)
        if is_defined_in_jmoe(init) and init.__code__.co_filename.endswith(".py"):
            return format_arguments(init)
    node = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    if isinstance(node, ast.ClassDef):
        fields = [f for f in node.body if isinstance(f, ast.AnnAssign)]
        return ", ".join(map(format_field, fields))
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^(self|cls)(, )?|, _\w+=\w+", "", ast.unparse(node.args))


def format_field(field: ast.AnnAssign) -> str:
    name, default = ast.unparse(field.target), field.value
    if isinstance(default, ast.Call):  # `dataclasses.field(...)`.
        default = next((k.value for k in default.keywords if k.arg == "default"), None)
    return "*" if name == "_" else name + (f"={ast.unparse(default)}" if default else "")


def convert_to_markdown(docstring: str) -> str:
    """Converts a Google-style docstring."""

    def convert_section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n\n"
        if title == "Returns":
            return f"**Returns:** {body}\n\n"
        return re.sub(r"^([*\w]+): ", r"- `\1`: ", body, flags=re.M) + "\n\n"

    pattern = r"^(Args|Attributes|Returns|Example):\n((?: {4}.*\n|\n)+)"
    return re.sub(pattern, convert_section, inspect.cleandoc(docstring) + "\n", flags=re.M).strip()


def format_entries(name: str, value: Any, heading: str) -> Iterator[str]:
    yield f"{heading} `{name}`"
    if isinstance(value, property):
        yield convert_to_markdown(value.__doc__)
        return
    call = textwrap.fill(f"{name}({format_arguments(value)})", 100, subsequent_indent="    ")
    yield f"```text\n{call}\n```"
    yield convert_to_markdown(value.__doc__)
    for attribute in vars(value) if inspect.isclass(value) else ():
        member = getattr(value, attribute)
        is_public = attribute == "__call__" or not attribute.startswith("_")
        is_code = isinstance(member, property) or (
            inspect.isroutine(member) and is_defined_in_jmoe(member)
        )
        if is_public and is_code and member.__doc__:
            yield from format_entries(f"{value.__name__}.{attribute}", member, heading + "#")


def format_page() -> str:
    parts = [HEADER.strip()]
    for module in (jmoe, jmoe.losses, jmoe.interop, jmoe.linen, jmoe.plots):
        parts += [f"## `{module.__name__}`", convert_to_markdown(module.__doc__)]
        for name, value in iterate_public_members(module):
            parts += format_entries(name, value, "###")
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(format_page())
