"""Saying that calls have changed a `const` or a global, which workers note in their result files."""

from registry.base.errors import warn
from registry.store.ids import IdSet
from registry.store.snapshot import Snapshot

_warned: set[tuple[str, str]] = set()  # the registry and the sentence


def changed_consts(snapshot: Snapshot, jobs: IdSet) -> list[str]:
    """A sentence for each const and global of a map that has results among these jobs."""
    changed = {
        (result_file.map, name)
        for result_file in snapshot.result_files
        if result_file.changed_consts and result_file.jobs & jobs
        for name in result_file.changed_consts
    }
    return [
        f"Calls of the map {snapshot.state.maps[number].name!r} changed the {_label(name)}, so a result may depend on "
        "which calls ran before it in the same process. Unless it is only a cache or scratch space, change a copy."
        for number, name in sorted(changed)
    ]


def _label(name: str) -> str:
    return f"const {name!r}" if name.isidentifier() else name


def warn_of_changed_consts(registry: str, snapshot: Snapshot, jobs: IdSet) -> None:
    """Once in a process, however often it waits."""
    for sentence in changed_consts(snapshot, jobs):
        if (registry, sentence) not in _warned:
            _warned.add((registry, sentence))
            warn(sentence)
