"""New jobs that look like done ones get a warning, and stay jobs of their own."""

import warnings

import pytest
from support import run_python, write_script

from registry import grid


def echo(x, rep):
    return x


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [([0, 0.5], [0.0, 0.5], r"x=0\.0.*x=0\."), ([1, 2], [True], "x=True.*x=1"), ([{"a": 1}], [{"a": 1.0}], "1.0}.*1}")],
)
def test_a_value_that_looks_like_an_old_one_is_named(reg, old, new, shown):
    reg.map(echo, grid(x=old, rep=range(2)))
    with pytest.warns(UserWarning, match=shown):
        reg.map(echo, grid(x=new, rep=range(2)))
    assert len(reg) == 2 * len(old) + 2


def test_other_values_and_the_same_ones_get_no_warning(reg):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        reg.map(echo, grid(x=[0, 0.0, {"a": 1}], rep=range(2)))
        reg.map(echo, grid(x=[0, 0.0, 0.5, {"a": 1}, {"a": 2}], rep=range(3)))


def test_a_member_of_an_enum_that_has_gained_another_is_named():
    source = """
        import enum
        from registry import Registry
        class Opt(enum.Enum):
            SGD = 1
            {}
        Registry("reg").map(str, list(Opt))
    """
    assert run_python(write_script(source.format(""))).stderr == ""
    said = run_python(write_script(source.format("ADAM = 2"))).stderr
    assert "set aside 1 row, since Opt has been edited" in said
