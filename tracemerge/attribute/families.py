"""Sort kernels into families, such as matrix products and attention, by the rules in families.toml."""

import re
import tomllib
from functools import cache
from importlib.resources import files

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, coded, codes_in_use, codes_of, take


@cache
def _rules() -> dict[str, dict[str, list[str]]]:
    return tomllib.loads((files(__package__) / "families.toml").read_text(encoding="utf-8"))


def families(work: pd.DataFrame, operator: pd.Series) -> pd.Categorical:
    """Name the family of each row of work, given the operator that launched it."""
    names = [*_rules(), "other"]
    found = np.where(work.kind.isin(["copy", "memset"]), names.index("copy"), NONE)
    for field, texts in (("operator", operator), ("kernel", work.short_name), ("kernel", work.name)):
        codes, by_text = np.where(found == NONE, codes_of(texts), NONE), np.full(len(texts.cat.categories), NONE)
        asked = codes_in_use(codes, len(by_text))
        by_text[asked] = [_first_match(field, text) for text in texts.cat.categories[asked].tolist()]
        found = np.where(found == NONE, take(by_text, codes), found)
    return coded(np.where(found == NONE, names.index("other"), found), names)


@cache
def _patterns(field: str) -> dict[int, re.Pattern[str]]:
    """Give each family's pattern for an `operator` or a `kernel`, by the family's position."""
    rules = enumerate(_rules().values())
    return {number: re.compile("|".join(rule[field]).lower()) for number, rule in rules if field in rule}


def _first_match(field: str, text: str) -> int:
    if field == "operator" and not re.match(r"\w+::", text):  # it is a Python function, whose path says little
        return NONE
    text = text.lower()  # as the patterns are, which is far quicker than IGNORECASE
    return next((number for number, pattern in _patterns(field).items() if pattern.search(text)), NONE)
