import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.generated import examples
from wf_airflow.plugin.layout import lay_out

pairs = st.lists(st.integers(0, 12), min_size=2, max_size=2, unique=True).map(sorted).map(tuple)


@examples(100)
@given(st.lists(pairs, min_size=1, unique=True))
@pytest.mark.slow
def test_no_two_vertices_share_a_cell_and_each_leg_goes_one_column_to_the_right(edges):
    cells, routes = lay_out(tuple(edges))
    assert len(set(cells.values())) == len(cells)
    for edge in edges:
        assert (routes[edge][0], routes[edge][-1]) == edge
        assert {cells[b][0] - cells[a][0] for a, b in itertools.pairwise(routes[edge])} == {1}


def test_edges_that_need_not_cross_do_not():
    cells, _ = lay_out(((0, 1), (0, 2), (2, 3), (1, 4), (3, 5), (4, 5)))
    assert (cells[1][1] < cells[2][1]) == (cells[4][1] < cells[3][1])
