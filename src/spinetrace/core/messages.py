"""Messages that hold the options which they mention as data, so that each interface can name them in its own terms.

Write the message as a template string with an `Option` for each mention::

    raise InputError(t"The z step is not known. Give it in µm, with {Option('z_step')}.")

Python shows ``z_step=``, the command ``--z-step``, the window ``the Z step box`` and a batch ``the column z_step``.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from string.templatelib import Interpolation, Template, convert
from typing import Self


@dataclass(frozen=True)
class Option:
    """A parameter that the user can set, as mentioned in a message.

    Attributes
    ----------
    name : str
        The Python keyword, such as ``"z_step"``.
    value : object, optional
        The value that was given or is suggested. None mentions the option alone.
    """

    name: str
    value: object = None


type OptionFormatter = Callable[[Option], str]
"""Returns one interface's name for an option, as a noun phrase."""


def format_keyword(option: Option) -> str:
    """Return `option` as a Python keyword: ``z_step=`` or ``z_step=0.5``."""
    return f"{option.name}={'' if option.value is None else option.value}"


class Message(str):
    """A string in Python's wording, which also holds the options that it mentions.

    String operations, f-strings and Qt signals return a plain string without the options. To extend a message, use a
    template string or `join_messages`.

    Parameters
    ----------
    *fragments : str, Template or Option
        Concatenated in order. A template may interpolate options and other messages.

    Attributes
    ----------
    tokens : tuple of str or Option
        The literal text and the options, in order.
    """

    tokens: tuple[str | Option, ...]

    def __new__(cls, *fragments: str | Template | Option) -> Self:
        tokens = tuple(token for fragment in fragments for token in _iterate_tokens(fragment))
        message = super().__new__(cls, _format_tokens(tokens, format_keyword))
        message.tokens = tokens
        return message

    def __reduce__(self) -> tuple[type[Self], tuple[str | Option, ...]]:
        return type(self), self.tokens

    @property
    def options(self) -> tuple[Option, ...]:
        """The options that the message mentions, in order."""
        return tuple(token for token in self.tokens if isinstance(token, Option))


def join_messages(fragments: Iterable[str | Option], separator: str = " ") -> Message:
    """Join like `str.join`, but preserve the options.

    Parameters
    ----------
    fragments : iterable of str or Option
        Messages, plain strings or options.
    separator : str
        Inserted between consecutive fragments.

    Returns
    -------
    Message
        Empty if there are no fragments.
    """
    separated = [token for fragment in fragments for token in (separator, fragment)]
    return Message(*separated[1:])


def format_message(message: str, format_option: OptionFormatter) -> str:
    """Return a message in the wording of one interface.

    Parameters
    ----------
    message : str
        A `Message`, or a plain string, which is returned unchanged.
    format_option : OptionFormatter
        Names each option.

    Returns
    -------
    str
        A plain string, which a second call leaves unchanged.
    """
    return _format_tokens(_iterate_tokens(message), format_option)


def format_log_record(record: logging.LogRecord, format_option: OptionFormatter) -> str:
    """Return the text of a log record in the wording of one interface.

    Parameters
    ----------
    record : logging.LogRecord
        Its message, or any of its positional arguments, may be a `Message`.
    format_option : OptionFormatter
        Names each option.

    Returns
    -------
    str
        Like `record.getMessage()`. The record is not modified, since other handlers receive it too.
    """

    def format_argument(argument: object) -> object:
        return format_message(argument, format_option) if isinstance(argument, Message) else argument

    text = str(format_argument(record.msg))
    if not record.args:
        return text
    if isinstance(record.args, tuple):
        return text % tuple(map(format_argument, record.args))
    return text % record.args


def _format_tokens(tokens: Iterable[str | Option], format_option: OptionFormatter) -> str:
    return "".join(format_option(token) if isinstance(token, Option) else token for token in tokens)


def _iterate_tokens(fragment: str | Template | Interpolation[object] | Option) -> Iterator[str | Option]:
    """Flatten nested templates and messages. Other interpolated values are formatted as in an f-string."""
    match fragment:
        case Message():
            yield from fragment.tokens
        case Template():
            for item in fragment:
                yield from _iterate_tokens(item)
        case Interpolation(value=Option() | Message() | Template() as value):
            yield from _iterate_tokens(value)
        case Interpolation():
            yield format(convert(fragment.value, fragment.conversion), fragment.format_spec)
        case _:
            yield fragment
