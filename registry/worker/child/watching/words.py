"""The paths that a program's words may name. What it did with each shows only afterwards."""

import glob
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from registry.worker.child.watching.hooks import Listener, Use

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_PARAMETER = re.compile(r"\$\{?(?:_batchreg_)?(\d+)\}?")
_MODULE = re.compile(r"[A-Za-z_][\w.]*")
_MOST_FOLDERS = 4


class Hints(NamedTuple):
    """Words from which a program may make up the paths of its files."""

    folders: list[str]  # those in which no other word names anything
    prefixes: list[str]  # paths that name nothing themselves


def hear_program(listener: Listener, command: Any, folder: Any) -> Hints:
    given = [os.fsdecode(each) for each in ([command] if isinstance(command, str | bytes | os.PathLike) else command)]
    is_shell = len(given) > 2 and os.path.basename(given[0]) in _SHELLS and re.fullmatch(r"-\w*c", given[1])
    words = list(_shell_words(given[2], given[3:])) if is_shell else given
    start = os.fsdecode(folder or "")
    named = (os.path.join(start, word) for word in words if word and "\0" not in word and word not in (".", ".."))
    folders = [start, *list(dict.fromkeys(filter(os.path.isdir, named)))[:_MOST_FOLDERS]]
    found: list[str] = []
    for before, word in zip([";", *words], words, strict=False):
        if before in (";", "&&", "||", "|", "(", "env", "exec", "time") and "/" not in word:
            listener.use(shutil.which(word), Use.READ)
        for path in (os.path.join(each, form) for form in _forms(before, word) for each in folders):
            if is_shell and glob.has_magic(path) and (matches := glob.glob(path)):
                listener.listed(os.fsencode(path))
                for each in matches:
                    listener.use(each, Use.EITHER)
                found += matches
            else:
                listener.use(path, Use.APPEND if before == ">>" else Use.EITHER)
                if before != "cd" and os.path.exists(path):
                    found.append(path)
    paths = set(map(os.path.abspath, found))
    around = {os.getcwd(), os.path.abspath(start), *map(os.path.dirname, paths)}
    whole = [path for path in sorted(paths) if os.path.isdir(path) and not any(_holds(path, each) for each in around)]
    with_folder = (os.path.join(start, word.partition("=")[2] or word) for word in words if "/" in word[:-1])
    return Hints(whole, [path for path in with_folder if "\0" not in path and not os.path.lexists(path)])


def _holds(folder: str, other: str) -> bool:
    return os.path.join(other, "").startswith(os.path.join(folder, ""))


def _shell_words(script: str, parameters: Sequence[str]) -> Iterator[str]:
    lexer = shlex.shlex(script.replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError:  # quotes that only a shell can follow
        words = script.split()
    for word in words:
        if not word.startswith("_batchreg_"):  # where `command` copies its parameters
            word = _PARAMETER.sub(lambda found: "".join(parameters[int(found[1]) :][:1]), word)
            yield os.path.expanduser(os.path.expandvars(word))
    yield from parameters[1:]  # a variable may have carried one


def _forms(before: str, word: str) -> Iterator[str]:
    if not word or "\0" in word or len(word) > 4096:
        return
    yield word
    if "=" in word:
        yield word.partition("=")[2]
    if before == "-m" and _MODULE.fullmatch(word):
        yield from (word.replace(".", "/") + ending for ending in (".py", "/__main__.py", "/__init__.py"))
