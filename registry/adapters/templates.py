"""A command's template: its placeholders, its words, and the programs that it names."""

import os
import re
import shlex
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

SLOT = "\0"  # stands for a placeholder while the text is taken apart, as no command can hold it
JOB_FIELDS = ("job_id", "job_dir", "job_seed")

_BRACES = "For a brace that is no placeholder, write {{ or }}."
_SHELL = re.compile(r"(ba|da|k|z)?sh")
_INTERPRETER = re.compile(rf"{_SHELL.pattern}|python[\d.]*|pypy3?|Rscript|perl|ruby|node|julia|php|lua|java")
_LAUNCHER = re.compile(r"env|nice|ionice|nohup|time|timeout|stdbuf|taskset|numactl|srun|mpirun|mpiexec")
_BEFORE_A_PROGRAM = re.compile(r"\w+=.*|if|then|elif|else|while|until|do|!|\{|time|exec|nice|nohup", re.DOTALL)
_REDIRECTION = re.compile(r"&?[<>]+[&|]?")

# The parts of a shell line, by what opens each: what closes it, and what to call it if it may hold no placeholder.
_PARTS = {
    "$((": ("))", "arithmetic"),
    "((": ("))", "arithmetic"),
    "$[": ("]", "arithmetic"),
    "${": ("}", "a ${...}"),
    "$(": (")", ""),
    "(": (")", ""),
    "$'": ("'", "quotes"),
    "'": ("'", "quotes"),
    '"': ('"', "quotes"),
    "`": ("`", "backticks"),
}
_HERE_DOCUMENT = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()])+)""")
# Where bash evaluates a word as arithmetic, and so would run a $(...) in it.
_HIDDEN_ARITHMETIC = re.compile(
    r"\[\[(?:(?!\]\]).)*?(\0\S*\s+-(eq|ne|[lg][te])\s|\s-(eq|ne|[lg][te]|v)\s+\S*\0)"
    r"|\w\[[^\]\s]*\0[^\]\s]*\]\+?=|(^|[;&|(\n])\s*let\s[^;&|\n]*\0",
    re.DOTALL,
)
# Anything that may evaluate a variable as arithmetic.
_ARITHMETIC = re.compile(
    r"\(\(|\$\[|\w\[|\[\[.*\s-(eq|ne|[lg][te]|v)\s|\blet\s|\$\{\w+:[^-=?+]|\b(declare|typeset|local)\s+-\w*i", re.DOTALL
)
_FOR_DIGITS = ("inside arithmetic", "inside a ${...}")
_DIGITS_ADVICE = "For arithmetic, write a whole number as {n:d}, as in $(( {n:d} + 1 ))."

_NAMED_PARTS: dict[str, Callable[[str], str]] = {
    "name": lambda path: PurePath(path).name,
    "stem": lambda path: PurePath(path).stem,
    "suffix": lambda path: PurePath(path).suffix,
    "parent": lambda path: str(PurePath(path).parent),
}
_GNU_PARTS: dict[str, Callable[[str], str]] = {
    ".": lambda path: os.path.splitext(path)[0],
    "/": _NAMED_PARTS["name"],
    "//": lambda path: os.path.dirname(path.rstrip("/") or path) or ".",
    "/.": _NAMED_PARTS["stem"],
}
PATH_PARTS = {"": str, **_NAMED_PARTS, **_GNU_PARTS}


@dataclass(frozen=True)
class Placeholder:
    name: str
    format: str
    part: str = ""  # of a path: a key of PATH_PARTS
    is_list: bool = False  # each item is a word

    @property
    def is_digits(self) -> bool:
        return self.format == "d"


def split_placeholders(template: str) -> tuple[str, list[Placeholder]]:
    """The text with a SLOT for each placeholder, and those in order."""
    if SLOT in template:
        raise ValueError("A command can't hold a NUL character.")
    try:
        pieces = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"The template {template!r} can't be read: {error}. {_BRACES}") from None
    text, placeholders = "", []
    for literal, name, spec, conversion in pieces:
        text += literal
        if name is None:
            continue
        written, is_list = name, name.endswith("*")
        if written in _GNU_PARTS:
            name, dot, part = "", "", written
        else:
            name, dot, part = written.removesuffix("*").partition(".")
        if (
            conversion
            or "{" in (spec or "")
            or (name and not name.isidentifier())
            or (dot and part not in _NAMED_PARTS)
        ):
            raise ValueError(
                f"{{{written}}} in {template!r} is no placeholder such as {{}}, {{path}}, {{path.stem}} or {{files*}}. "
                + _BRACES
            )
        if name.lower().startswith("job_") and name not in JOB_FIELDS:
            raise ValueError(f"There is no {{{name}}}. A job has {{job_id}}, {{job_dir}} and {{job_seed}}.")
        text += SLOT
        placeholders.append(Placeholder(name or "input", spec or "", part, is_list))
    for placeholder, found in zip(placeholders, re.finditer(SLOT, text), strict=True):
        before, after = text[: found.start()][-1:], text[found.end() :][:1]
        if placeholder.is_list and (before.strip() or after.strip(" \t\n;|&)<>")):
            raise ValueError(
                f"{{{placeholder.name}*}} makes a word of each item, so it must stand alone, between spaces."
            )
    return text, placeholders


def split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ValueError(f"The template can't be split into words: {error}.") from None


def shell_script(text: str, placeholders: Sequence[Placeholder]) -> str:
    """A script that takes each placeholder's value as a positional parameter, so that no value is ever read as code."""
    places = list(_places(text))
    for placeholder, place in zip(placeholders, places, strict=True):
        if place and not (placeholder.is_digits and place in _FOR_DIGITS):
            raise ValueError(
                f"With shell=True, the placeholder {{{placeholder.name}}} can't stand {place}: its value would not "
                "stay one word. It is quoted for you, so write it bare, or first give it to a variable, as in "
                f"""v={{{placeholder.name}}}; echo "got $v". {_DIGITS_ADVICE} {_BRACES}"""
            )
    with_digits = fill(text, ("0" if each.is_digits else SLOT for each in placeholders))
    if _HIDDEN_ARITHMETIC.search(with_digits):
        raise ValueError(
            "With shell=True, a placeholder can't stand in arithmetic, where bash would run its value as code. "
            f"That includes `let`, an array's index and comparing numbers in [[ ]]. {_DIGITS_ADVICE}"
        )
    # Copied at once, because a function, `shift` and `set --` each change what $1 means.
    copies, uses = "", []
    for number, (placeholder, place) in enumerate(zip(placeholders, places, strict=True), 1):
        variable = f"_batchreg_{number}"
        if placeholder.is_list:  # its parameter says where among the others its items are, as START:COUNT
            copies += f'{variable}=("${{@:${{{number}%:*}}:${{{number}#*:}}}}"); '
            uses.append(f'"${{{variable}[@]}}"')
        else:
            copies += f'{variable}="${{{number}}}"; '
            uses.append(f"${{{variable}}}" if place else f'"${{{variable}}}"')
    return copies + fill(text, iter(uses))


