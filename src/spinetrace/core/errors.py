"""The exception for invalid input, which every interface shows without a traceback."""

from string.templatelib import Template
from typing import Any

from spinetrace.core.messages import Message, Option


class InputError(ValueError):
    """Invalid input. The message states the cause and the remedy in one or two lines.

    Parameters
    ----------
    message : str or Template
        To mention an option, use a template string with an `Option` in the position of a noun:
        ``t"Give it with {Option('z_step')}."`` Each interface substitutes its own name for the option.

    Attributes
    ----------
    message : Message
        The text with its options. Use it in place of ``str(error)`` to embed the error in another message.
    """

    def __init__(self, message: str | Template) -> None:
        self.message = Message(message)
        super().__init__(str(self.message))

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls `__init__` with `args`, which fails for a subclass with other parameters.
        return _restore_error, (type(self), self.args), vars(self)

    @property
    def options(self) -> tuple[Option, ...]:
        """The options that the message mentions, in order, each with its `name` and `value`."""
        return self.message.options


def get_error_message(error: BaseException) -> str:
    """Return the message of any exception, with its options if it is an `InputError`."""
    return error.message if isinstance(error, InputError) else str(error)


def _restore_error(error_type: type[InputError], args: tuple[Any, ...]) -> InputError:
    return error_type.__new__(error_type, *args)
