"""Turn mangled C++ kernel names into the names that people read."""

from contextlib import suppress

import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import coded, codes_of
from tracemerge.model.errors import Caveat

DESCRIPTOR_SUFFIX = r"\.kd$| \[clone \.kd\]$"  # AMD's profilers may name a kernel's descriptor in its place
_LONGEST_SYMBOL = 10_000  # characters. The demangler recurses, and a far longer name can overflow the stack


def demangle_names(names: pd.Series, source: str) -> tuple[pd.Categorical, list[Caveat]]:
    """Decode mangled C++ names, and warn of any that stay as they are."""
    bare = names.cat.categories.str.replace(DESCRIPTOR_SUFFIX, "", regex=True)
    plain = [_demangle(name) if name.startswith("_Z") else name for name in bare]
    caveats = []
    if left := [name for name in plain if name.startswith("_Z")]:
        message = (
            f"{source}: the names of {text.count(len(left), 'kernel')} cannot be decoded as C++ and stay mangled, "
            f"such as '{left[0][:60]}'. No figure changes."
        )
        caveats.append(Caveat("mangled_names", message))
    return coded(codes_of(names), plain), caveats


def _demangle(name: str) -> str:
    import pycxxfilt

    if len(name) <= _LONGEST_SYMBOL:
        with suppress(ValueError):
            return pycxxfilt.demangle(name) or name
    return name
