"""Delimited text as people and spreadsheets save it."""

import csv
import io
import random
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest

from replaybank import FormatError, ReplayWarning, load
from replaybank._formats.tables import csv_file
from replaybank._formats.tables import text as table_text

HEADER = ["episode", "obs_0", "obs_1", "action", "reward", "terminated"]
ROWS = [
    [0, 0.5, 1.25, 1, 0, 0],
    [0, 1.5, -2.25, 0, 0.5, 1],
    [1, 10.5, 3.75, 2, 1234.5, 0],
    [1, 11.5, 4.25, 1, 1, 0],
    [1, 12.5, 5e-7, 0, 2, 1],
]


def written(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


CLEAN = written([HEADER, *ROWS])
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
BODY = CLEAN.partition("\n")[2]


def flags(no, yes):
    return written([HEADER, *([*row[:-1], (no, yes)[row[-1]]] for row in ROWS)])


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return load(tmp_path / "a.csv", **options).read()

    return read


def assert_clean(steps):
    assert steps.obs.tolist() == [row[1:3] for row in ROWS]
    assert steps.action.tolist() == [row[3] for row in ROWS] and steps.action.dtype == np.int64
    assert steps.reward.tolist() == [row[4] for row in ROWS]
    assert steps.terminated.tolist() == [False, True, False, False, True]
    assert not steps.truncated.any()


SAME = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "no last newline": CLEAN.rstrip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "cp1252": f"Läufe vom März\n{GERMAN}".encode("cp1252"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1234,5", "1.234,5"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "sep line": f"sep=;\n{GERMAN}",
    "pipes": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace(",", "   "),
    "savetxt": "# " + CLEAN.replace(",", " "),
    "padded": CLEAN.replace(",", " , "),
    "quoted": written([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "title": f"Reward by episode,,,,,\nSeed,3,,,,\n,,,,,\n{CLEAN}",
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,,\n\n"),
    "comments": CLEAN.replace("\n1,", "\n# next, please\n1,", 1),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "capitals": f"Episode, OBS_0 ,Obs_1,Action,REWARD,Terminated\n{BODY}",
    "spaced names": f"Episode ID,Obs 0,Obs 1,Action,Reward,Is Terminated\n{BODY}",
    "pandas index": written([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    "reversed columns": written([row[::-1] for row in [HEADER, *ROWS]]),
    "repeated header": written([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "TRUE": flags("FALSE", "TRUE"),
    "mixed truth": flags("0", "True"),
    "yes": flags("no", "Yes"),
    "wahr": flags("FALSCH", "WAHR"),
    "unicode minus": CLEAN.replace("-2", "\u22122"),
}


@pytest.mark.parametrize("kind", SAME)
@pytest.mark.parametrize("at_once", [1, 1 << 20])
def test_a_file_saved_another_way_gives_the_clean_result(read, monkeypatch, kind, at_once):
    monkeypatch.setattr(table_text, "CHUNK_CHARACTERS", at_once)
    assert_clean(read(SAME[kind]))


@pytest.mark.parametrize(
    "tail", ["Total,,,,1238,\n", "Sum,36,7,4,1238,2\n", "\nExported by Ann\nRows,5\n"]
)
@pytest.mark.parametrize("at_once", [1, 1 << 20])
def test_totals_and_notes_below_are_skipped_aloud(read, monkeypatch, tail, at_once):
    monkeypatch.setattr(table_text, "CHUNK_CHARACTERS", at_once)
    with pytest.warns(ReplayWarning, match="totals or notes"):
        assert_clean(read(CLEAN + tail))


def test_quoted_decimal_commas_between_commas_are_read_aloud(read):
    with pytest.warns(ReplayWarning, match="decimal comma"):
        assert_clean(read(written(csv.reader(io.StringIO(GERMAN), delimiter=";"))))


REFUSED = {
    "cut off": (CLEAN[:-6], "line 6 has 4 cells where 6.*cut off"),
    "extra cell": (CLEAN.replace("1234.5", "1234,5"), "line 4 has 7 cells"),
    "open quote": (CLEAN.replace(",0.5,1\n", ',0.5,"1\n'), "line 3.*not closed"),
    "typo": (CLEAN.replace("11.5", "1l.5"), "'obs' has '1l.5' in line 5"),
    "typo at the end": (CLEAN + "1,x,1,1,1,0\n", "'x' in line 7"),
    "underscore": (CLEAN.replace("11.5", "1_1"), "'1_1' in line 5"),
    "empty member": (CLEAN.replace("11.5", ""), "in line 5, where a number is missing"),
    "empty reward": (CLEAN.replace("1234.5", ""), "'reward' is empty in line 4"),
    "empty episode": (CLEAN.replace("\n1,11", "\n,11"), "'episode' is empty in line 5"),
    "odd flag": (flags(0, 2), "has 2 in line 3"),
    "thousand or one": (GERMAN.replace("1234,5", "1.234"), "'1.234' in line 4 could be"),
    "comma thousand": (CLEAN.replace("1234.5", '"1,234"'), "'1,234' in line 4 could be"),
    "no evidence": ("obs;action;reward\n1;0;1,234\n", "'1,234' in line 2 could be"),
    "millions": (GERMAN.replace("1234,5", "1.234.567"), "line 4.*drop the separators"),
    "huge integer": (f"obs,action\n{2**64},1\n", "does not fit in 64 bits"),
    "gap": (CLEAN.replace("obs_1", "obs_2"), "1 is missing"),
    "twice": (CLEAN.replace("obs_1", "obs_0"), "2 columns are named 'obs_0'"),
    "twice by pandas": ("obs,obs.1,action\n1,2,3\n", "both a value and a group"),
    "obs1 and obs2": ("obs1,obs2,acts\n1,2,3\n", "could be one vector"),
    "bad part": ("obs.a,obs.b,action\n1,2,3\n1,?,3\n", "'obs.b' has '\\?' in line 3"),
    "unknown names": ("x,y\n1,2\n", "no array is named like 'obs'.*'x', 'y'"),
    "no header": (BODY, "no header.*array\\[0:4\\]"),
    "header late": (BODY + CLEAN, "above the header in line 6"),
    "accounting": ("obs,action,reward\n1,1,(1.0)\n", "negative number or a tuple"),
    "no rows": (written([HEADER]), "no rows"),
    "white space": (" \n\n", "empty"),
    "html": ("<!DOCTYPE html>\n<p>obs, action</p>\n1,2", "neither"),
    "prose": ("The state of the art, in action.\nIt earns a reward of 3 or 4 points.\n", "neither"),
    "junk": (np.random.default_rng(0).bytes(5000), "neither"),
    "workbook": (b"\xd0\xcf\x11\xe0" + bytes(100), "save the sheet as CSV"),
    "elided": ('obs,action\n"[0. 1. ... 8. 9.]",1\n', "line 2, which was shortened"),
    "ragged": ('obs,action\n"[1,2]",1\n"[1,2,3]",1\n', r"line 3.*shape \(3,\)"),
    "commas in a list": ("obs;action\n[0,5 1,5];1\n", "commas may be decimal"),
    "deep": (f"obs,action\n[1],1\n{'[' * 10**5}1{']' * 10**5},1\n", "line 3.*nested"),
    "call": ("obs,action\nexp(1),1\n", "line 2.*not a number"),
    "wide": (f"obs,action,{'x,' * 250_000}x\n1,2\n", "limit is 250,000"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_cannot_be_read_for_sure_gets_one_line_with_its_cause(read, kind):
    content, cause = REFUSED[kind]
    with pytest.raises(FormatError, match=cause) as caught:
        read(content)
    assert "a.csv" in str(caught.value) and re.fullmatch(".{20,500}", str(caught.value))


@pytest.mark.parametrize("name", ["é", "größe", "x²", "温度"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_the_encoding_of_a_short_file_is_detected(read, name, encoding):
    name = name.encode(encoding, "ignore").decode(encoding) or "ñ"
    steps = read(f"obs,action,reward,{name},terminated\n0,0,0,7,1".encode(encoding))
    assert steps[name].tolist() == [7]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("title", ["", "é\n", "😀\n"])
def test_a_byte_order_mark_holds_despite_a_broken_character(read, encoding, title):
    assert_clean(read(f"{title}{CLEAN}# \ud83d\n".encode(encoding, "surrogatepass")))


@pytest.mark.parametrize("title", ["\0\n", "a\0b\n", "\x1b[1mrun 3\x1b[0m\n"])
def test_a_control_character_in_a_title_does_not_change_the_encoding(read, title):
    assert_clean(read(title + CLEAN))


@pytest.mark.parametrize("at_once", [1, 30, 1 << 20])
def test_lines_are_counted_through_cells_that_span_them(read, monkeypatch, at_once):
    monkeypatch.setattr(table_text, "CHUNK_CHARACTERS", at_once)
    text = "obs,action,reward,episode\n" + '"[1,\n\n 2]",0,0,1\n# remark\n' * 5
    assert read(text).obs.tolist() == [[1, 2]] * 5
    with pytest.raises(FormatError, match="'x' in line 22"):
        read(text + '"[1, 2]",x,0,1\n')


@pytest.mark.parametrize("odd", ["1.5", "-0", "nan", ".5", "1e999", "+2"])
def test_floats_are_read_to_the_last_bit(read, odd):
    bits = np.random.default_rng(0).integers(0, 2**61, 500)
    texts = [*map(repr, bits.view(np.float64).tolist()), "9007199254740993", odd]
    rows = [[0, 0, 0, text == odd, text] for text in texts]
    steps = read(written([["obs", "action", "reward", "truncated", "x"], *rows]))
    assert steps.x.tobytes() == np.array(list(map(float, texts))).tobytes()


@pytest.mark.parametrize("where", [0, 4500, 8999])
@pytest.mark.parametrize("cell", ["{}", "[0, {}]"])
def test_an_integer_beyond_64_bits_is_a_float_if_any_row_has_one(read, where, cell):
    rows = [[cell.format(1), 0, 0, 0] for _ in range(9000)]
    rows[where][0] = cell.format(10**20)
    with pytest.raises(FormatError, match=f"line {where + 2:,}, which does not fit in 64 bits"):
        read(written([["obs", "action", "reward", "episode"], *rows]))
    rows[where - 4500][0] = cell.format(0.5)
    obs = read(written([["obs", "action", "reward", "episode"], *rows])).obs.reshape(9000, -1)
    assert obs[[where, where - 4500], -1].tolist() == pytest.approx([1e20, 0.5])


CELLS = [
    *(["0", "7", "-0"], ["0.5", "2", "-0.0", "1e300"], ["True", "false"], ["1", "", "NA", "nan"]),
    *(["0,5", "1,125"], ["1.125", "0.1"], [str(2**63), "1", "0.5"], [str(2**53 + 1), "3"]),
    *(["[1, 2]", "[0.5, 3]", "[1 2]"], ["größe", "a b", "x_1", "Total"], ["#N/A", "#", "~"]),
    *(['a"b', '"', "1\n", " 1", "1\t", "1\r"], ["x_1", "1"]),
]


def random_table(choices):
    pools = [choices.choice(CELLS), choices.choice(CELLS), *[choices.choice(CELLS[:2])] * 2]
    header = ["x", "x_1", "obs_0", "obs_1", "action", "reward", "episode"]
    rows = [[*map(choices.choice, pools), 0, 1, f"run {t // 3}"] for t in range(8)]
    if choices.random() < 0.3:
        extra = [header, [], [""] * 7, ["Total", *[1] * 6], ["note"] * 7, [1] * 6, [1] * 8]
        rows.insert(choices.choice([3, 8]), choices.choice(extra))
    text = written(
        [header, *rows],
        delimiter=choices.choice(",,;\t| "),
        lineterminator=choices.choice(["\n", "\n", "\r\n", "\r"]),
        quoting=choices.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    at = choices.randrange(len(text) // 2, 3 * len(text))
    return text[:at] + choices.choice(['"', " ", "\n", ""]) + text[at + 1 :]


def test_plain_rows_give_what_the_csv_module_gives(read, monkeypatch):
    def outcome(text, split):
        monkeypatch.setattr(csv_file, "_plain_rows", split)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = {k: (v.dtype, v.shape, v.tobytes()) for k, v in read(text).items()}
            except FormatError as error:
                result = str(error)
        return result, [str(warning.message) for warning in caught]

    def counted(*arguments):
        chunks.append(plain_rows(*arguments))
        return chunks[-1]

    plain_rows, chunks, loaded = csv_file._plain_rows, [], 0
    for seed in range(120):
        monkeypatch.setattr(table_text, "CHUNK_CHARACTERS", (40, 1 << 20)[seed % 2])
        text = random_table(random.Random(seed))
        expected = outcome(text, lambda *_: None)
        assert outcome(text, counted) == expected, text
        loaded += isinstance(expected[0], dict)
    assert loaded > 40 and 50 < chunks.count(None) < len(chunks) - 50


def test_a_line_beyond_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(csv_file, "_LONGEST_LINE", 100)
    with pytest.raises(FormatError, match="line 7 is longer than the limit of 100"):
        read(CLEAN + "1" * 200)


def test_the_rest_of_the_file_settles_three_decimals(read):
    assert read(GERMAN.replace("1234,5", "1,125")).reward[2] == 1.125
    assert read(CLEAN.replace("1234.5", "1.125").replace(",", ";")).reward[2] == 1.125


@pytest.mark.parametrize("name", ["obs_{}", "obs{}", "obs.{}", "obs[{}]", "state_feature_{}"])
@pytest.mark.parametrize("first", [0, 1])
def test_numbered_columns_are_sorted_by_number(read, name, first):
    numbers = sorted(range(first, first + 12), key=str)
    header = [*map(name.format, numbers), "action_1", "action_0", "reward", "done"]
    steps = read(written([header, [*numbers, 8, 7, 0, 1]]))
    assert steps.obs.tolist() == [sorted(numbers)] and steps.action.tolist() == [[7, 8]]


def test_two_numbers_make_a_matrix_and_dots_make_groups(read):
    header = "obs.m_1_0,obs.m_1_1,obs.m_0_0,obs.m_0_1,obs.joint1,obs.joint2,act,rew,done,info/x"
    steps = read(f"{header}\n3,4,1,2,5,6,0,0,1,9\n")
    assert {name: own.tolist() for name, own in steps.obs.items()} == {
        "m": [[[1, 2], [3, 4]]],
        "joint1": [5],
        "joint2": [6],
    }
    assert steps.info["x"].tolist() == [9]


@pytest.mark.parametrize(
    "spell",
    [
        str,
        repr,
        lambda a: str(a.tolist()),
        lambda a: str(tuple(a.tolist())),
        lambda a: repr(list(a)),
        lambda a: f"tensor({a.tolist()}, device='cuda:0')",
    ],
)
@pytest.mark.parametrize("shape", [(1,), (30,), (2, 3)])
def test_an_array_in_one_cell(read, spell, shape):
    obs = (np.random.default_rng(0).integers(-80, 80, (3, *shape)) / 8).astype(np.float32)
    obs[1].flat[0] = np.nan
    rows = [[spell(own), 1, 0, 1] for own in obs]
    rows[0][-1] = rows[1][-1] = 0
    steps = read(written([["obs", "action", "reward", "done"], *rows]))
    np.testing.assert_array_equal(steps.obs, obs)


def test_a_cell_may_be_longer_than_the_csv_module_allows_by_default(read):
    before = csv.field_size_limit()
    steps = read(written([["obs", "action", "reward", "done"], [list(range(40_000)), 1, 0, 1]]))
    assert steps.obs[0].tolist() == list(range(40_000)) and csv.field_size_limit() == before


def test_a_dtype_is_settled_by_the_whole_file(read, monkeypatch):
    monkeypatch.setattr(table_text, "CHUNK_CHARACTERS", 20)
    rows = [[i, i + 1, 0, 0, 0, 2**62 + i] for i in range(50)] + [[50, 50.5, 0.5, 0, 1, 1]]
    steps = read(written([["obs", "next_obs", "action", "reward", "done", "seed"], *rows]))
    assert (steps.next_obs[-1], steps.action[-1], steps.seed[3]) == (50.5, 0.5, 2**62 + 3)


def test_extras_are_kept_renamed_or_skipped(read):
    header = "obs,action,reward,done,id,weight,note,x,x,gap,unused,q_0,q_1,v1.5 (m)"
    text = f"{header}\n0,0,0,0,7,1,hi,1,2,,,1,2,3\n1,0,0,1,8,1,ho,1,2,4,,3,4,5\n"
    with pytest.warns(ReplayWarning) as caught:
        steps = read(text)
    assert len(caught) == 5
    assert steps.file_id.tolist() == [7, 8] and steps.q.tolist() == [[1, 2], [3, 4]]
    np.testing.assert_array_equal(steps.gap, [np.nan, 4])
    assert not {"note", "x", "unused"} & set(steps)
    assert set(read(text, fields=["q"])) - set(read(text, fields=[])) == {"q"}


def test_columns_names_vectors_members_and_slices(read):
    text = "s0,s1,s2,u,r,over\n1,2,3,4,5,1\n"
    steps = read(text, columns={"obs": "s[0:2]", "action": "u", "reward": "r", "done": "over"})
    assert (steps.obs.tolist(), steps.reward[0]) == ([[1, 2]], 5)
    steps = read(text, columns={"obs": "s", "action": "s2", "reward": "r", "done": "over"})
    assert (steps.obs.tolist(), steps.action[0]) == ([[1, 2, 3]], 3)


@pytest.mark.parametrize("text", [BODY, BODY.replace(",", " "), f"0,1,2,3,4,5\n{BODY}"])
def test_a_file_without_names_is_read_by_position(read, text):
    places = {"episode": "0", "obs": "1:3", "action": "3", "reward": "4", "terminated": "-1"}
    assert_clean(read(text, columns={ours: f"array[{at}]" for ours, at in places.items()}))


def test_a_bad_first_row_without_names_is_not_taken_for_a_title(read):
    with pytest.raises(FormatError, match="'x' in line 1"):
        read(BODY.replace("0.5", "x", 1), columns={"obs": "array[1:3]", "action": "array[3]"})


def test_text_tables_need_no_pyarrow(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    code = "import sys; sys.modules['pyarrow'] = None; import replaybank as rb; rb.load('a.csv')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("listed", [["x", "speed"], "x,speed"])
def test_columns_of_any_names_make_a_vector(read, listed):
    own_names = CLEAN.replace("obs_0", "x").replace("obs_1", "speed")
    assert read(own_names, columns={"obs": listed}) == read(CLEAN)


@pytest.mark.parametrize("name", ["trunc", "Truncation", "time_out", "TimeLimit.truncated"])
def test_timeouts_beside_done_are_truncations_and_may_be_empty(read, name):
    text = f"obs,action,reward,done,{name}\n0,0,0,0,\n1,0,1,1,\n2,0,0,1,True\n"
    steps = read(text, columns={"truncated": name} if "." in name else None)
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])


@pytest.mark.parametrize("episodes", [None, [1, 0], [1]])
def test_a_reward_that_is_not_finite_is_named_by_its_line(read, episodes):
    with pytest.raises(FormatError, match="finite, but is inf in line 4;"):
        read(CLEAN.replace("1234.5", "inf"), episodes=episodes)


def test_a_line_of_unusual_white_space_is_empty(read):
    assert read(CLEAN + "\x1f\n\u2003\n") == read(CLEAN)
