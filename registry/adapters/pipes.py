"""Failures that a pipe hides: bash gives `zcat damaged.gz | wc -l` the exit code of `wc`.

Setting `pipefail` would fail `yes | head` and a `grep` that finds nothing, and would change what `if a | b` does. So
bash runs the template as it is written, and notes the exit codes of its pipes in a file.
"""

import re
import shlex
import signal
from collections.abc import Sequence

_PIPE = re.compile(r"(?<!\|)\|(?!\|)")
_READER_HAD_ENOUGH = 128 + signal.SIGPIPE
_FOUND_NOTHING = 1  # of grep, cmp and diff; an error with that code says what it is

# Notes a pipe whose last code is 0 while another is not. It leaves `$_` as it was.
_LOOK = """_batchreg_codes=${PIPESTATUS[*]} _batchreg_last=$_
case $_batchreg_codes in *[1-9]*" 0") echo "$_batchreg_codes" >>"$_batchreg_notes";; esac
if [[ ${_batchreg_depth-} != "$BASH_SUBSHELL" ]]; then _batchreg_depth=$BASH_SUBSHELL; trap "$_batchreg_look" EXIT; fi
: "$_batchreg_last"
"""
# With -T, functions and subshells inherit these two traps. The one for its end, each subshell must set for itself.
_TRAPS = 'set -T; trap "$_batchreg_look" DEBUG RETURN'


def may_hide_failures(template: str) -> bool:
    """One that looks at its pipes' codes itself is left to do that."""
    return bool(_PIPE.search(template)) and "pipefail" not in template and "PIPESTATUS" not in template


def noting_codes(words: Sequence[str], path: str) -> list[str]:
    """The words of `bash -c`, with a look at the last pipe before each command and when a function or shell ends."""
    bash, flag, script, *parameters = words
    # On one line, so that bash's messages give the template's line numbers; and kept out of what `set -x` shows.
    look = "{ " + "; ".join(_LOOK.splitlines()) + "; } 2>/dev/null"
    variables = f"_batchreg_notes={shlex.quote(path)} _batchreg_look={shlex.quote(look)}"
    return [bash, flag, f"{variables}; {_TRAPS}; {script}", *parameters]


def first_failure(noted: bytes, *, has_complained: bool) -> int:
    """Its exit code, or 0."""
    harmless = (0, _READER_HAD_ENOUGH) if has_complained else (0, _READER_HAD_ENOUGH, _FOUND_NOTHING)
    return next((code for code in map(int, noted.split()) if code not in harmless), 0)
