"""Building blocks of the translation tables. A rule turns a setting's value into our options.

An option whose name starts with an underscore is an intermediate one, which combine.py resolves.
One that starts with `_note` is a remark for the user.
"""

import re
from collections.abc import Callable
from typing import Any

Options = dict[str, Any]
Rule = str | Callable[[Any], Options]  # or just our name for the setting


class Unsupported(Exception):
    """A setting cannot be translated. If a flag sets the option `unless`, the error is dropped."""

    def __init__(self, reason: str = "there is no such feature here", unless: str = "") -> None:
        self.reason, self.unless = reason, unless


def word(value: Any) -> str:
    return str(value).strip().lower()


def is_off(value: Any) -> bool:
    return not value or word(value) in ("false", "no", "off", "none", "null", "0", "0.0")


def is_on(value: Any) -> bool:
    if not (is_off(value) or word(value) in ("true", "yes", "on", "1")):
        raise Unsupported("it must be true or false")
    return not is_off(value)


def number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise Unsupported("it must be a number") from None


def thousands_hint(value: Any) -> str:
    """Return a hint for grouped digits such as 10.000 (ten, or ten thousand?), or else ""."""
    if not re.fullmatch(r"\+?0*[1-9]\d{0,2}([.,]\d{3})+", word(value)):
        return ""
    return f"For thousands, write {re.sub('[.,]', '', word(value))}"


def count(value: Any) -> float:
    if hint := thousands_hint(value):
        raise Unsupported(f"{value} is ambiguous as a count. {hint}")
    return number(value)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def ignored(_: Any) -> Options:
    return {}


def switch(**options: Any) -> Rule:
    """Return a rule that sets `options` if the setting is true."""
    return lambda value: options if is_on(value) else {}


def choice(name: str, values: dict[str, Any], strict: bool = True) -> Rule:
    """Return a rule that maps each regex in `values` to a value of `name`, or to options."""

    def rule(value: Any) -> Options:
        for pattern, ours in values.items():
            if re.fullmatch(pattern, word(value)):
                return ours if isinstance(ours, dict) else {name: ours}
        if strict:
            raise Unsupported(f"see --{name} for what there is", unless=name)
        return {name: value}

    return rule


def refused(
    reason: str = "there is no such feature here", harmless: str = "", unless: str = ""
) -> Rule:
    """Return a rule that rejects a setting, unless it is off or matches the regex `harmless`."""

    def rule(value: Any) -> Options:
        if is_off(value) or re.fullmatch(harmless, word(value)):
            return {}
        raise Unsupported(reason, unless)

    return rule


def required(reason: str) -> Rule:
    """Return a rule that rejects a boolean setting if it is turned off."""

    def rule(value: Any) -> Options:
        if not is_on(value):
            raise Unsupported(reason)
        return {}

    return rule


def each(patterns: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(patterns.split(), rule)


def steps_or_share(name: str, share: str) -> Rule:
    """transformers reads a number below 1 as a share of the run."""
    return lambda value: {share if re.fullmatch(r"0?\.\d*[1-9]\d*", word(value)) else name: value}


def unless_off(rule: Rule) -> Rule:
    """Return a rule that applies `rule`, unless the value is 0, false or empty."""
    return lambda value: {} if is_off(value) else applied(rule, value)


def nested(table: dict[str, Rule]) -> Rule:
    """Return a rule for a setting whose value is a mapping of further settings."""

    def rule(value: Any) -> Options:
        if not isinstance(value, dict):
            raise Unsupported("it must be a mapping of settings")
        options: Options = {}
        for key, inner in value.items():
            found = next((row for keys, row in table.items() if re.fullmatch(keys, key)), refused())
            try:
                options |= {} if inner is None else applied(found, inner)
            except Unsupported as error:
                raise Unsupported(f"{key}: {error.reason}") from None
        return options

    return rule


def applied(rule: Rule, value: Any) -> Options:
    return {rule: value} if isinstance(rule, str) else rule(value)


def sliced_split(split: str, bounds: str) -> Rule:
    """`datasets` writes a part of a split as train[:20%]."""

    def rule(value: Any) -> Options:
        found = re.fullmatch(r"([\w.]+)\[([^][]*)\]", str(value))
        return {split: found[1], bounds: found[2]} if found else {split: value}

    return rule
