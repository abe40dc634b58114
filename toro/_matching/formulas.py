"""Arithmetic on the names of axes: parsing it, evaluating it, and solving it for one name."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from toro._compat.compiler import at_compile_time

Formula: TypeAlias = int | str | tuple[str, "Formula", "Formula"]
"""A number, a name, or `(operator, left, right)`."""

Equation: TypeAlias = tuple[str, Formula, tuple[str, ...]]
"""A formula that an axis must equal, between its text and each occurrence of a name in it."""

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"}
_NAME = re.compile(r"[^\W\d]\w*")
_ALPHABET = re.compile(r"[\w\s()+*/-]{1,200}")


def parse(text: str) -> Formula | None:
    """The formula in `text`, or `None` if it holds none.

    >>> parse("2 * d + 1")
    ('+', ('*', 2, 'd'), 1)
    """
    if text.isidentifier():
        return text
    stack: list[Formula] = []
    for word in _postfix(text).split():
        if word not in ("+", "-", "*", "//"):
            stack.append(int(word) if word.isdigit() else word)
            continue
        right, left = stack.pop(), stack.pop()
        if word == "//" and right == 0:
            return None
        formula = word, left, right
        stack.append(evaluate(formula, {}) if isinstance(left, int) and isinstance(right, int) else formula)
    return stack[0] if stack else None


# torch.compile cannot follow Python's parser, and takes a string more surely than a tree for a constant.
@at_compile_time
def _postfix(text: str) -> str:
    """The words of `text` with each operator after its operands, or none if it is no formula."""
    if not _ALPHABET.fullmatch(text):
        return ""
    # The names are set aside, so that `in` and `lambda` are names too, and `1e3` is not a number.
    names = _NAME.findall(text)
    try:
        return _words(ast.parse(_NAME.sub(" x ", text).strip(), mode="eval").body, names)
    except SyntaxError:
        return ""


def _words(node: ast.expr, names: list[str]) -> str:
    if isinstance(node, ast.Name) and names[0].isidentifier():
        return names.pop(0)
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return str(node.value)
    if isinstance(node, ast.BinOp) and (operator := _OPERATORS.get(type(node.op))):
        return f"{_words(node.left, names)} {_words(node.right, names)} {operator}"
    raise SyntaxError


def names_in(formula: Formula) -> list[str]:
    """Each name, as often as it occurs."""
    if isinstance(formula, tuple):
        return names_in(formula[1]) + names_in(formula[2])
    return [formula] if isinstance(formula, str) else []


def evaluate(formula: Formula, bound: Mapping[Any, Any]) -> Any:
    """The value, where `bound[name][0]` is a name's size. `None` if a name lacks one, or a divisor is zero."""
    if type(formula) is not tuple:
        return bound[formula][0] if formula in bound else None if type(formula) is str else formula
    operator, left, right = formula[0], evaluate(formula[1], bound), evaluate(formula[2], bound)
    if left is None or right is None:
        return None
    if operator == "//":
        return None if right == 0 else left // right
    return left + right if operator == "+" else left - right if operator == "-" else left * right


def solve(formula: Formula, value: Any, bound: Mapping[str, Any]) -> Any:
    """The size that gives `formula` this value, for the one name that is unbound and occurs once.

    It is negative if there is no such size, and `None` if there may be several.
    """
    while isinstance(formula, tuple):
        operator, left, right = formula
        known, formula = evaluate(left, bound), right
        if on_the_left := known is None:
            known, formula = evaluate(right, bound), left
            if known is None:  # the other side divides by zero
                return -1
        if operator == "+":
            value = value - known
        elif operator == "-":
            value = value + known if on_the_left else known - value
        elif operator == "//":
            return None
        elif known == 0:
            return None if value == 0 else -1
        elif value % known != 0:
            return -1
        else:
            value = value // known
    return value
