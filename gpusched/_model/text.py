"""Users' values as text that is safe to show and to store."""

import re
from collections.abc import Callable, Mapping
from typing import Any, AnyStr
from urllib.parse import unquote

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# Colours and cursor moves, titles and links, and choices of character set.
_ANSI = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\r\n]*(?:\x07|\x1b\\)|\([0-B])"
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASS|PASSPHRASE|CREDENTIALS?|KEY|AUTH)(_|$)"
    r"|(PASSWORD|APIKEY|TOKEN|SECRET|_PWD)$",
    re.IGNORECASE,
)
# KEY and TOKEN also name a dictionary's key and a tokenizer's token.
_CREDENTIAL_NAME = re.compile(
    r"SECRET|PASS|PWD|CREDENTIAL|AUTH|API|ACCESS|PRIVATE|LICEN[CS]E|SIGN|CRYPT|MASTER|SSH",
    re.IGNORECASE,
)
_SETTING_NAME = re.compile(
    r"(^|_)(METRICS?|MONITOR|LOSS|SCORE|OBJECTIVE|SORT|GROUP|LABELS?|TARGET|TEXT|IMAGE|INPUT|OUTPUT"
    r"|SPLIT|CACHE|PAD|EOS|BOS|UNK|SEP|CLS|MASK|STOP)_(KEY|TOKEN)$",
    re.IGNORECASE,
)
_WORD = re.compile(r"([a-z]{1,14}|[A-Z]{1,10}|[A-Z][a-z]{1,13}|mAP|m?IoU)\d{0,3}|\d{0,4}")
_SPECIAL_TOKEN = re.compile(r"<[\w|/]+>|\[\w+\]")
_URL_PASSWORD = re.compile(
    # Only where the whole text is a database's URL can a space be part of its password.
    r"(\A(?:postgres|mysql|mariadb)[\w+]*://[^\s:/]*:)(?!\d+[/\s])([^@\s]* [^@\n]*\S*)(?=@)"
    r"|(://[^\s:/@]*:)(\S+)(?=@)"
    r"|(://[^\s:/]*:)([^\s/]+)(?=@)"  # a user's name such as me@server
    r"|([?&]password=)([^&\s]+)"
)
_PLACEHOLDER = re.compile(r"\[(secret|password):(\w+)\]")
_SHORTEST_SECRET = 8  # shorter values turn up in ordinary text by chance
HIDDEN_PASSWORD = "***"


def printable(text: str) -> str:
    """Text that cannot steer a terminal: colours are dropped, other control codes spelled out."""
    text = _COLOUR.sub("", text)
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def without_ansi(output: AnyStr) -> AnyStr:
    if isinstance(output, bytes):
        return re.sub(_ANSI.encode(), b"", output)
    return re.sub(_ANSI, "", output)


def shorten(text: str, limit: int) -> str:
    """The start and end of text, in about limit characters."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [...] {text[-(limit // 2) :]}"


def describe(value: object) -> str:
    """A short name for an object that stays the same from process to process."""
    try:
        text = getattr(value, "__qualname__", None) or repr(value)
    except Exception:
        text = type(value).__name__
    return shorten(re.sub(r" at 0x[0-9a-f]+", "", str(text)), 200)


def is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def as_json(value: Any, depth: int = 20) -> Any:
    """The nearest value that JSON can hold."""
    if is_plain(value):
        return value
    if depth and isinstance(value, Mapping):
        return {str(key): as_json(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [as_json(item, depth - 1) for item in value]
    if depth and type(value).__module__ == "numpy" and getattr(value, "size", 10**9) <= 10_000:
        return as_json(value.tolist(), depth - 1)
    return describe(value)


def _lead_and_password(url: re.Match[str]) -> list[str]:
    return [group for group in url.groups() if group]


def hide_url_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(lambda url: _lead_and_password(url)[0] + HIDDEN_PASSWORD, text)


def lacks_password(recorded: str) -> bool:
    return f":{HIDDEN_PASSWORD}@" in recorded or f"password={HIDDEN_PASSWORD}" in recorded


def _may_be_a_setting(name: str, value: str) -> bool:
    """As METRIC_KEY=val_loss is, though its name is like a secret's."""
    if _CREDENTIAL_NAME.search(name):
        return False
    if "TOKEN" in name.upper():
        return bool(_SPECIAL_TOKEN.fullmatch(value))
    return all(map(_WORD.fullmatch, re.split(r"[-_./@ ]", value)))


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Text, or JSON-like data, with each text in it changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(with_texts(item, change) for item in value)
    return value


def _hidden(value: Any, placeholders: Mapping[str, str]) -> Any:
    def hide(text: str) -> str:
        for secret, placeholder in placeholders.items():
            text = text.replace(secret, placeholder)
        return hide_url_passwords(text) if "://" in text else text

    return with_texts(value, hide)


class Secrets:
    """The values of an environment's secret variables, which no log or record may hold."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = dict(environment)
        self.placeholders: dict[str, str] = {}
        self._doubtful: set[str] = set()
        for name, value in self._environment.items():
            if not _SECRET_NAME.search(name) or value.startswith("/"):
                self.add_url(value, f"[password:{name}]")
            elif len(value) < _SHORTEST_SECRET:
                continue
            elif not _may_be_a_setting(name, value):
                self.add({value: f"[secret:{name}]"})
            elif not _SETTING_NAME.search(name) and value not in self.placeholders:
                self.add({value: f"[secret:{name}]"})
                self._doubtful.add(value)

    def add(self, placeholders: Mapping[str, str]) -> None:
        self._doubtful -= placeholders.keys()
        found = {**self.placeholders, **placeholders}
        self.placeholders = {value: found[value] for value in sorted(found, key=len, reverse=True)}

    def add_url(self, text: str, placeholder: str = HIDDEN_PASSWORD) -> None:
        """A password that is short, or a word of the URL, is known only by what stands around it.

        `placeholder` is for the password by itself.
        """
        if not (url := _URL_PASSWORD.search(text)) or lacks_password(text):
            return
        lead, password = _lead_and_password(url)
        end = "@" if lead.endswith(":") else ""
        found = {lead + password + end: lead + HIDDEN_PASSWORD + end}
        for form, shown in {password: HIDDEN_PASSWORD, unquote(password): placeholder}.items():
            if len(form) >= _SHORTEST_SECRET and form not in hide_url_passwords(text):
                found[form] = shown
        self.add({form: self.placeholders.get(form, shown) for form, shown in found.items()})

    def hide(self, value: Any) -> Any:
        """Text, or JSON-like data, with a placeholder for each secret."""
        return _hidden(value, self.placeholders)

    def hide_in_data(self, value: Any) -> Any:
        """For what is read back, as attributes and arguments are: ordinary words stay."""
        certain = {k: v for k, v in self.placeholders.items() if k not in self._doubtful}
        return _hidden(value, certain)

    def restore(self, text: str) -> str:
        """Undo hide. Raises KeyError with the name of a variable that is no longer set."""
        for url in self._environment.values() if lacks_password(text) else ():
            if (hidden := hide_url_passwords(url)) != url:
                text = text.replace(hidden, url)
        return _PLACEHOLDER.sub(lambda match: self._secret(*match.groups()), text)

    def _secret(self, kind: str, name: str) -> str:
        if kind == "secret":
            return self._environment[name]
        if url := _URL_PASSWORD.search(self._environment[name]):
            return unquote(_lead_and_password(url)[1])
        raise KeyError(name)
