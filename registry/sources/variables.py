"""Environment variables as sources. Only a salted digest of a value is ever stored."""

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Mapping

from registry.base import secrets
from registry.base.errors import RegistryError
from registry.sources.places import Ignored

LABEL = "variable "

# Those of schedulers, shells and thread pools, which differ between two runs of one script.
_OF_THE_PLACE = re.compile(
    r"(SLURMD?|SRUN|SBATCH|SGE|PBS|LSB|LSF|_CONDOR|PMIX?|OMPI|BATCHREG|SSH|XDG|DBUS|LC|TERM|TMUX|CONDA|LMOD|KMP|OMP)_.*"
    r"|JOB_(ID|NAME|SCRIPT)|NSLOTS|NHOSTS|NQUEUES|NCPUS|PE|PE_HOSTFILE|QUEUE|RESTARTED|REQNAME|REQUEST|ENVIRONMENT"
    r"|HOME|USER|LOGNAME|SHELL|SHLVL|HOST|HOSTNAME|PWD|OLDPWD|PATH|TERM|TMUX|TMP|TEMP|TMPDIR|DISPLAY|LANG|COLUMNS|LINES"
    r"|MAIL|PS1|STY|_|VIRTUAL_ENV|PYTHONPATH|LD_LIBRARY_PATH|KRB5CCNAME|PYTEST_CURRENT_TEST"
    r"|\w+_THREADS|LOKY_MAX_CPU_COUNT|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)

mentioned: set[str] = set()  # the names that any code which this process has frozen may read


def is_source(name: str) -> bool:
    return not _OF_THE_PLACE.fullmatch(name) and not secrets.is_secret(name, os.environ.get(name, ""))


def digest_now(name: str) -> str:
    """Empty if it is not set."""
    value = os.environ.get(name)
    return "" if value is None else _digest(name, secrets.conceal(value))


@functools.lru_cache(maxsize=256)
def _digest(name: str, value: str) -> str:
    # The name is the salt, so that two registries can be compared when they are merged. Guessing is made slow.
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), os.fsencode(f"batchreg {name}"), 2000).hex()[:16]


def labels_of(names: Iterable[str]) -> dict[str, str]:
    return {LABEL + name: digest_now(name) for name in names if name in os.environ and is_source(name)}


def check_values(sources: Mapping[str, str] | None, ignored: Iterable[str], who: str) -> None:
    """Raises unless this process has the values that a version was mapped with."""
    for label, digest in (sources or {}).items():
        name = label.removeprefix(LABEL)
        if name != label and digest_now(name) != digest and not Ignored(ignored).has_variable(name):
            has = "has another value" if name in os.environ else "does not have it"
            raise RegistryError(
                f"The jobs read the variable {name}, and {who} {has}. Set it as it was for `map`, or run the `map` "
                f'again. If it does not matter to the results, map with ignore=["${name}"].'
            )
