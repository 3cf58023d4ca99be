"""Keep passwords, keys and tokens out of what is stored and shown.

A secret is known by the name before it, by its place in a URL or header, by its shape, or by being the value of an
environment variable with such a name. In doubt a value is masked, which costs only a word of a stored command.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

MASK = "***"
SHORTEST = 8  # a shorter secret is masked only where it is named, since it could be part of anything
_ALWAYS = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|cookie|webhook|api ?key|(access|api|auth|hf) token\b"
    r"|(^| )(pwd?|dsn)$"
)
_LAST_WORD = re.compile(r"(token|key|(^| )(pass|auth|bearer|pat|jwt|sig|signature|login))$")
# Names that end as a secret's does, and are of a language model's tokens or a table's keys. Or they say where one is.
_HARMLESS = re.compile(
    r"(^| )(bos|eos|pad|unk|sep|cls|mask|stop|start|end|first|per|max|min|image|sort|text|input|output|label|metric"
    r"|prompt|cache|config|public) (token|key)$| (file|path|dir|env|name|sock)$|^(old)?pwd$"
)
_NO_SECRET = re.compile(r"(?i)true|false|none|null|\$\{?\w+\}?|\{\w+\}|\*+|")
_KEY = re.compile(r"(?=.*\d)\w[\w+/=-]{15,}$")
_VALUE = r"""(?P<value>"[^"]*"|'[^']*'|[^\s"'&;,]+)"""
_NAMED = (  # they look ahead, so that `--env TOKEN=x` and `header=Token: x` are both tried at each name
    re.compile(rf"""(?<![\w.-])(?=(?P<name>[\w.-]{{1,80}})["']?\]?\s*[=:]\s*(?:(?:Bearer|Basic|Token) +)?{_VALUE})"""),
    re.compile(rf"(?<!\S)(?=(?P<name>--?[\w.-]{{1,80}}|login)\s+(?!-){_VALUE})"),
)
_UNNAMED = re.compile(
    r"://(?P<login>[^/\s]+)@"
    r"|(?:(?<!\S)(?:-u|--user)[ =]?[^\s:]+:|\b[Bb]earer +|hooks\.slack\.com/services/|\bsshpass -p ?)"
    r"""(?P<after>[^\s"']+)"""
    r"|(?<![\w/.-])(?P<shaped>(?:sk|pk|glpat|nvapi|xox[a-z])-(?=[\w-]*[A-Z\d])[\w-]{8,}|(?:hf|gh[pousr])_[A-Za-z\d]{20,}"
    r"|(?:github_pat|wandb_v1)_\w{20,}|A[KS]IA[A-Z\d]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
)


def command(words: Sequence[str]) -> list[str]:
    """Mask the secrets in a command's words."""
    whole = _secret_words(words)
    known = secrets_in(words)
    return [MASK if at in whole else _apply_masks(word, known) for at, word in enumerate(words)]


def in_about(about: Mapping[str, Any]) -> dict[str, Any]:
    """Mask the secrets in what a recording or a result says of its run: the `command` and the `tags`."""
    words, masked = about.get("command") or (), dict(about)
    if words:
        masked["command"] = command(words)
    if tags := about.get("tags"):
        masked["tags"] = {name: MASK if _is_secret(name, tag) else text(tag, words) for name, tag in tags.items()}
    return masked


def text(given: str, about: Sequence[str] = ()) -> str:
    """Mask the secrets in any text, and wherever it repeats them, those of the command that it is `about`."""
    return _apply_masks(given, secrets_in(about))


def holds_secret(name: str, value: str) -> bool:
    """Say whether a named value is a secret by its name, or holds one by its shape."""
    return _is_secret(name, value) or any(_spans(value))


def secrets_in(words: Sequence[str]) -> set[str]:
    """Collect the secrets of a command and of this process's environment that are long enough to search for."""
    found = {words[at] for at in _secret_words(words)}
    found |= {word[start:end] for word in words for start, end in _spans(word)}
    found |= {value for name, value in os.environ.items() if _is_secret(name, value) and not value.startswith("/")}
    return {secret for secret in found if len(secret) >= SHORTEST}


def _is_secret(name: str, value: str) -> bool:
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)).lower()
    is_option = name.startswith("-")  # --pwd is no folder
    if _NO_SECRET.fullmatch(value) or (_HARMLESS.search(words) and not (is_option and words == "pwd")):
        return False
    is_count = value.isdecimal() and len(value) < SHORTEST
    return bool(_ALWAYS.search(words) or (_LAST_WORD.search(words) and not is_count))


def _secret_words(words: Sequence[str]) -> set[int]:
    """Find the words that are secrets as a whole, by the words before them."""
    found: set[int] = set()
    for at, word in enumerate(words[1:], 1):
        before = words[at - 1]
        # A bare word, as in `--set api_key VALUE`, is often no name, so what follows it must look like a key.
        is_name = re.fullmatch(r"--?[\w.-]+|login", before) or (re.fullmatch(r"[\w.-]+", before) and _KEY.match(word))
        is_named = is_name and not re.fullmatch(r"--.*|-\w", word) and _is_secret(before, word)
        is_further_key = (at - 1 in found or "login" in words[:at]) and _KEY.match(word)  # vLLM takes several
        is_login = (before in ("-u", "--user") and ":" in word) or list(words[at - 2 : at]) == ["sshpass", "-p"]
        if is_named or is_further_key or is_login:
            found.add(at)
    return found


def _spans(given: str) -> Iterator[tuple[int, int]]:
    """Yield where each secret lies in a text."""
    whole = re.fullmatch(r"(?s)([\w.-]+)(?:=|: )(.*)", given)  # its value may hold any character
    if whole and _is_secret(whole[1], whole[2]):
        yield whole.span(2)
    for pattern in _NAMED:
        for found in pattern.finditer(given):
            start, end = found.span("value")
            if given[start] in "\"'":
                start, end = start + 1, end - 1
            if _is_secret(found["name"], given[start:end]):
                yield start, end
    for found in _UNNAMED.finditer(given):
        yield found.span(found.lastgroup or 0)


def _apply_masks(given: str, known: set[str]) -> str:
    repeats = [found.span() for secret in known for found in re.finditer(re.escape(secret), given)]
    parts, done = [], 0
    for start, end in sorted([*_spans(given), *repeats]):
        if start >= done:
            parts += [given[done:start], MASK]
        done = max(done, end)
    return "".join([*parts, given[done:]])
