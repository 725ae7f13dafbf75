"""Refuse a file that has several readings, with the command that picks each."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

from raymiml.core import silence
from raymiml.core.errors import InputError
from raymiml.core.process import set_within
from raymiml.data.readers.options import ReadOptions

_MAX_READINGS = 8
# How many further ambiguities a printed command settles along with the first.
_MAX_DEPTH = 2

_command: ContextVar[tuple[Sequence[str], Mapping[str, Any]]] = ContextVar("command")


class Reading(NamedTuple):
    """One way to read a file, and the keywords of `read_dataset` that pick it."""

    description: str
    keywords: dict[str, Any]


BLANK_READINGS = (
    Reading("such samples without labels", {"blank": "absent"}),
    Reading("such samples as not checked", {"blank": "unchecked"}),
)


class AmbiguityError(InputError):
    """A file can be read in several ways, or in one that the user has to ask for."""

    problem = ""
    readings: Sequence[Reading] = ()


def ambiguity(problem: str, readings: Sequence[Reading], options: ReadOptions) -> AmbiguityError:
    """Build the error that states a problem, and lists a command for each reading."""
    error = AmbiguityError(with_commands(problem, readings, options))
    error.problem, error.readings = problem, readings
    return error


def which_samples(source: str, readings: list[Reading], options: ReadOptions) -> AmbiguityError:
    choices = ", or ".join(reading.description for reading in readings)
    return ambiguity(f"{source}: the samples could be {choices}.", readings, options)


def with_commands(problem: str, readings: Sequence[Reading], options: ReadOptions) -> str:
    """Follow a problem with each reading and its command, which stands on a line of its own."""
    lines = [problem]
    for description, keywords in readings[:_MAX_READINGS]:
        lines += [f"  For {description}:", f"    {_command_for(keywords, options)}"]
    return "\n".join(lines)


def called_as(arguments: Sequence[str], keywords: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Have messages print the user's own command: its other arguments, and its reader's flags."""
    return set_within(_command, (arguments, keywords))


def running_command(keywords: Mapping[str, Any]) -> str | None:
    """Give the user's own command with these reader's keywords, or None in a Python program."""
    return _command_for(keywords, ReadOptions(path="")) if _command.get(None) else None


def _command_for(keywords: Mapping[str, Any], options: ReadOptions) -> str:
    if options.path is None:
        return ", ".join(f"{name}={value!r}" for name, value in keywords.items())
    arguments, given = _command.get((["raymiml", "inspect", options.path], options.keywords()))
    flags = (_as_flags(name, value) for name, value in {**given, **keywords}.items())
    return shlex.join([*arguments, *(word for words in flags for word in words)])


def _as_flags(name: str, value: Any) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, bool):
        return [flag if value else f"--no-{name}"]
    values = [value] if isinstance(value, str) else list(value)
    if name != "no_label" and not isinstance(value, str):
        # Commas separate names, unless the flag is repeated.
        has_commas = any("," in item for item in values)
        values = values * (1 + (len(values) == 1)) if has_commas else [",".join(values)]
    return [word for item in values for word in (flag, item)]


def with_tried_readings(
    error: AmbiguityError, read: Callable[[ReadOptions], object], options: ReadOptions
) -> AmbiguityError:
    """Try an error's readings, and keep those that work.

    One that leads to another ambiguity is replaced by that one's readings. If none works, all stay,
    and the command then names the file's next fault.
    """

    def working(readings: Sequence[Reading], depth: int) -> Iterator[Reading]:
        for reading in readings[:_MAX_READINGS]:
            try:
                read(options.with_keywords(**reading.keywords))
            except AmbiguityError as further:
                joined = [_join(reading, more) for more in further.readings]
                yield from working(joined, depth + 1) if depth < _MAX_DEPTH else ()
            except (InputError, OSError):
                continue
            else:
                yield reading

    with silenced():
        found = list(working(error.readings, 0))
    keywords = [reading.keywords for reading in found]
    readings = [r for number, r in enumerate(found) if r.keywords not in keywords[:number]]
    return ambiguity(error.problem, readings or error.readings, options)


def _join(first: Reading, second: Reading) -> Reading:
    """Combine two readings. If the second undoes the first, only it describes the result."""
    keywords = first.keywords | second.keywords
    is_kept = all(keywords[name] == value for name, value in first.keywords.items())
    description = f"{first.description}, and {second.description}"
    return Reading(description if is_kept else second.description, keywords)


def silenced() -> AbstractContextManager[None]:
    """Keep back the notes and warnings of a reading that is only tried."""
    return silence.silenced("raymiml.data")
