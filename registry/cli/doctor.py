"""batchreg doctor."""

import sys
import textwrap
from dataclasses import asdict
from typing import Any

import click

from registry.base.units import to_seconds
from registry.cli.options import backend_option, json_flag, resource_options
from registry.cli.output import show, show_json


@click.command()
@click.argument("folder", default=".")
@backend_option
@resource_options
@click.option("--timeout", metavar="DURATION", default="10m", show_default=True, help="How long to wait for the job.")
@json_flag
def doctor(folder: str, backend: str | None, resources: dict[str, Any], timeout: str, as_json: bool) -> None:
    """Check that jobs can run at this site.

    It shows the settings and the job script, tests the storage, runs one tiny job, and compares the node's Python
    and packages with this machine's. FOLDER, a path or a URL, is where you will keep registries; by default this
    one. The trial registry that it makes there is deleted afterwards. The exit code is 1 if a check fails.

    \b
    Example:
      batchreg doctor /scratch/me --backend slurm --queue debug
    """
    from registry.cli.examining import examine

    options, checks = {"backend": backend, "resources": resources}, []
    for check in examine(folder, options, to_seconds(timeout, "--timeout")):
        checks.append(check)
        if not as_json:
            show(f"{'ok    ' if check.ok else 'FAILED'}  {check.name}: {check.summary}")
            if check.details:
                show(textwrap.indent(check.details.rstrip(), " " * 10))
            sys.stdout.flush()
    if as_json:
        show_json(list(map(asdict, checks)))
    if not all(check.ok for check in checks):
        sys.exit(1)


COMMANDS = (doctor,)
