"""No message of ours acts on a terminal."""

import pytest

from registry import IncompleteError

RED = "\x1b[41m"


def label(x):
    return {"n": f"{RED}red"}


def use(n):
    return n


@pytest.mark.filterwarnings("ignore")
def test_the_reason_that_blocks_a_stage_is_escaped(reg):
    stage = reg.map(use, reg.map(label, [1]).select("n::INT AS n"))
    with pytest.raises(IncompleteError) as caught:
        stage.submit(workers=1, unattended=False).reduce()
    assert "\\x1b[41mred" in str(caught.value)
    assert RED not in str(caught.value)


class Unstorable:
    def __reduce__(self):
        raise TypeError(f"{RED}no")


def test_a_built_in_error_of_ours_is_escaped(reg):
    with pytest.raises(TypeError, match=r"can't be stored: \\x1b\[41mno"):
        reg.map(use, [Unstorable()])
