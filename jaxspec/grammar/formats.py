"""The string formats of JSON Schema and of pydantic. Each pattern allows the usual spellings, and only valid ones."""

import functools

from jaxspec.grammar.languages import Language
from jaxspec.grammar.patterns import pattern_language

_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"((?!0000)\d{{4}}-{_MONTH_AND_DAY}|(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_HOUR_AND_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_HOUR_AND_MINUTE})"
_COUNT = r"\d{1,6}"
_CLOCK_SPAN = rf"T(?=\d)({_COUNT}H)?({_COUNT}M)?({_COUNT}S)?"
_LABEL = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
_DOMAIN = rf"({_LABEL}\.)+[A-Za-z][A-Za-z]+"
_MAILBOX = "[A-Za-z0-9_%+'-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_URI_CHARACTER = rf"([A-Za-z0-9._~!$&'()*+,;=@-]|%{_HEX}{_HEX})"
_SEGMENTS = f"(/({_URI_CHARACTER}|:)*)*"
_QUERY_AND_FRAGMENT = rf"(\?({_URI_CHARACTER}|[:/?])*)?(#({_URI_CHARACTER}|[:/?])*)?"
_AUTHORITY = rf"//({_DOMAIN}|{_IPV4}|localhost)(:[1-9]\d{{0,3}})?"
_URI = (
    rf"([a-z][a-z0-9+.-]{{0,15}}:{_AUTHORITY}|(mailto|urn|tel):({_URI_CHARACTER}|:)+|file:///{_URI_CHARACTER}+)"
    f"{_SEGMENTS}{_QUERY_AND_FRAGMENT}"
)
_URI_REFERENCE = f"{_URI}|(?!//){_URI_CHARACTER}*{_SEGMENTS}{_QUERY_AND_FRAGMENT}"


def _groups(least: int, most: int) -> str:
    some = f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}})" if most else "()"
    return some if least else f"{some}?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8))])

# Counting characters multiplies the many states of a URI, and pydantic's `HttpUrl` has a `maxLength` of 2083.
URI_FORMATS, MAX_COUNTED_URI = frozenset({"uri", "iri", "url", "uri-reference", "iri-reference"}), 160

FORMATS = {
    "date": _DATE,
    "date-time": f"{_DATE}T{_TIME}",
    "time": _TIME,
    "duration": rf"P({_COUNT}W|(?=.)({_COUNT}Y)?({_COUNT}M)?({_COUNT}D)?({_CLOCK_SPAN})?)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(("email", "idn-email"), rf"{_MAILBOX}(\.{_MAILBOX})*@{_DOMAIN}"),
    **dict.fromkeys(("uri", "iri", "url"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _URI_REFERENCE),
    **dict.fromkeys(("base64", "byte"), "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"),
    "base64url": "([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?",
    # These say what a string is for, and put no limit on its text.
    **dict.fromkeys(("binary", "password", "path", "file-path", "directory-path"), "(?s).*"),
}


@functools.cache
def format_language(name: str) -> Language:
    return pattern_language(FORMATS[name])
