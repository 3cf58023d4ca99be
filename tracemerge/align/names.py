"""Names that make a table useful: ranges without per-call text, and short names for kernels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import coded, codes_of
from tracemerge.model.errors import TracemergeError

# Text that differs from call to call, and what replaces it.
_FOLDS = (
    (r"(?s),\s*(seq|stashed seq|op_id|sizes|input_op_ids|dtypes)\s*=.*", ""),  # PyTorch's emit_nvtx
    (r"(.)#\d+$", r"\1"),  # ProfilerStep#12
    (r"^(execute_context)_\d+\(.*", r"\1"),  # vLLM's batch counts
    (r"^(execute)_\d+_context_\d+\(.*", r"\1"),
    (r"^(step\[[A-Z_\d]+) (?:raw_)?bs=\d.*", r"\1]"),  # SGLang's
    (r"(?i)^((?:train(?:ing)?[ _])?(?:step|iter|iteration|epoch|batch|frame|timestep))[ _:=#-]+\d+(/\d+)?$", r"\1"),
)


def fold(names: pd.Series, renames: Sequence[tuple[str, str]], keep: Sequence[str] = ()) -> pd.Categorical:
    """Drop per-call text from ranges' names, except where a pattern of `keep` is found. Then apply `renames`."""
    result = given = pd.Categorical(names)
    for pattern, replacement in _FOLDS:  # each works on the distinct names that the one before has left
        result = coded(result.codes, result.categories.str.replace(pattern, replacement, regex=True))
    if keep:
        patterns = [_compile_keep(pattern) for pattern in keep]
        kept = np.array([any(pattern.search(name) for pattern in patterns) for name in given.categories], bool)
        codes = np.where(kept[given.codes], given.codes.astype(np.int64) + len(result.categories), result.codes)
        result = coded(codes, result.categories.append(given.categories)).remove_unused_categories()
    for pattern, replacement in renames:
        try:
            result = coded(result.codes, [re.sub(pattern, replacement, name) for name in result.categories])
        except (re.error, IndexError) as problem:
            raise TracemergeError(
                f"--rename '{pattern}={replacement}' is not valid: {problem}. Write it in Python's regular expressions."
            ) from None
    return result


def _compile_keep(keep: str) -> re.Pattern[str]:
    try:
        return re.compile(keep)
    except re.error as problem:
        raise TracemergeError(
            f"--keep '{keep}' is not valid: {problem}. Write it in Python's regular expressions."
        ) from None


def short_names(names: pd.Series) -> pd.Categorical:
    return coded(codes_of(names), [short_name(name) for name in names.cat.categories])


@dataclass
class _Type:
    """A qualified name, with the template arguments of all its parts."""

    text: str = ""
    arguments: list["_Type"] = field(default_factory=list)

    @property
    def parts(self) -> list[str]:
        """The parts between its `::`, without a return type or qualifiers."""
        words = [word for word in re.split(r"[\s*&]+", self.text) if word not in ("", "const", "volatile")]
        return [part for part in (words or [""])[-1].split("::") if part not in ("", _CALL)]


_LAMBDA, _CALL = "λ", "operator"  # stand for every compiler's way to write a lambda, and `operator()`
_CLEANUPS = tuple(
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<unnamed>::|\(anonymous namespace\)::|\s*\[(clone|abi:)[^\]]*\]|\.kd$", ""),
        (r"\[lambda[^\]]*\]|\{lambda[^}]*\}|'lambda\d*'|\$_\d+", _LAMBDA),
        (r"operator\s*\(\)", _CALL),
    )
)
_PARENTHESES = re.compile(r"\([^()]*\)( const)?")
_SIGNATURE = re.compile(r"^void |::|^(?>.*?\w<).*>|^(?>.*?[\w>]\().*\)")  # atomic, or it is quadratic
_FUNCTOR = re.compile(r"(?i:functor)|Ops?$|_op$")
# What says how a kernel is launched or stores its numbers, not what it computes.
_FRAMEWORKS = {"std", "c10", "cuda", "cute", "thrust", "Kokkos", "RAJA", "camp", "sycl"}
_GENERIC = re.compile(
    r"^(-?\d.*|true|false|void|bool|char|short|int|long|unsigned|float|double|(u?(char|short|int|long)|float|double)\d)$"
    r"|(?i:half|bfloat|fp8|complex|traits|param|metadata|policy|config|shape|layout|wrapper)|Type$|_t$|^[A-Z]{1,3}\d*$"
)
_DEEPEST = 64  # levels of nesting that are parsed


def short_name(full: str) -> str:
    """Drop the return type, namespaces and parameters. A template keeps its functor: `par_kernel[PdV_kernel]`."""
    if not _SIGNATURE.search(full):
        return full
    kernel = _parse(full)
    parts = [part for part in kernel.parts if part != _LAMBDA]
    if not parts:
        return full
    argument = _telling_argument(kernel.arguments)
    return f"{parts[-1]}[{argument.name}]" if argument else parts[-1]


def _parse(full: str) -> _Type:
    """Parse a C++ signature into its tree of template arguments. All that is in parentheses is dropped."""
    for pattern, replacement in _CLEANUPS:
        full = pattern.sub(replacement, full)
    for _ in range(_DEEPEST):
        full, found = _PARENTHESES.subn("", full)
        if not found:
            break
    stack = [_Type()]
    for token in re.split(r"([<>,])", full):
        if token in (",", ">") and len(stack) > 1:
            stack.pop()
        elif token != "<":
            stack[-1].text += token
        if token in ("<", ",") and len(stack) < _DEEPEST:
            stack[-1].arguments.append(argument := _Type())
            stack.append(argument)
    return stack[0]


class _Argument(NamedTuple):
    name: str
    is_functor: bool


def _telling_argument(arguments: list[_Type]) -> _Argument | None:
    """Find the template argument that says what a kernel computes.

    That is the innermost functor, or function that holds a lambda. Failing those, it is the first specific name.
    """
    fallback = None
    for argument in arguments:
        parts, inner = argument.parts, _telling_argument(argument.arguments)
        named = [part for part in parts if part != _LAMBDA]
        if "kernel" in named[1:-1] and named[0].startswith("cutlass"):  # its arguments are single instructions
            return _Argument(named[-1], is_functor=True)
        if inner and inner.is_functor:
            return inner
        if named and named[0] not in _FRAMEWORKS:
            if _LAMBDA in parts or _FUNCTOR.search(named[-1]):
                return _Argument(named[-1], is_functor=True)
            if not _GENERIC.search(named[-1]):
                inner = _Argument(named[-1], is_functor=False)
        fallback = fallback or inner
    return fallback
