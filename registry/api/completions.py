"""Results one by one, as they come."""

from collections.abc import Iterator
from typing import Any

from registry.api.answers import _RAISE, Answers
from registry.query import failures
from registry.store.ids import IdSet


class Completions(Answers):
    def as_completed(self, default: Any = _RAISE) -> Iterator[tuple[dict[str, Any], Any]]:
        """Yield `(arguments, value)` once for each job, as results reach the disk. This unpickles what was pickled.

        At the end, jobs that are not done raise IncompleteError, unless `default` is given to stand for their values.
        """
        from registry.query.completed import with_arguments

        if default is _RAISE:
            self._require_judged("default=")
        files, given = self._store.files, IdSet()
        for observation in self._follow(self._ids):
            snapshot = observation.snapshot
            self._before_answer(snapshot)
            fresh = (snapshot.done & self._among(snapshot)) - given
            given |= fresh
            yield from with_arguments(files, snapshot, fresh, default)
        self._check_known(snapshot)
        if rest := self._among(snapshot) - given:
            if default is _RAISE:
                instead = "default= gives a value in their place"
                raise failures.incomplete(files, snapshot, self._among(snapshot), instead)
            yield from with_arguments(files, snapshot, rest, default)