def check_for_arithmetic(text: str, placeholders: Sequence[Placeholder], words: Sequence[str]) -> None:
    """A variable can carry any value into arithmetic, where bash runs a command in what looks like an array's index."""
    if not _ARITHMETIC.search(text):
        return
    for placeholder, word in zip(placeholders, words, strict=False):
        if placeholder.is_digits and not word:
            raise TypeError(f"{{{placeholder.name}:d}} is None, and arithmetic needs a whole number.")
    joined = "".join(words)
    index = re.search(r"\w\[", joined)
    if index and re.search(r"\$[({]|`", joined[index.end() :]):
        raise ValueError(
            f"The shell's arithmetic could run {joined[index.start() :]!r:.60} as code, so it was not started. "
            "If that value is meant, take the arithmetic out of the template."
        )


def fill(text: str, values: Iterator[str]) -> str:
    first, *rest = text.split(SLOT)
    return first + "".join(next(values) + piece for piece in rest)


def shell_commands(text: str) -> list[list[str]]:
    """The words of each simple command in a shell line, from its program on. It is a best effort."""
    lexer = shlex.shlex(text.replace("\\\n", ""), posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if _REDIRECTION.fullmatch(word):
                lexer.get_token()
                if len(commands[-1]) == 1 and commands[-1][0].isdigit():  # the 2 of `exec 2>&1` is no program
                    commands[-1].clear()
            elif word and not word.strip(lexer.punctuation_chars):
                commands.append([])
            elif commands[-1] or not _BEFORE_A_PROGRAM.fullmatch(word):
                commands[-1].append(word)
    except ValueError:  # quoting that only the shell understands
        pass
    return [words for words in commands if words and not words[0].startswith("#")]


def code_paths(words: Sequence[str]) -> list[str]:
    """The files of one command's code: the program, what a launcher starts, and the script of an interpreter."""
    program, *rest = words
    name = os.path.basename(program)
    paths = [program] if "/" in program and SLOT not in program else []
    if _LAUNCHER.fullmatch(name):
        start = next((at for at, word in enumerate(rest) if _is_program(word)), None)
        if start is not None:
            paths += code_paths(rest[start:])
    elif _INTERPRETER.fullmatch(name):
        inline = ("-c",) if _SHELL.fullmatch(name) else ("-c", "-e", "-m")  # what follows these is no script
        for word in rest:
            if word in inline or (SLOT in word and not word.startswith("-")):
                break
            if _is_file(word):
                paths.append(word)
                break
    return paths


def _is_file(word: str) -> bool:
    return SLOT not in word and os.path.isfile(os.path.expanduser(word))


def _is_program(word: str) -> bool:
    if "/" in word:
        return _is_file(word) and os.access(os.path.expanduser(word), os.X_OK)
    return bool(_INTERPRETER.fullmatch(word))


def _places(text: str) -> Iterator[str]:
    """For each SLOT of a shell line: where it stands if it may not stand there, and otherwise ""."""
    open_parts: list[str] = []
    documents: list[re.Match[str]] = []  # those that begin on the next line
    at = 0
    while at < len(text):
        inner = open_parts[-1] if open_parts else ""
        closer = _PARTS[inner][0] if inner else None
        is_plain = inner in ("", "$(", "(")
        opener = next((opener for opener in _openers(inner) if text.startswith(opener, at)), None)
        end = at + 1
        if text[at] == SLOT:
            names = [_PARTS[part][1] for part in open_parts if _PARTS[part][1]]
            yield f"inside {names[-1]}" if names else ""
        elif text[at] == "\\" and inner != "'":
            end = at + 2
            yield from ["after a backslash"] * text.count(SLOT, at, end)
        elif text.startswith("$" + SLOT, at) and is_plain:
            end = at + 2
            yield "after a $"
        elif closer and text.startswith(closer, at):
            open_parts.pop()
            end = at + len(closer)
        elif opener:
            open_parts.append(opener)
            end = at + len(opener)
        elif is_plain and text.startswith("<<<", at):
            end = at + 3
        elif is_plain and (document := _HERE_DOCUMENT.match(text, at)):
            documents.append(document)
            end = document.end()
            yield from ["in a here-document"] * text.count(SLOT, at, end)
        elif is_plain and text[at] == "\n" and documents:
            while documents:
                end = _end_of_document(text, end, documents.pop(0))
            yield from ["in a here-document"] * text.count(SLOT, at, end)
        elif is_plain and text[at] == "#" and (at == 0 or text[at - 1] in " \t\n;&|("):
            end = (text + "\n").index("\n", at)
            yield from ["in a comment"] * text.count(SLOT, at, end)
        at = end


def _openers(inner: str) -> list[str]:
    """What opens a part inside this one."""
    if inner in ("'", "$'", "`"):
        return []
    if inner == '"':
        return ["$((", "$[", "${", "$(", "`"]
    return list(_PARTS)


def _end_of_document(text: str, start: int, document: re.Match[str]) -> int:
    last_line = ("\t*" if document[1] else "") + re.escape(re.sub(r"""['"\\]""", "", document[2]))
    found = re.compile(f"^{last_line}(\n|\\Z)", re.MULTILINE).search(text, start)
    return found.end() if found else len(text)
