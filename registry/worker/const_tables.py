"""The values of `const` that are a stage's queries. They are no part of the frozen code, and travel beside it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from registry.store.format.maps import Version
from registry.store.format.stages import Stage
from registry.store.storage.objects import Objects


def with_tables(version: Version, stage: Stage | None) -> Version:
    """For a submission, whose workers then need no look at the stage."""
    if not (stage and stage.taken and (const := stage.taken.const)):
        return version
    objects = [*version.code["objects"], *(name for table in const.values() for name in table.objects)]
    tables = {name: table.objects[0] for name, table in const.items() if table.objects}
    return replace(version, code=version.code | {"objects": objects, "tables": tables})


def load_tables(code: Mapping[str, Any], objects: Objects) -> dict[str, Any]:
    if "tables" not in code:
        return {}
    from registry.values.arrays import from_ipc
    from registry.values.carrying import as_table

    return {key: as_table(from_ipc(objects.get(name)), objects.get) for key, name in code["tables"].items()}
