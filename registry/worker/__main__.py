"""Where a worker starts. It is run by its path, so that no `registry.py` of the user's can stand in for us."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location

if __name__ == "__main__":
    if "registry" not in sys.modules:
        package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        spec = spec_from_file_location("registry", os.path.join(package, "__init__.py"))
        assert spec and spec.loader
        sys.modules["registry"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["registry"])
    version, here = sys.argv[1], ".".join(map(str, sys.version_info[:2]))
    if version != here:
        # Before anything is imported or unpickled: under another version that can be a bare segfault.
        host = os.uname().nodename
        sys.exit(
            f"batchreg: the jobs were frozen by Python {version}, but {sys.executable} on {host} is Python {here}."
        )

    from registry.worker.start import main

    main(sys.argv[2:])
