"""Sort kernels into families, such as matrix products and attention, by the rules in families.toml."""

import re
import tomllib
from functools import cache, lru_cache
from importlib.resources import files

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, coded, codes_of, take


@cache
def _rules() -> dict[str, dict[str, list[str]]]:
    return tomllib.loads((files(__package__) / "families.toml").read_text(encoding="utf-8"))


def families(work: pd.DataFrame, operator: pd.Series) -> pd.Categorical:
    """Name the family of each row of work, given the operator that launched it."""
    names = [*_rules(), "other"]
    found = np.where(work.kind.isin(["copy", "memset"]), names.index("copy"), NONE)
    for field, texts in (("operator", operator), ("kernel", work.short_name), ("kernel", work.name)):
        texts = texts.where(found == NONE).cat.remove_unused_categories()
        by_text = np.array([_first_match(field, text) for text in texts.cat.categories.tolist()], np.int64)
        matched = take(by_text, codes_of(texts))
        if field == "operator":  # other labels are Python functions, whose paths say little
            matched[~take(np.asarray(texts.cat.categories.str.match(r"\w+::"), bool), codes_of(texts), False)] = NONE
        found = np.where(found == NONE, matched, found)
    return coded(np.where(found == NONE, names.index("other"), found), names)


@cache
def _patterns(field: str) -> dict[int, re.Pattern[str]]:
    """Give each family's pattern for an `operator` or a `kernel`, by the family's position."""
    rules = enumerate(_rules().values())
    return {number: re.compile("|".join(rule[field]), re.IGNORECASE) for number, rule in rules if field in rule}


@lru_cache(1 << 18)  # several tables ask about the same names
def _first_match(field: str, text: str) -> int:
    return next((number for number, pattern in _patterns(field).items() if pattern.search(text)), NONE)
