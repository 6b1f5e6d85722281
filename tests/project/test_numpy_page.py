from tools import list_numpy


def test_the_tables_of_supported_numpy_are_current():
    assert list_numpy.PAGE.read_text() == list_numpy.page(), "run: python tools/list_numpy.py"
