"""`command`: a program as a function to map."""

import hashlib
import inspect
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping
from typing import Any, Literal

from registry.adapters import pipes, templates
from registry.adapters.programs import run_program, to_word
from registry.adapters.templates import JOB_FIELDS, SLOT
from registry.base.errors import RegistryError, warn
from registry.base.process import host
from registry.base.units import to_flag

_OPERATOR = re.compile(r"(?:^|\s)(\|\|?|&&|;|\d?>>?|<|2>&1)(?:\s|$)")
_QUOTED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", re.DOTALL)


def command(template: str, *, shell: bool = False, parse: Literal["json"] | None = None) -> Callable[..., Any]:
    """A function to map, which runs a program and returns what it printed.

    Each `{name}` is an argument or const, and `{}` is the only argument, called `input`. `{job_id}`, `{job_dir}` and
    `{job_seed}` are filled in too. A value is always one word, or part of one, also with `shell=True`.
    """
    if not isinstance(template, str):
        raise TypeError(f"command takes one line of text, such as 'tool --size {{n}}', not {template!r:.60}")
    if parse not in (None, "json"):
        raise ValueError(f"parse must be 'json' or None, not {parse!r}")
    made = Command(template, to_flag(shell, "shell"), parse)
    operator = _OPERATOR.search(_QUOTED.sub("x", template))
    if operator and not shell:
        warn(
            f"There is no shell here, so {made.__name__} gets {operator[1]!r} as a word. "
            "For pipes and redirection, pass shell=True. If the word is meant, put it in quotes."
        )
    return made


