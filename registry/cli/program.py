"""What all commands share: how errors and warnings are printed, and the exit codes."""

import io
import os
import sys
import warnings
from typing import Any

import click

from registry.base.errors import IncompleteError, RegistryError, suggest
from registry.cli.output import say

_INTERRUPTED, _CLOSED_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE
_ORDER_OF_USE = (
    "run map submit work wait status cancel reset remove rename query export info errors log report "
    "sync clean verify copy merge doctor"
)

# The library's messages name the way out in Python.
_SPELLINGS = {
    "errors() lists": "`batchreg errors` lists",
    "submit() runs": "`batchreg submit` runs",
    "Call submit() ": "Run `batchreg submit` ",
    "reset() frees": "`batchreg reset` frees",
    "partial=True": "--partial",
    "verbatim=True": "--verbatim",
    "repair=True": "--repair",
    " (or reg.verify())": "",
    'on_change="keep"': "--on-change keep",
    'on_change="rerun"': "--on-change rerun",
    " name= ": " --name ",
    "pass shell=True": "pass --shell",
    "submit(unattended=True)": "`batchreg submit --unattended`",
}


class Program(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        warnings.showwarning = lambda message, *_, **__: say(f"Warning: {_respelled(str(message))}")
        return super().main(*args, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self.commands, key=_ORDER_OF_USE.split().index)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in self.commands and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"There is no command {args[0]!r}. {suggest(args[0], self.commands)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            _discard_output()
            ctx.exit(_CLOSED_PIPE)
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)
        except (RegistryError, OSError, TypeError, ValueError) as error:
            if sys.flags.dev_mode:  # python -X dev -m registry ...
                raise
            _discard_output()
            say(f"Error: {_message_of(error)}")
            ctx.exit(2 if isinstance(error, TypeError | ValueError) else 1)


def _message_of(error: Exception) -> str:
    if isinstance(error, IncompleteError):  # a traceback in the middle is the user's own text
        story, line_end, way_out = str(error).rpartition("\n")
        return story + line_end + _respelled(way_out)
    return _respelled(str(error))


def _respelled(message: str) -> str:
    for python, flag in _SPELLINGS.items():
        message = message.replace(python, flag)
    return message


def _discard_output() -> None:
    """What could not be written is still in the buffer, and Python would complain of it at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
