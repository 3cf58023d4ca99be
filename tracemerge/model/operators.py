"""An operator's inputs as text, such as `bfloat16[8192,4096], bfloat16[4096,1024]`, and the FLOP that they imply."""

import json
import math
import re
from collections.abc import Sequence
from itertools import zip_longest

_PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_int_mm": 0}  # where the two factors stand among the tensors
_PRODUCTS |= {"addmm": -2, "addmm_": -2, "_addmm_activation": -2, "baddbmm": -2, "baddbmm_": -2}
_CONVOLUTIONS = {"cudnn_convolution": 2, "miopen_convolution": 3}  # where padding, stride and dilation stand
_BACKWARD = "convolution_backward"
NEED_VALUES = [f"aten::{name}" for name in (*_CONVOLUTIONS, _BACKWARD)]  # their sizes alone do not give their FLOP


def inputs_text(sizes: str, types: Sequence[str] = (), values: Sequence[str] = ()) -> str:
    """Describe the tensors among the inputs, whose `sizes` are PyTorch's nested list. With `values`, all inputs."""
    try:
        listed = json.loads(sizes, parse_float=lambda number: int(float(number)))
    except (ValueError, RecursionError):
        return ""
    parts = []
    for size, kind, value in zip_longest(listed, types[: len(listed)], values[: len(listed)], fillvalue=""):
        if size and isinstance(size, list):
            nested = isinstance(size[0], list)
            name = kind.removeprefix("c10::").lower().replace(" ", "_")
            parts.append(f"{len(size)} tensors" if nested else f"{name}[{','.join(map(str, size))}]")
        elif values:
            parts.append(value.replace(" ", "") or "None")
    return ", ".join(parts)


def flop(operator: str, inputs: str) -> float:
    """Count one call's multiplications and additions, for matrix products and convolutions. Otherwise give NaN."""
    name, parts = operator.removeprefix("aten::"), inputs.split(", ")
    sizes = [[int(number) for number in re.findall(r"\d+", part.rpartition("[")[2])] for part in parts]
    try:
        if name in _PRODUCTS:
            left, right = sizes[_PRODUCTS[name] :][:2]
            return 2.0 * math.prod(left) * right[-1] if left[-1] == right[-2] else math.nan
        if name in _CONVOLUTIONS:
            image, weight = sizes[:2]
            axes = zip(image[2:], weight[2:], *sizes[_CONVOLUTIONS[name] :][:3], strict=True)
            output = [
                (size + 2 * pad - apart * (span - 1) - 1) // stride + 1 for size, span, pad, stride, apart in axes
            ]
            return 2.0 * image[0] * math.prod(output) * math.prod(weight) if len(parts) > 4 else math.nan
        if name == _BACKWARD and parts[7] == "False":  # not transposed
            gradients = parts[10].strip("[]").split(",")[:2].count("True")  # of the input and of the weight
            return 2.0 * math.prod(sizes[0]) * math.prod(sizes[2][1:]) * gradients or math.nan
    except (LookupError, ValueError, ArithmeticError):  # another version's signature
        pass
    return math.nan


def elements(inputs: str) -> float:
    """Count the elements of one call's input tensors."""
    sizes = re.findall(r"\[([\d,]+)\]", inputs)
    return float(sum(math.prod(int(side) for side in size.split(",") if side) for size in sizes))
