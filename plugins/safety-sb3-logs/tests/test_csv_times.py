"""CSV files with a time column, and with other programs' columns."""

import numpy as np
import pytest
from typer.testing import CliRunner

import safety_sb3 as s3
import safety_sb3_logs as logs
from safety_sb3.cli import app

pytestmark = pytest.mark.filterwarnings("error")
CLOCKS = {
    "time": lambda k: f"{k / 30:.2f}",
    "Time (s)": lambda k: f"{12 + k / 20:.3f}".replace(".", ","),
    "t": lambda k: k * 5,
    "step": str,
    "Timestamp": lambda k: 1_800_000_000 * 10**9 + k * 10**7,
    "datetime": lambda k: f"2026-01-31T12:00:{k:02}.5Z",
    "Zeit": lambda k: f"31.01.2026 23:59:{57 + k}" if k < 3 else f"01.02.2026 00:00:{k - 3:02}",
    "stamp": lambda k: f"1/2/2026 12:59:{57 + k} PM" if k < 3 else f"1/2/2026 1:00:{k - 3:02} PM",
}


def table(tmp_path, steps, name="time", clock=None):
    """Each of `steps` is an episode and a step, and the observation is ten times the one plus the other."""
    clock = clock or CLOCKS[name]
    rows = [
        f"{e};{clock(k)};{10 * e + k};{'' if k == 7 else k};0{clock(0)[2] if name == 'Time (s)' else '.'}5"
        for e, k in steps
    ]
    (path := tmp_path / "log.csv").write_text("\n".join([f"episode;{name};obs_0;action_0;g", *rows]))
    return path


def episodes(log):
    return [rows.tolist() for rows in np.split(log.obs[:, 0], np.flatnonzero(log.is_last)[:-1] + 1)]


STEPS, WHOLE = [(e, k) for e in (0, 1) for k in range(8)], [[*range(8)], [*range(10, 18)]]


@pytest.mark.parametrize("name", CLOCKS)
@pytest.mark.parametrize("steps", [STEPS, STEPS[::-1], STEPS[7::-1] + STEPS[:7:-1], STEPS[:4] + STEPS[3:]])
def test_newest_first_or_with_a_row_twice_it_reads_as_the_clean_one(tmp_path, name, steps):
    log = logs.read_log(path := table(tmp_path, steps, name))
    assert (episodes(log), log.action[:7, 0].tolist()) == (WHOLE, [*range(7)])
    logs.add_to_log(path, log)
    assert episodes(logs.read_log(path)) == WHOLE * 2


@pytest.mark.parametrize("name", CLOCKS)
def test_a_lost_row_ends_an_episode(tmp_path, name):
    with pytest.warns(UserWarning, match="row 6, .*a new episode begins"):
        log = logs.read_log(table(tmp_path, STEPS[:4] + STEPS[5:], name))
    assert episodes(log) == [[0, 1, 2, 3], [5, 6, 7], WHOLE[1]]


def test_a_coarse_clock_still_gives_the_order_and_a_temperature_does_not(tmp_path):
    assert episodes(logs.read_log(table(tmp_path, STEPS[::-1], "time", lambda k: k // 3))) == WHOLE
    assert episodes(logs.read_log(table(tmp_path, STEPS, "T", lambda k: 500 - k**3))) == WHOLE


def test_an_order_that_cannot_be_told_is_refused(tmp_path):
    with pytest.raises(s3.ContractError, match="row 6, column time: time turns round"):
        logs.read_log(table(tmp_path, STEPS[:4] + STEPS[:8]))
    with pytest.raises(s3.ContractError, match="no time"):
        logs.read_log(table(tmp_path, STEPS, "time", lambda k: "noon"))


EUROC = "#timestamp [ns], p_RS_R_x [m], p_RS_R_y [m], v_RS_R_x [m s^-1]\n" + "".join(
    f"{1403636580838555648 + i * 5_000_000 + i % 2 * 256},{i},{-1 if i == 6 else 1},{i / 10}\n" for i in range(12)
)
PX4 = "timestamp,x,q[0],q[1],ref_lat\n" + "".join(f"{31_000_000 + i * 10_000},{i},1,{-i},nan\n" for i in range(6))


def test_euroc_with_its_own_names(tmp_path):
    (path := tmp_path / "data.csv").write_text(EUROC)
    with pytest.raises(s3.ContractError, match=r"which has #timestamp \[ns\], p_RS_R_x \[m\].*--obs NAME"):
        logs.read_log(path)
    named = {"obs": ["P_RS_R_Y", "p_RS_R_x [m]"], "action": "v_RS_R_x"}
    assert logs.read_log(path, **named, g="p_RS_R_y").obs[:, 1].tolist() == [*range(12)]
    for g in ("p_RS_R_y", lambda obs: obs[:, 0]):
        log = logs.read_log(path, **named, g=g, rate=50)
        assert (log.obs[:, 1].tolist(), log.action[:2, 0].tolist(), log.g.tolist()) == ([0, 4, 8], [0, 0.4], [1, 1, -1])
    with pytest.raises(s3.ContractError, match="no column p_z in row 1, which has"):
        logs.read_log(path, **named, g="p_z")


def test_px4_through_the_command(tmp_path):
    (path := tmp_path / "px4.csv").write_text(PX4)
    command = f"logs convert {path} --obs x --action q[1] --g q[0] --rate 50 --out {tmp_path / 'a.npz'}".split()
    assert "Pass time_unit" in CliRunner().invoke(app, command).output
    assert CliRunner().invoke(app, [*command, "--time-unit", "us"]).exit_code == 0
    log = logs.read_log(tmp_path / "a.npz")
    assert (log.obs[:, 0].tolist(), log.action[:2, 0].tolist(), log.names) == ([0, 2, 4], [0, -2], ("x", "q[1]"))
    with pytest.raises(s3.ContractError, match="row 2, column ref_lat: the value is missing"):
        logs.read_log(path, obs="ref_lat", action="x", g="x")


def test_own_names_as_a_spreadsheet_saves_them(tmp_path):
    text = "Rig 3\n\nRun;Uhr;Weg, vorn;Kraft\n;s;m;N\nb;0,1;2,5;\nb;0;1,5;7\na;0,1;4;\na;0;3;8\nTotal;;11;15\n"
    (path := tmp_path / "rig.csv").write_text(text)
    log = logs.read_log(path, obs="weg, vorn", action="Kraft", g=lambda obs: 3 - obs, episode="run", time="uhr")
    assert (episodes(log), log.g.tolist()) == ([[3, 4], [1.5, 2.5]], [0, -1, 1.5, 0.5])
