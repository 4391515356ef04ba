"""Users' values as text that is safe to show and to store."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    r"|(://(?!\[secret:)[^\s:/@]*:)(\S+)(?=@)"
    r"|(://(?!\[secret:)[^\s:/]*:)([^\s/]+)(?=@)"  # a user's name such as me@server
    r"|([?&]password=)([^&\s]+)"
)
# An option or variable and its value, as in `--api-key X`, `db.password=X` and `"token": "X"`.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(?=(?P<lead>--(?P<option>[\w.-]+)[ \t]+(?:\\\n\s*)?(?!-)"""
    r"""|(?P<name>[\w.-]+)(?:=|['"]?:[ \t]*(?:(?:Bearer|Basic|[Tt]oken) )?)"""
    r"""|(?P<tool>wandb) login (?:--\S+ )*(?!-))"""
    r"""(?:(?P<quote>['"])(?P<quoted>.{0,4096}?)(?P=quote)|(?P<bare>[^\s'";&|]{1,4096})))"""
)
# On a command line only the last word counts: --key-dim and --token-limit are settings.
_TYPED_PASSWORD = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|SECRET|(API|ACCESS|SECRET|PRIVATE|LICEN[CS]E)_?(KEY|TOKEN))$"
)
_TYPED_SECRET = re.compile(r"(TOKEN|KEY|(^|_)(PASS|PWD?|AUTH|AUTHORIZATION|CREDENTIALS?))$")
# What is a secret under any name: the tokens of common services, and those in a URL.
_TOKEN = re.compile(
    r"(?<![\w-])((?:hf|gh[pousr])_[A-Za-z\d]{30,}|(?:github_pat_|wandb_v1_|glpat-|xox[abp]-)[\w-]{20,}"
    r"|sk-(?=[\w-]*[A-Z])[\w-]{32,}|A[KS]IA[A-Z\d]{16}\b)"
    r"|https?://([\w-]{16,})@|[?&](?:[\w-]*Signature|sig)=([\w%+/=-]{16,})"
    r"|https://(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]{20,})"
    r"|\b(?:curl [^;&|\n]{0,999}?(?:-u|--user) ['\"]?[\w.@-]+:|sshpass -p ?['\"]?)([^\s'\"$;]{6,})"
)
# A variable, a sweep's placeholder or distribution, a switch, or what is hidden already.
_NOT_A_VALUE = re.compile(
    r"\$[{(].*|\$([A-Z\d_]+|[a-z_]+)|`.*|\{.*|\[.*[],]|\w+\(.*[,)]|\**|(?i:true|false|none|null|yes|no)"
)
_PLACEHOLDER = re.compile(r"\[(secret|password):(\w+)\]")
_SHORTEST_SECRET = 8  # shorter values turn up in ordinary text by chance
_SHORTEST_MIXED_SECRET = 6  # of a typed one that is neither a word nor a number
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


def _password_in_place(url: re.Match[str]) -> dict[str, str]:
    lead, password = _lead_and_password(url)
    end = "@" if lead.endswith(":") else ""
    return {lead + password + end: lead + HIDDEN_PASSWORD + end}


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


def _is_path(value: str) -> bool:
    """A key in base64 may begin with a slash too, but not with a folder that exists."""
    top = re.match(r"/[^/]+", value)
    return value.startswith(("./", "../", "~/")) or bool(top and os.path.exists(top[0]))


def _hidden(value: Any, placeholders: Mapping[str, str]) -> Any:
    def hide(text: str) -> str:
        for secret, placeholder in placeholders.items():
            text = text.replace(secret, placeholder)
        return hide_url_passwords(text) if "://" in text else text

    def hide_after(option: object, word: object) -> object:
        pair = placeholders.get(f"{option} {word}") if isinstance(word, str) else None
        return pair.removeprefix(f"{option} ") if pair else word

    if type(value) in (list, tuple):  # A short secret is known only by the option before it.
        value = type(value)(map(hide_after, ["", *value], value))
    return with_texts(value, hide)