class Command:
    """Stored code names this class and its arguments. `digests` are those of its files when it was mapped."""

    _takes_cells_as_written = True  # for `map`: in a parameter file, `3.10` must not become `3.1`, nor `true` `True`

    def __init__(self, template: str, shell: bool, parse: str | None, digests: Mapping[str, str] | None = None) -> None:
        self._template, self._shell, self._parse = template, shell, parse
        text, self._placeholders = templates.split_placeholders(template)
        if not text.strip():
            raise ValueError("The template is empty. Name a program, as in 'tool {}'.")
        if shell:
            self._words = [shutil.which("bash") or "/bin/sh", "-c", templates.shell_script(text, self._placeholders)]
            commands = templates.shell_commands(text)
        else:
            program, *rest = templates.split_words(text)
            self._words = [os.path.expanduser(program), *rest]
            commands = [self._words]
        program = commands[0][0] if commands else ""
        is_literal = bool(re.fullmatch(r"[^\0$`*?]+" if shell else r"[^\0]+", program))
        name = os.path.basename(program)
        self.__name__ = name if is_literal and name else "command"
        self._text, self._commands = text, commands
        self._checks_pipes = shell and self._words[0].endswith("bash") and pipes.may_hide_failures(template)
        self._digests = digests or {}
        self._checked: dict[str, tuple[int, ...]] = {}  # how each of those files looked when its digest was right
        names = [placeholder.name for placeholder in self._placeholders if placeholder.name not in JOB_FIELDS]
        self._names = sorted(dict.fromkeys(names), key=lambda name: name != "input")
        if shell:
            self._check_syntax()
        if is_literal:
            self._check_installed(program)
        self._check_unchanged()

    def __reduce__(self) -> tuple[Any, ...]:
        # The files are read now, so that one edited after `command` was called is still changed code.
        paths = (path for words in self._commands for path in templates.code_paths(words))
        digests = self._digests or {path: digest for path in paths if (digest := _digest(path))}
        return Command, (self._template, self._shell, self._parse, digests)

    def __repr__(self) -> str:
        options = (", shell=True" if self._shell else "") + (f", parse={self._parse!r}" if self._parse else "")
        return f"command({self._template!r}{options})"

    @property
    def argument_names(self) -> list[str]:
        return list(self._names)

    @property
    def __signature__(self) -> inspect.Signature:
        # Other arguments are allowed: a column such as `rep` makes jobs that differ only in their seed.
        return inspect.Signature([*map(_Parameter, self._names), _Parameter("...", takes_the_rest=True)])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = dict(zip(self._names, args, strict=False), **kwargs)
        if len(values) != len(args) + len(kwargs) or not values.keys() >= set(self._names):
            raise TypeError(f"{self!r} takes one value for each of {self._names}.")
        self._check_unchanged()
        for name in {placeholder.name for placeholder in self._placeholders}.intersection(JOB_FIELDS):
            values[name] = _job_field(name)
        given = [_words_of(each, values[each.name]) for each in self._placeholders]
        words = self._words_for_shell(given) if self._shell else self._words_for_program(given)
        return run_program(self.__name__, words, as_json=self._parse == "json", checks_pipes=self._checks_pipes)

    def _words_for_shell(self, given: list[list[str]]) -> list[str]:
        """A parameter for each placeholder, then the items of the lists. A list's own parameter is START:COUNT."""
        parameters: list[str] = []
        items: list[str] = []
        for placeholder, own in zip(self._placeholders, given, strict=True):
            if placeholder.is_list:
                start = len(given) + len(items) + 1
                parameters.append(f"{start}:{len(own)}")
                items += own
            else:
                parameters.append(own[0])
        templates.check_for_arithmetic(self._text, self._placeholders, parameters + items)
        return [*self._words, self.__name__, *parameters, *items]

    def _words_for_program(self, given: list[list[str]]) -> list[str]:
        rest = iter(given)
        words: list[str] = []
        for word in self._words:
            if word == SLOT:
                words += next(rest)
            else:
                words.append(templates.fill(word, (each[0] for each in rest)))
        return words

    def _check_syntax(self) -> None:
        done = subprocess.run([self._words[0], "-n", "-c", self._words[2]], capture_output=True, check=False)
        if done.returncode:
            problem = done.stderr.decode(errors="replace").partition("\n")[0]
            raise ValueError(f"The shell can't read {self._template!r}: {problem}")

    def _check_installed(self, program: str) -> None:
        path = os.path.expanduser(program)
        if shutil.which(path):
            return
        if self._shell and "/" not in program:
            name = re.escape(program)
            defines_it = re.search(rf"{name}\s*\(\)|=\(\s*['\"]?{name}", self._template)  # a function, or an array
            lookup = [self._words[0], "-c", 'command -v -- "$0"', program]  # a built-in, a keyword or a function
            if defines_it or not subprocess.run(lookup, capture_output=True, check=False).returncode:
                return
        if os.path.isfile(path):
            way_out = "Make it executable, with chmod +x." if "/" in path else f"For the file here, write ./{program}."
        elif "/" in path:
            way_out = f"There is no such file, looking from {os.getcwd()}."
        else:
            way_out = f"It is not on the PATH. If only the workers have it, write `env {program}`."
        raise RegistryError(f"The program {program!r} can't be run on {host()}. {way_out}")

    def _check_unchanged(self) -> None:
        """A program can't be frozen as Python code is, and another one's output must not count as this one's."""
        for path, digest in self._digests.items():
            looks = _looks(path)
            if self._checked.get(path) != looks and _digest(path) != digest:
                raise RegistryError(
                    f"{path} has changed or gone since it was mapped. Put it back, or run the `map` again."
                )
            self._checked[path] = looks


class _Parameter(inspect.Parameter):
    """One whose name may be a keyword of Python, such as `lambda`."""

    def __init__(self, name: str, takes_the_rest: bool = False) -> None:
        super().__init__("_", self.VAR_KEYWORD if takes_the_rest else self.POSITIONAL_OR_KEYWORD)
        self._any_name = name

    @property
    def name(self) -> str:
        return self._any_name


def _words_of(placeholder: templates.Placeholder, value: Any) -> list[str]:
    name, part = placeholder.name, templates.PATH_PARTS[placeholder.part]
    if not placeholder.is_list:
        return [part(to_word(name, value, placeholder.format))]
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple):
        raise TypeError(f"{{{name}*}} takes a list, not {value!r:.60}. For one word, write {{{name}}}.")
    return [part(to_word(name, item, placeholder.format)) for item in items]


def _job_field(name: str) -> Any:
    from registry.worker.job import current_job

    job = current_job()
    if name == "job_seed":
        # 31 bits: R, NumPy and C's atoi refuse a longer seed, or quietly make all of them the same.
        return (int.from_bytes(os.urandom(4)) if job.seed is None else job.seed) % 2**31
    return job.id if name == "job_id" else job.dir


def _looks(path: str) -> tuple[int, ...]:
    try:
        found = os.stat(os.path.expanduser(path))
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _digest(path: str) -> str | None:
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except PermissionError:  # a program that may be run and not read
        return None
