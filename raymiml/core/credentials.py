"""Take the credentials out of the URIs in a text.

A URI keeps them in memory, since workers open it too. They go where text leaves the program: in a
`Location`'s name, an error, a log, an id, and a file of text, a table or a model.
"""

import json
import logging
import re
from typing import Any

# A secret key may hold a slash, so only digits tell a port from one. A bucket has no port.
_USER_INFO = re.compile(
    r"""(?<=://)(?<!file://)(?:
        (?<=s3://)[^\s"<>/:?]+:[^\s"<>@]{1,1024}@
        | [^\s"<>/:?\[]*:(?!\d*[/?])[^\s"<>@]{1,1024}@
        | (?<=https://)[^\s"<>/@]+@
    )(?:[^\s"<>/@]*@)*""",
    re.VERBOSE,
)
# A message may quote only the start of a long cell.
_CUT_SHORT = re.compile(r"""(?<=s3://)[^\s"'<>/:?]+:(?!\d*(?:[/?\s"'<>]|$))[^\s"'<>\\]+""")
_AND = r"(?:&amp;|&|\\u0026)"
_SECRET_OPTION = r"""
    (?:[\w-]{0,32}(?:secret|token|passw(?:or)?d|signature|credentials?)
        | [\w-]{0,32}(?:access|account|api|secret)[_-]?key(?:[_-]?id)? | sig)
    =[^\s"'<>&\#\\]*?(?=[:,.]?(?:[\s"'<>&\#\\]|$))
"""
_LATER_OPTION = re.compile(_AND + _SECRET_OPTION, re.VERBOSE | re.IGNORECASE)
_FIRST_OPTION = re.compile(rf"\?{_SECRET_OPTION}({_AND})?", re.VERBOSE | re.IGNORECASE)


def without_credentials(text: str) -> str:
    """Remove each `KEY:SECRET@`, and options such as `sig=`. What is left is still a URI."""
    if "://" not in text:
        return text
    for pattern in (_USER_INFO, _CUT_SHORT, _LATER_OPTION):
        text = pattern.sub("", text)
    return _FIRST_OPTION.sub(lambda found: "?" if found[1] else "", text)


def values_without_credentials(content: Any) -> Any:
    """Do the same for each text in content that JSON can hold."""
    return json.loads(without_credentials(json.dumps(content)))


def keep_out_of_logs() -> None:
    """Remove credentials from raymiml's log records, before any handler of the caller's gets them.

    A filter would have to be put on each module's logger.
    """
    make_record = logging.getLogRecordFactory()

    def make_clean_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if str(record.name).startswith("raymiml.") and "://" in (message := record.getMessage()):
            record.msg, record.args = without_credentials(message), ()
        return record

    logging.setLogRecordFactory(make_clean_record)


def with_escaped_credentials(uri: str) -> str:
    """Escape the characters in a secret that would end it early, as a slash would."""

    def escape(user_info: re.Match[str]) -> str:
        return re.sub("[/?#@]", lambda found: f"%{ord(found[0]):02X}", user_info[0][:-1]) + "@"

    return _USER_INFO.sub(escape, uri, count=1) if "@" in uri else uri