def _named_values(words: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """The name, the text that leads up to the value, and the value, of all that a command sets."""
    for before, word in zip(["", *words], words, strict=False):
        if re.fullmatch(r"--?[\w.-]+", before) and not word.startswith("-"):
            yield before, f"{before} ", word
        elif whole := re.fullmatch(r"(-[\w.-]+)=(.*)|([\w.+-]+)=([^\s'\"]+)", word):
            name = whole[1] or whole[3]
            yield name, f"{name}=", whole[2] or whole[4] or ""
        for found in _NAMED_VALUE.finditer(word):
            name = found["option"] or found["name"] or "WANDB_API_KEY"
            value = found["quoted"] if found["quote"] else found["bare"]
            yield name, found["lead"] + (found["quote"] or ""), value


def _tokens_in(text: str) -> list[str]:
    return ["".join(groups) for groups in _TOKEN.findall(text)]


def _as_variable(option: str) -> str:
    return re.sub(r"\W+", "_", option).strip("_").upper()


def is_credential(name: str, value: str) -> bool:
    """Whether its name or its form leaves no doubt that a value is a secret."""
    name = _as_variable(name)
    is_named = _TYPED_PASSWORD.search(name) and _is_typed_secret(name, value)
    return bool(is_named and not _is_short(value)) or bool(_tokens_in(value))


def _is_typed_secret(name: str, value: str) -> bool:
    if _NOT_A_VALUE.fullmatch(value) or _is_path(value) or _SETTING_NAME.search(name):
        return False
    if _TYPED_PASSWORD.search(name):
        return True
    if name.endswith(("PASS", "PW", "PWD")):
        return bool(_TYPED_SECRET.search(name)) and not (_is_short(value) or value.isdigit())
    is_long = len(value) >= _SHORTEST_SECRET and not value.isdigit()
    return bool(is_long and _TYPED_SECRET.search(name) and not _may_be_a_setting(name, value))


class Secrets:
    """The values that no log or record may hold, each with the placeholder that stands for it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.placeholders: dict[str, str] = {}  # the longest value first
        self.typed: dict[str, str] = {}  # by name: those that a command held, and no variable
        self._doubtful: set[str] = set()
        self._environment: dict[str, str] = {}
        self.add_variables(environment)

    def add_variables(self, environment: Mapping[str, str]) -> None:
        new = {k: v for k, v in environment.items() if self._environment.get(k) != v}
        self._environment = dict(environment)
        for name, value in new.items():
            if value not in self.typed.values() and _tokens_in(value):
                self.add({value: f"[secret:{name}]"})
            if not _SECRET_NAME.search(name) or _is_path(value):
                self.add_url(value, f"[password:{name}]")
            elif len(value) < _SHORTEST_SECRET or value in self.typed.values():
                continue
            elif not _may_be_a_setting(name, value):
                self.add({value: f"[secret:{name}]"})
            elif not _SETTING_NAME.search(name) and value not in self.placeholders:
                self.add({value: f"[secret:{name}]"})
                self._doubtful.add(value)

    def add_command(self, words: Sequence[str]) -> None:
        """Finds those in a command's arguments, each of which may be shell text or a file's."""
        for option, lead, value in _named_values(words):
            if not _is_typed_secret(name := _as_variable(option), value):
                continue
            if value not in self.placeholders or value in self._doubtful:
                placeholder = f"[secret:{self._name_for(name, value)}]"
                if _is_short(value):
                    self.add({lead + value: lead + placeholder})
        for token in _tokens_in("\n".join(self.hide(list(words)))):
            self._name_for("TOKEN", token)
        for word in words:
            for url in _URL_PASSWORD.finditer(word):
                self.add(_password_in_place(url))

    def _name_for(self, name: str, value: str) -> str:
        """Notes a typed secret, under a name that no other has."""
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        taken = self._environment | self.typed
        free = next(n for n in itertools.chain([name], numbered) if taken.get(n, value) == value)
        self.add_typed({free: value})
        return free

    def add_typed(self, values: Mapping[str, str]) -> None:
        self.typed = {**self.typed, **values}
        self.add({v: f"[secret:{name}]" for name, v in values.items() if not _is_short(v)})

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
        found, password = _password_in_place(url), _lead_and_password(url)[1]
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
            return self.typed.get(name) or self._environment[name]
        if url := _URL_PASSWORD.search(self._environment[name]):
            return unquote(_lead_and_password(url)[1])
        raise KeyError(name)


def _is_short(typed: str) -> bool:
    """Whether a typed secret could turn up in ordinary text, and so is hidden only in place."""
    is_plain_word = typed.isalpha() or typed.replace(".", "").isdigit()
    return len(typed) < (_SHORTEST_SECRET if is_plain_word else _SHORTEST_MIXED_SECRET)


_known = Secrets({})


def known_secrets() -> Secrets:
    """All that this process has met, with those that its environment holds now."""
    _known.add_variables(os.environ.copy())
    return _known
