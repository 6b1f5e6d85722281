from tools import list_operators


def test_the_lists_of_imported_operators_are_current():
    assert list_operators.PAGE.read_text() == list_operators.page(), "run: python tools/list_operators.py"
