import csv
import os
import zipfile

import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies as st
from typer.testing import CliRunner

import safety_sb3 as s3
import safety_sb3_logs as logs
from safety_sb3.cli import app
from safety_sb3_logs import csv_file
from safety_sb3_logs.files import LogFile

CLEAN = """\
episode,obs_x,obs_v,action_0,g,l
0,0.5,1.234,-1,0.5,-0.25
0,0.55,1234.5,0.75,0.45,-0.2
0,1.1,-2e-3,,-0.1,0
7,-0.3,0,1,0.7,0.125
7,-0.25,0.05,,0.75,0.5
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
LOG = logs.Log(
    [0, 0, 0, 7, 7],
    [[0.5, 1.234], [0.55, 1234.5], [1.1, -0.002], [-0.3, 0], [-0.25, 0.05]],
    [-1, 0.75, 9, 1, 9],
    [0.5, 0.45, -0.1, 0.7, 0.75],
    [-0.25, -0.2, 0, 0.125, 0.5],
    ("obs_x", "obs_v", "action_0"),
)
SAVED = {
    "clean": CLEAN,
    "german": GERMAN,
    "grouped": GERMAN.replace("1234,5", "1.234,5"),
    "spaced groups": GERMAN.replace("1234,5", "1\u202f234,5").replace("-", "\u2212"),
    "quoted": "".join('"' + line.replace(";", '","') + '"\n' for line in GERMAN.splitlines()),
    "quoted groups": CLEAN.replace("1234.5", '"1,234.5"'),
    "title": "Prüfstand 3; run of 5.1.\n\n" + GERMAN,
    "hint": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("\n", "\n,,,,,\n\n"),
    "case and spaces": CLEAN.upper().replace(",", " , "),
    "bom": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": "Größe in °\r\n" + GERMAN.replace("\n", "\r\n"),
    "unicode minus": CLEAN.replace("-", "\u2212"),
    "full width": CLEAN.replace("0.55", "\uff10\uff0e\uff15\uff15"),
    "trailing minus": CLEAN.replace("-0.25", "0.25-"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "units": CLEAN.replace(",l\n", ",l\n,m,m/s,-,m,m\n"),
    "total": CLEAN + "Total,1.6,1235.782,0.75,2.3,0.175\n",
    "other names": CLEAN.replace("obs_x,obs_v,action_0,g,l", "obs.x,obs/v,action[0],g_x,l_x"),
    "trailing separators": CLEAN.replace("\n", ",\n").replace("l,", "l"),
    "notes on some rows": CLEAN.replace(",l\n", ",l,note\n").replace("0.125", "0.125,wet"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "other columns": "".join(f"note {i},{line},\n" for i, line in enumerate(CLEAN.splitlines())),
    "ignored last action": CLEAN.replace(",,", ",n/a,"),
    "episodes as floats": CLEAN.replace("\n7,", "\n7.0,"),
}


def written(tmp_path, content):
    (path := tmp_path / "my log.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def assert_same(log, other):
    np.testing.assert_equal(log.columns(), other.columns())
    np.testing.assert_array_equal(log.is_last, other.is_last)


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_as_spreadsheets_save_it_reads_as_the_clean_one_and_is_added_to_in_kind(tmp_path, form):
    path = written(tmp_path, SAVED[form])
    before = path.read_bytes()
    assert_same(logs.read_log(path), LOG)
    logs.add_to_log(path, LOG)
    assert path.read_bytes().startswith(before)
    assert_same(whole := logs.read_log(path), LOG.merged(LOG))
    assert whole.episode[whole.is_last].tolist() == [0, 7, 8, 9]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("0.45", ""), "row 3, column g: the value is missing"),
        ("title\n\n" + CLEAN.replace("0.75,0.45", ",0.45"), "row 5, column action_0: the value is missing"),
        (CLEAN.replace("\n7,-0.3", "\n,-0.3"), "row 5, column episode: the value is missing"),
        (CLEAN.replace(",0.125", ""), "row 5, column l: the value is missing"),
        (CLEAN.replace("0.55", "1e999"), "row 3, column obs_x"),
        *(
            (CLEAN.replace("0.55", bad), "row 3, column obs_x: .* is not a number")
            for bad in ("nan", "#N/A", "1_0", "5%", "10²x2")
        ),
        (CLEAN.replace("1234.5", '"1,234"'), "row 3, column obs_v: '1,234' is ambiguous"),
        (GERMAN.replace("1234,5", "1.234"), "row 3, column obs_v: '1.234' is ambiguous"),
        ("episode;obs_0;action_0;g\n0;1,234;1;2\n0;2;;2", "row 2, column obs_0: '1,234' is ambiguous"),
        (GERMAN.replace("0,45", "0.45"), "row 3, column g: '0.45' has a decimal point"),
        (CLEAN.replace("0.55", "0,55"), "row 3, column 7: there are more cells"),
        ('episode,obs_0,action_0,g,note\n0,1,1,1,"stuck\n0,2,,-1,\n', "row 2, column 5: a quote runs on"),
        ("episode,obs_0,action_0,g,time\n0,1,1,1,10\n0,2,-0.3,11", "row 3: .*moved left"),
        ("episode,obs_0,action_0,g,time\n0,1,1,1,7\n0,2,-0.07,7.05\n0,3,,1,7.1", "row 3: .*moved left"),
        ("episode,obs_0,g,action_0,note\n0,1,1,1,a\n0,2,1,1,b\n1,1,1,1,c\n1,-0.07,7,d", "row 5: .*moved left"),
        (
            CLEAN.replace("\n", ",,\n").replace("0.55", "0,55").replace("0.2,,", "0.2,"),
            "row 3, column 7: there are more",
        ),
        ("episode,obs_0,action_0,g,note\n0,1,5,1,2,\n0,2,5,1,3,", "row 2, column 6: there are more cells"),
        (CLEAN.replace("0.55", "(0.55)"), "row 3, column obs_x: .*brackets"),
        (CLEAN.replace("0.55", "0.55 m"), "row 3, column obs_x: .*has a unit"),
        (("Größe\n" + CLEAN).encode("cp1252"), "is not utf-8 text .at byte 2.*--encoding cp1252"),
        (CLEAN.encode("utf-16"), "is not utf-8 text.*--encoding utf-16"),
        (CLEAN.encode("utf-16-le"), "UTF-16"),
        pytest.param("episode,action,g" + ",obs_1" * 70_000, "more than 20,000 columns", id="wide"),
        pytest.param(
            "episode,action,g" + "".join(f",obs_{i}" for i in range(9000)) + "\n1" * 9000, "lack most", id="sparse"
        ),
        (CLEAN + "0,1,1,1,1,1", "row 7, column episode: episode 0 came before"),
        (CLEAN.replace(",g,", ",margin,"), "no column g in row 1"),
        (CLEAN.replace(",l\n", ",G\n"), "the column g appears 2 times"),
        (CLEAN.partition("\n")[2], "has no header"),
        (CLEAN.partition("\n")[0], "no rows"),
        ("", "has no header"),
        (b"PK\x03\x04", "Save it as CSV"),
    ],
)
def test_a_gap_or_an_ambiguous_value_is_named_with_its_row_and_column(tmp_path, content, message):
    with pytest.raises(s3.ContractError, match=message):
        logs.read_log(written(tmp_path, content))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_named_encoding_is_read_and_kept(tmp_path, encoding):
    before = (path := written(tmp_path, SAVED["windows"].encode(encoding))).read_bytes()
    logs.add_to_log(path, LOG, encoding=encoding)
    assert path.read_bytes().startswith(before)
    assert_same(logs.read_log(path, encoding=encoding), LOG.merged(LOG))
    assert "4 episodes" in CliRunner().invoke(app, ["logs", "inspect", str(path), "--encoding", encoding]).stdout
    with pytest.raises(s3.ContractError, match="is no encoding"):
        logs.read_log(path, encoding="ansi-ish")


@pytest.mark.parametrize("separator", [",", " "])
def test_what_numpy_writes_is_read_and_added_to(tmp_path, separator):
    table, header = np.column_stack([LOG.episode, *LOG.columns().values()]), separator.join(["episode", *LOG.columns()])
    np.savetxt(path := tmp_path / "log.txt", table, delimiter=separator, header=f"a test\n{header}", footer="the end")
    logs.add_to_log(path, LOG)
    assert_same(whole := logs.read_log(path), LOG.merged(LOG))
    assert whole.episode[whole.is_last].tolist() == [0, 7, 8, 9]


def test_columns_as_pandas_numbers_them_are_read_and_a_near_miss_is_pointed_out(tmp_path):
    path = written(tmp_path, "episode,obs,obs.1,observation_2,action,g,l,l_x\n0,1,2,3,4,5,6,7")
    with pytest.warns(UserWarning, match="observation_2, l_x are ignored"):
        log = logs.read_log(path)
    assert (log.obs.tolist(), log.l.tolist()) == ([[1, 2]], [6])


def test_a_column_that_no_row_reaches_is_refused(tmp_path):
    with pytest.raises(s3.ContractError, match="column note: no row reaches"):
        logs.read_log(written(tmp_path, CLEAN.replace(",l\n", ",l,note\n")))


AWKWARD = ["g", "l", "episode", "x,y", "=1+1", "@a", "-x", "a;=b", "obs_1", "obs_0", "action", "obs:x", "obs_X", "g[0]"]
texts = st.sampled_from([*AWKWARD, "", " ", "#", "7", "07", "'7", "Total", '"', "%41", "a\nb"]) | st.text(max_size=6)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(texts, min_size=4, max_size=4), st.lists(texts, min_size=3, max_size=3, unique=True), st.booleans())
def test_any_names_and_labels_read_back_and_stay_text(tmp_path_factory, names, labels, is_npz):
    assume(not (is_npz and "\0" in "".join(names + labels)))
    episode = np.array(labels, object)[[0, 0, 1, 2, 2]]
    log = logs.Log(episode, LOG.obs, LOG.obs + 1, LOG.g, LOG.l, tuple(names))
    logs.add_to_log(path := tmp_path_factory.mktemp("log") / ("log.npz" if is_npz else "log.csv"), log)
    read = logs.read_log(path)
    assert (read.names, read.episode.tolist(), len(read.columns())) == (log.names, episode.tolist(), 6)
    assert_same(read, log)
    for separator in () if is_npz else ",;\t":
        header, *rows = csv.reader(path.read_text("utf-8").splitlines(), delimiter=separator)
        assert not [cell for cell in header + [row[0] for row in rows] if cell.startswith(tuple("=+-@"))]
    logs.add_to_log(path, log)
    assert_same(logs.read_log(path), log.merged(log))


def test_adding_keeps_the_files_permissions(tmp_path):
    (path := written(tmp_path, CLEAN)).chmod(0o600)
    logs.add_to_log(path, LOG)
    assert path.stat().st_mode & 0o777 == 0o600


def test_collect_parses_the_file_once_unless_it_changes_meanwhile(tmp_path, monkeypatch):
    path, parsed, read = written(tmp_path, "episode,obs_0,obs_1,action_0,g\n0,1,1,,1\n"), [], csv_file.read
    monkeypatch.setattr(csv_file, "read", lambda *given: parsed.append(1) or read(*given))
    CliRunner().invoke(app, ["logs", "collect", "safety_sb3/DoubleIntegrator-v0", "--steps", "5", "--out", str(path)])
    assert len(parsed) == 1
    file = LogFile(path, None, "utf-8")
    logs.add_to_log(path, log := file.read())
    assert file.add(log).n_transitions == 15


def test_named_columns_are_merged_by_name():
    swapped = logs.Log(LOG.episode, LOG.obs[:, ::-1], LOG.action, LOG.g, LOG.l, ("obs_v", "obs_x", "action_0"))
    assert_same(LOG.merged(swapped), LOG.merged(LOG))
    with pytest.raises(s3.ContractError, match="separate files"):
        LOG.merged(logs.Log(LOG.episode, LOG.obs, LOG.action, LOG.g, LOG.l, ("obs_a", "obs_b", "action_0")))


def test_nothing_is_added_behind_an_open_quote(tmp_path):
    path = written(tmp_path, text := 'episode,obs_0,action_0,g,note\n0,1,1,1,\n0,2,,1,"stuck\n')
    with pytest.raises(s3.ContractError, match="quote"):
        logs.add_to_log(path, logs.read_log(path))
    assert path.read_text() == text


def test_an_empty_column_l_means_no_target(tmp_path):
    assert logs.read_log(written(tmp_path, "episode,obs_0,action_0,g,l\n0,1,1,1,\n0,2,,1,")).l is None


def test_naming_the_decimal_mark_settles_it(tmp_path):
    path = written(tmp_path, "episode;obs_10;obs_2;action_0;g\n0;1,234;5;1;2\n0;2;5;;2")
    assert [logs.read_log(path, mark).obs[0].tolist() for mark in ",."] == [[5, 1.234], [5, 1234]]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=4, max_size=4),
    st.sampled_from([".csv", ".npz"]),
)
def test_every_digit_is_kept(tmp_path_factory, numbers, suffix):
    log = logs.Log(["a b", "a b", "c,d", "c,d"], numbers, numbers, numbers)
    logs.add_to_log(path := tmp_path_factory.mktemp("log") / f"log{suffix}", log)
    whole = logs.add_to_log(path, log)
    assert_same(logs.read_log(path), whole)
    assert (whole.n_episodes, whole.g.tolist()) == (4, numbers * 2)


def test_an_npz_keeps_its_other_arrays_and_a_refused_merge_keeps_the_file(tmp_path):
    np.savez(
        path := tmp_path / "log.npz", episode=[1, 1], obs=[[0, 1], [2, 3]], action=[1, 0], g=[1, 1], l=[0, 0], dt=0.1
    )
    assert logs.add_to_log(path, LOG).n_episodes == 3
    assert np.load(path)["dt"] == 0.1
    before = path.read_bytes()
    with pytest.raises(s3.ContractError, match="separate files"):
        logs.add_to_log(path, logs.Log(LOG.episode, LOG.obs, LOG.action, LOG.g))
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"g": [1, np.nan]}, "row 2, column g"),
        ({"g": [1]}, "each of 2 rows"),
        ({"g": np.array([1, None])}, "plain arrays"),
        ({}, "no array g"),
        ({"g": [1, 1], "format_version": 2}, "Upgrade"),
    ],
)
def test_a_bad_npz_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "log.npz", episode=[0, 0], obs=[1, 2], action=[1, 1], **arrays)
    with pytest.raises(s3.ContractError, match=message):
        logs.read_log(tmp_path / "log.npz")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    os.truncate(path := written(tmp_path, CLEAN), 10**11)
    with zipfile.ZipFile(tmp_path / "log.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("g.npy", bytes(100_000_001))
    for file in (path, tmp_path / "log.npz"):
        with pytest.raises(s3.ContractError, match="the limit is 100 MB"):
            logs.read_log(file)
    path.unlink()


def test_inspect_prints_the_same_and_its_notes_apart(tmp_path):
    clean, windows = (
        CliRunner().invoke(app, ["logs", "inspect", str(written(tmp_path, SAVED[form]))])
        for form in ("clean", "windows")
    )
    assert (clean.stdout, clean.stderr) == (windows.stdout, "")
    assert clean.stdout.startswith("2 episodes (1 with g < 0), 5 rows, 3 transitions")
    assert clean.stdout.splitlines()[3].split() == ["obs_v", "-0.002", "1234.5"]
    assert all(word in windows.stderr for word in ("row 2", "semicolons", "decimal commas"))
