"""A schema's fields, each with the model's confidence and with whether it stands in the page's text."""

import contextlib
import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple, TypedDict

from omnistage.cluster.reading.doubts import NUMBER, SURE_VALUE, normalised, words
from omnistage.cluster.reading.transcript import ScoredText
from omnistage.stages.errors import InputError, quoted

_SPACED_NUMBER = re.compile(r"-?\d{1,3}(?:[ '\u2019]\d{3})+(?:[.,]\d+)?(?!\d)")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[^\s,:\[\]{}"]+')
_DATE_FORMS = (
    "{y} {m} {d}", "{d} {m} {y}", "{m} {d} {y}", "{d} {m} {yy}", "{m} {d} {yy}",
    "{d} {month} {y}", "{month} {d} {y}", "{d} {mon} {y}", "{mon} {d} {y}",
)  # fmt: skip
_ORDINAL_OR_ZERO = re.compile(r"\b0(?=\d\b)|(?<=\d) (?:st|nd|rd|th)(?: of)?\b")


class Field(TypedDict):
    path: list[str]  # the keys that lead to it. A list is one field.
    value: Any
    confidence: float  # the probability of the value's tokens; for a list, that of its least sure item
    in_text: bool | None  # None for what no page spells out, such as true or one of the schema's own words
    page: int  # counted from 0
    other_values: list[Any]  # that other pages gave


def check_schema(schema: Mapping[str, Any]) -> None:
    properties = schema.get("properties")
    if schema.get("type", "object") != "object" or not isinstance(properties, dict) or not properties:
        raise InputError("the schema must be of an object, with a field for each of its `properties`")


def for_one_of_several_pages(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Each field may be null, or the model would have to make it up on the pages that lack it."""
    properties = {name: {"anyOf": [own, {"type": "null"}]} for name, own in schema["properties"].items()}
    return {**schema, "properties": properties}


def read_fields(transcript: ScoredText, schema: Mapping[str, Any], page_text: str, page: int) -> list[Field]:
    """Raises `ValueError` if the reply is no whole object."""
    answer = json.loads(transcript.text, object_pairs_hook=_Members)
    if not isinstance(answer, _Members):
        raise ValueError("it is no object")
    spans = (token.span() for token in _JSON_TOKEN.finditer(transcript.text))
    witness = _PageText(page_text, set(_own_words(schema)))
    fields = list[Field]()

    def leaves(value: Any) -> Iterator[tuple[float, bool | None]]:
        """In the order of the text, so that each takes its own span."""
        if isinstance(value, _Members):
            for _, member in value.pairs:
                next(spans)
                yield from leaves(member)
        elif isinstance(value, list):
            for item in value:
                yield from leaves(item)
        else:
            start, end = next(spans)
            quote = isinstance(value, str) and value != ""  # the grammar forces the quotes
            yield transcript.probability(start + quote, end - quote), witness.has(value)

    def add(path: list[str], value: Any) -> None:
        if isinstance(value, _Members):
            for key, member in value.pairs:
                next(spans)
                add([*path, key], member)
            return
        found = list(leaves(value))
        checks = [in_text for _, in_text in found if in_text is not None]
        confidence = min((probability for probability, _ in found), default=1)
        in_text = all(checks) if checks else None
        fields.append(
            Field(path=path, value=_plain(value), confidence=confidence, in_text=in_text, page=page, other_values=[])
        )

    add([], answer)
    return fields


def merged(fields: Iterable[Field]) -> list[Field]:
    """One for each path, from those of several pages in their order."""
    by_path = dict[tuple[str, ...], list[Field]]()
    for field in fields:
        by_path.setdefault(tuple(field["path"]), []).append(field)
    parents = {path[:length] for path in by_path for length in range(len(path))}  # null where a page has no such object
    return [_chosen(own) for path, own in by_path.items() if path not in parents]


def as_object(fields: Iterable[Field]) -> dict[str, Any]:
    root = dict[str, Any]()
    for field in fields:
        *parents, key = field["path"]
        holder = root
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[key] = field["value"]
    return root


def name_of(field: Field) -> str:
    return ".".join(field["path"])


def doubt_of(field: Field, schema: Mapping[str, Any]) -> str:
    """Empty if there is none."""
    if _is_empty(field) and name_of(field) in schema.get("required", ()) and field["value"] != []:
        return "is required, and no page gave it"
    reasons = []
    if field["in_text"] is False:
        reasons.append("is not in the page's text")
    if field["confidence"] < SURE_VALUE:
        reasons.append(f"has a confidence of {field['confidence']:.2f}")
    if field["other_values"]:
        reasons.append(f"is {quoted(field['other_values'][0])} on another page")
    return " and ".join(reasons)


def _chosen(fields: list[Field]) -> Field:
    """Lists are joined. Otherwise a value that stands in its page beats one that does not, and then the surer wins."""
    given = [field for field in fields if not _is_empty(field)]
    if not given:
        return min(fields, key=lambda field: (field["value"] is None, field["confidence"]))
    if all(isinstance(field["value"], list) for field in given):
        checks = [field["in_text"] for field in given if field["in_text"] is not None]
        joined = given[0].copy()
        joined["value"] = [item for field in given for item in field["value"]]
        joined["confidence"] = min(field["confidence"] for field in given)
        joined["in_text"] = all(checks) if checks else None
        return joined
    given = [field for field in given if field["in_text"] is not False] or given
    best = max(given, key=lambda field: field["confidence"]).copy()
    values = [value for field in given for value in (field["value"], *field["other_values"])]
    others = {normalised(str(value)): value for value in values}
    del others[normalised(str(best["value"]))]
    best["other_values"] = list(others.values())
    return best


def _is_empty(field: Field) -> bool:
    return field["value"] in (None, "", [])


class _Members(NamedTuple):
    """An object as it was written, in which a key may come twice."""

    pairs: list[tuple[str, Any]]


def _plain(value: Any) -> Any:
    if isinstance(value, _Members):
        return {key: _plain(member) for key, member in value.pairs}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _own_words(schema: Any) -> Iterator[str]:
    if isinstance(schema, Mapping):
        choices = [*(schema["enum"] if isinstance(schema.get("enum"), list) else ()), schema.get("const")]
        yield from (choice for choice in choices if isinstance(choice, str))
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            yield from _own_words(part)


class _PageText:
    """Case, spacing and punctuation do not count, nor does the way in which a number or a date is written."""

    def __init__(self, text: str, schema_words: set[str]) -> None:
        self._words = f" {' '.join(words(text))} "
        self._schema_words = schema_words
        text = normalised(text)
        spaced = (re.sub(r"[ '\u2019]", "", number) for number in _SPACED_NUMBER.findall(text))
        self._amounts = {amount for number in (*NUMBER.findall(text), *spaced) for amount in _amounts(number)}

    def has(self, value: Any) -> bool | None:
        if value in (None, "") or isinstance(value, bool):
            return None
        if not isinstance(value, str):
            return Decimal(str(value)) in self._amounts
        if value in self._schema_words:
            return self._spells(value) or None
        if NUMBER.fullmatch(value):  # 14 is not in 2356.14, and 007 is not 7
            return not self._amounts.isdisjoint(_amounts(value)) and (not value.isdigit() or self._spells(value))
        return self._spells(value) or self._has_date(value)

    def _spells(self, value: str) -> bool:
        return bool(words(value)) and f" {' '.join(words(value))} " in self._words

    def _has_date(self, value: str) -> bool:
        try:
            date = datetime.date.fromisoformat(value)
        except ValueError:
            return False
        month = f"{date:%B}".lower()
        parts = {
            "y": date.year,
            "yy": date.year % 100,
            "m": date.month,
            "d": date.day,
            "month": month,
            "mon": month[:3],
        }
        text = _ORDINAL_OR_ZERO.sub("", self._words)
        return any(f" {form.format(**parts)} " in text for form in _DATE_FORMS)


def _amounts(number: str) -> Iterator[Decimal | str]:
    """What it may mean. 1.234 is one amount in English, and another in German."""
    yield number
    for group, point in ((",", "."), (".", ",")):
        whole = number.partition(point)[0]
        if all(len(digits) in (2, 3) for digits in whole.split(group)[1:]) and whole[-3:].count(group) == 0:
            with contextlib.suppress(InvalidOperation):
                yield Decimal(number.replace(group, "").replace(point, "."))
