import pytest
import tables
from target import Target

PAGE = (
    "# A\n\n| x | y |\n|---|---|\n| a | 1 |\n| b | 2 |\n\n## B\n\nWords.\n\n## C\n\n| z |\n|---|\n"
)


def test_only_the_measured_table_changes():
    replaced = tables.replace(PAGE, "A", tables.table(["x", "y"], [["c", 4], ["a", 3]]))
    assert replaced == PAGE.replace("| a | 1 |\n| b | 2 |", "| c | 4 |\n| a | 3 |")


def test_a_table_is_not_taken_from_the_next_section():
    assert tables.replace(PAGE, "C", "| new |").endswith("Words.\n\n## C\n\n| new |\n")
    with pytest.raises(ValueError, match="no table under the heading 'B'"):
        tables.replace(PAGE, "B", "| new |")


@pytest.mark.parametrize(
    ("bound", "verdicts"),
    [
        ("at most", [True, True, False]),
        ("at least", [False, True, True]),
        ("over", [False, False, True]),
    ],
)
def test_verdicts_are_not_rounded(bound, verdicts):
    assert [Target("", value, bound, 1).is_met() for value in (0.9999, 1, 1.0001)] == verdicts
