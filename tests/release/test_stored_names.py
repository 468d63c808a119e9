"""What stored data needs of other libraries, though they don't promise it."""

import inspect

import pytest
from cloudpickle import cloudpickle

from registry.values.pandas_rows import fingerprint


@pytest.mark.parametrize(
    ("name", "count"), [("_make_skeleton_class", 6), ("_make_skeleton_enum", 7), ("_class_setstate", 2)]
)
def test_cloudpickle_has_the_loaders_that_frozen_classes_call(name, count):
    inspect.signature(getattr(cloudpickle, name)).bind(*range(count))


def test_the_digest_of_an_object_in_a_group_stays():
    assert fingerprint({"a": [1, 2.5], "b": {"x", "y"}}) == b"18885b039a2987671b3f4e3772296f50"
