"""The leaderboard on known matrices."""

import numpy as np
import pytest

import safety_sb3 as s3

ROCK_PAPER_SCISSORS = [[0.5, 0, 1], [1, 0.5, 0], [0, 1, 0.5]]


def board_of(matrix, **settings):
    """Player i of each side enters at step i. Every control beats the idle disturbance."""
    board = s3.Leaderboard(**settings)
    for i in range(len(matrix)):
        board.admit(i, i, i, lambda ctrl, dstb: 1.0 if dstb is None else matrix[ctrl][dstb])
    return board


def test_rock_paper_scissors_gives_thirds():
    board = board_of(ROCK_PAPER_SCISSORS, opponent_sampling="nash")
    np.testing.assert_array_equal(board.board, np.c_[ROCK_PAPER_SCISSORS, np.ones(3)])
    ctrl, dstb, value = board.nash()
    np.testing.assert_allclose([ctrl, dstb, board.opponent_weights()], 1 / 3)
    assert value == pytest.approx(0.5)
    # Scissors against scissors: either side gains a half by playing rock.
    assert board.nash_gap == 1


def test_a_two_by_two_game_against_its_closed_form():
    (a, b), (c, d) = matrix = [[0.9, 0.2], [0.4, 0.7]]
    ctrl, dstb, value = board_of(matrix).nash()
    assert [ctrl[0], dstb[0], value] == pytest.approx(np.array([d - c, d - b, a * d - b * c]) / (a - b - c + d))


def test_a_saddle_point_has_no_gap():
    board = board_of([[0.9, 0.2], [0.8, 0.6]])
    assert board.nash_gap == 0
    np.testing.assert_allclose(board.nash()[:2], [[0, 1], [0, 1]], atol=1e-9)


@pytest.mark.parametrize("rationality", [0, 2, 5000])
def test_softmax_weights(rationality):
    weights = board_of([[1, 1], [0.9, 0.4]], softmax_rationality=rationality).opponent_weights()
    assert weights[1] == pytest.approx(1 / (1 + np.exp(-rationality * 0.5)))


def test_the_weakest_of_each_side_is_evicted():
    matrix = [[0.6, 0.9, 0.5], [0.1, 1.0, 0.9], [0.7, 0.8, 0.55]]
    board = board_of(matrix, save_top_k_ctrl=2, save_top_k_dstb=2)
    assert (board.ctrl_steps, board.dstb_steps, board.ranking()) == ([0, 2], [0, 2], ["2", "0"])
    assert board.board.tolist() == [[0.6, 0.5, 1], [0.7, 0.55, 1]]


def test_a_weak_newcomer_is_not_admitted():
    board = board_of([[0.9, 1.0], [0.2, 0.3]], save_top_k_ctrl=1, save_top_k_dstb=1)
    assert (board.ctrl_steps, board.dstb_steps) == ([0], [0])


def test_the_table_and_the_heat_map(tmp_path):
    board = board_of([[0.2, 0.1], [0.9, 0.8]])
    assert [line.split() for line in str(board).splitlines()[1:]] == [
        ["1", "0.900", "0.800", "1.000", "0.800", "0.900"],
        ["0", "0.200", "0.100", "1.000", "0.100", "0.433"],
    ]
    figure = board.plot(tmp_path / "board.png")
    assert figure.axes[0].images[0].get_array().tolist() == [[0.9, 0.8, 1], [0.2, 0.1, 1]]
    assert (tmp_path / "board.png").read_bytes().startswith(b"\x89PNG")


def test_an_empty_board_says_so():
    for question in (s3.Leaderboard().nash, s3.Leaderboard().plot, s3.Leaderboard().opponent_weights):
        with pytest.raises(s3.ContractError, match="The league has no"):
            question()
