"""Models on disk: .npz arrays and tables of outcomes."""

import csv
import itertools
import os
import stat
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import sparse

import softdp
from softdp import MDP, problems

DATA = Path(__file__).parents[1] / "data"
CLEAN = (DATA / "machine.csv").read_text()
HEADER = "state,action,next_state,probability,reward\n"
CRAAM = "idstatefrom,idaction,idoutcome,idstateto,probability,reward\n"
AWKWARD = ["=1+1", "007", "NA", "1-2", "TRUE", "MAR1", "'q", "a,b", 'say "hi"', "é€", "@x", "1e3"]


def dense(batch=(), dtype=np.float64, discount=0.9, **options):
    rng = np.random.default_rng(0)
    rows = rng.dirichlet(np.ones(3), (*batch, 3, 2))
    rows *= 1 - np.asarray(options.get("exit_prob", 0.0))[..., None]
    return MDP(rows.astype(dtype), rng.normal(size=(3, 2)).astype(dtype), discount, **options)


def ragged(**options):
    rows = sparse.lil_array(sparse.eye_array(300, k=1))
    rows[-1] = 1 / 300
    mdp = softdp.from_arrays([rows.tocsr()], np.arange(300.0), 0.9, layout="ass", **options)
    assert type(mdp.transitions).__name__ == "Ragged"
    return mdp


def everything():
    return dense(
        action_mask=[[1, 0], [1, 1], [1, 1]],
        terminal=[0, 0, 1],
        exit_prob=np.array([[0.25, 0], [1, 0.5], [0, 0]]),
        action_weights=[0.25, 3.0],
        initial=[0.2, 0.8, 0],
        horizon=4,
        final_value=[1.0, 2, 3],
        state_names=AWKWARD[:3],
        action_names=["a", "é"],
    )


def assert_same(a, b):
    """Equal but for the rounding of one more rescaling of the rows."""
    assert (repr(a), a.state_names, a.action_names) == (repr(b), b.state_names, b.action_names)
    names = "transitions rewards discount terminal exit_prob action_weights initial final_value"
    for name in names.split():
        for x, y in zip(*(jax.tree.leaves(getattr(m, name)) for m in (a, b)), strict=True):
            x, y = np.broadcast_arrays(np.asarray(x, float), np.asarray(y, float))
            np.testing.assert_allclose(x, y, rtol=16 * np.finfo(a.dtype).eps, err_msg=name)


def read(folder, text, encoding="utf-8"):
    (folder / "model.csv").write_bytes(text.encode(encoding))
    return softdp.load(folder / "model.csv", 0.9)


def with_column(title, *filled):
    """The clean table with one more column, of which only the first cells are filled."""
    rows = itertools.zip_longest(CLEAN.splitlines(), (title, *filled), fillvalue="")
    return "".join(f"{line},{cell}\n" for line, cell in rows)


@pytest.mark.parametrize(
    "make",
    [
        dense,
        everything,
        ragged,
        problems.gridworld,
        lambda: dense((2, 1), discount=[0.5, 0.9, 1.0], terminal=np.eye(3)),
        lambda: ragged(terminal=np.eye(2, 300)),
        lambda: softdp.stack([ragged(), ragged()]),
        lambda: dense(dtype=np.float32),
    ],
)
def test_npz_round_trip(tmp_path, make, precision):
    softdp.save(tmp_path / "m.npz", mdp := make())
    assert_same(softdp.load(tmp_path / "m.npz"), mdp)


@pytest.mark.parametrize("discount", [0.1, 0.9999, 1 - 1e-9])
def test_npz_keeps_the_exact_complement(tmp_path, float32, discount):
    softdp.save(tmp_path / "m.npz", dense(discount=discount))
    assert softdp.load(tmp_path / "m.npz")._arrays.one_minus_discount == np.float32(1 - discount)
    assert softdp.load(tmp_path / "m.npz", 0.5)._arrays.one_minus_discount == 0.5


def test_version_1_opens():
    assert_same(softdp.load(DATA / "model_v1.npz"), everything())


PLAIN = {"transitions": np.eye(2)[None].repeat(2, 0), "rewards": [[1, 0], [0, 2]], "discount": 0.9}


def test_version_2_opens():
    mdp = softdp.load(DATA / "model_v2.npz")
    assert mdp.horizon == 2 and mdp.terminal_value.tolist() == [0, 5]
    assert mdp.rewards.values[:, 0].tolist() == [[1, 2], [3, 4]]
    assert mdp.discount.values.tolist() == [0.5, 0.75]
    assert mdp.transitions[0].tolist() == [[0.25, 0.75], [1, 0]]


def test_plain_npz(tmp_path):
    np.savez(tmp_path / "m.npz", **PLAIN, terminal=[False, True], horizon=3)
    assert_same(softdp.load(tmp_path / "m.npz"), MDP(**PLAIN, terminal=[False, True], horizon=3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"softdp_model": 4}, "upgrade"),
        ({"terminals": [0, 1]}, "unknown arrays"),
        ({"rewards": None}, "no rewards"),
        ({"transitions": np.ones((2, 2, 2))}, "sums to 2"),
        ({"rewards": np.array([{}], object)}, "allow_pickle"),
        ({"complement": 0.5}, "complement"),
        ({"state_names": "ab"}, "strings"),
    ],
)
def test_bad_npz(tmp_path, change, message):
    np.savez(tmp_path / "m.npz", **{k: x for k, x in (PLAIN | change).items() if x is not None})
    with pytest.raises(ValueError, match=message):
        softdp.load(tmp_path / "m.npz")


def test_damaged_npz(tmp_path):
    softdp.save(path := tmp_path / "m.npz", ragged())
    arrays = dict(np.load(path))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match="damaged"):
        softdp.load(path)
    arrays["overflow_next_states"][0, 0] = 300
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=r"overflow_next_states\[0, 0\] is 300"):
        softdp.load(path)


def test_save_refusals(tmp_path):
    with pytest.raises(ValueError, match="Operator"):
        softdp.save(tmp_path / "m.npz", problems.savings(3, 2, structured=True))
    with pytest.raises(ValueError, match="cannot hold"):
        softdp.save(tmp_path / "m.csv", everything())
    with pytest.raises(ValueError, match="must end in"):
        softdp.save(tmp_path / "m", dense())
    assert not os.listdir(tmp_path)


def test_save_loses_nothing(tmp_path, monkeypatch):
    (path := tmp_path / "m.npz").write_text("mine")
    with pytest.raises(FileExistsError):
        softdp.save(path, dense())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(np, "savez_compressed", lambda file, **_: file.write(b"half") / 0)
        softdp.save(path, dense(), overwrite=True)
    assert path.read_text() == "mine" and os.listdir(tmp_path) == ["m.npz"]
    softdp.save(path, dense(), overwrite=True)
    assert_same(softdp.load(path), dense())


def test_table():
    mdp = softdp.load(DATA / "machine.csv", 0.9)
    assert mdp.state_names == ("good", "worn", "broken")
    assert mdp.action_names == ("run", "service", "replace", "scrap")
    worn = (3 + 0.45 * 3) / 0.55  # run, run, scrap
    good = (10 + 0.225 * -12.5) / (1 - 0.675 - 0.225 * 0.9)  # run, service
    assert -12.5 + 0.9 * good > worn
    np.testing.assert_allclose(softdp.solve(mdp).value, [good, -12.5 + 0.9 * good, 3])
    with pytest.raises(ValueError, match="no discount"):
        softdp.load(DATA / "machine.csv")


SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SEMICOLONS.replace("\n", "\r\n;;;;;\r\n").replace("false", "FALSE"),
        "sep=;\n" + SEMICOLONS.replace("1500", "1.500"),
        'My "model\n\n' + CLEAN.replace("next_state", "Next State").replace("reward", "REWARD"),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        CLEAN.replace(",", " , ").replace("\n", ",,\n").replace("false", ""),
        CLEAN.replace("0.75", "3/4").replace("0.25", "25%").replace("-1500", '"−1,500"'),
        CLEAN.replace("scrap,broken", "scrap,"),
        *(CLEAN.replace("scrap,broken", f"scrap,{none}") for none in ("NA", "-", "#N/A", "null")),
        "".join(f'"{line}"\n' for line in CLEAN.splitlines()),
        "".join(f'"{line}";;\r\n' for line in CLEAN.replace("run", '""run""').splitlines()),
        CLEAN.replace("worn,service", "worn\u200b,ser\u00advice").replace("-2.5", "\u200e-2.5"),
        CLEAN.replace("good,run,good", "go\u200dod,\ufeffrun\u00a0,good") + "\u200b\n",
        "# a comment\n" + CLEAN,
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert_same(read(tmp_path, text), read(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "row 1: the header lacks"),
        (HEADER, "no rows"),
        (CLEAN.replace("reward", "cost"), "row 1: the header lacks reward"),
        (CLEAN.replace("done", "dnoe"), "row 1: name the column 'dnoe' done"),
        (CLEAN.replace("done", "State"), "two state columns"),
        ("title\n\n" + CLEAN.replace("0.25", "0.2"), "rows 4, 5: .* 'run' in state 'good' sum to"),
        (CLEAN.replace("-2.5", "#REF!"), "row 4: reward is '#REF!'"),
        (CLEAN.replace("true", "maybe"), "row 9: done is 'maybe'"),
        (CLEAN.replace("run,worn,0.25", "run,Worn,0.25"), "row 3: next_state is 'Worn'"),
        (CLEAN.replace("good,service", '"good,service'), "quotation mark .* row 4"),
        (CLEAN.replace("good,run,worn", "Good,run,worn"), r"'Good' \(row 3\) .* letter case"),
        (CLEAN.replace("good,run,worn", "good,RUN,worn"), r"'RUN' \(row 3\) .* letter case"),
        (CLEAN.replace("good,run,worn", "good,rnu,worn"), r"'rnu' \(row 3\) .* spelling"),
        (CLEAN.replace("worn,service", "Worn,service"), r"'Worn' \(row 7\) .* letter case"),
        (CLEAN.replace("run,worn,0.25", "run,wron,0.25"), r"row 3: .* 'worn' \(row 5\)"),
        (CLEAN.replace("run,broken", "run,brokn"), "row 6: next_state is 'brokn'"),
        (CLEAN.replace("worn,service", "wonrn,service"), "no row leads to 'wonrn'"),
        (HEADER + "good,run,worn,1,0\nworn,fix,good,1,0\nwonrn,wait,worn,1,0", "leads to 'wonrn'"),
        (HEADER + "wonrn,a,worn,1,0\nworn,b,end,1,0\nend,a,end,1,0\nend,b,end,1,0", "'wonrn'"),
        (CRAAM + "0,0,0,0,1,1\n0,0,1,0,1,2", "'idoutcome' numbers several models"),
        (CRAAM.replace("idoutcome", "run") + "0,0,0,0,1,1\n0,0,1,0,1,2", "'run' numbers several"),
        *(
            (with_column(title, "1"), f"row 1: the column '{title}' looks like a part")
            for title in ("terminal", "Start state", "cost", "action_weights", "beta")
        ),
        (with_column("terminated", "0"), "two done columns"),
        (with_column("discount", "1", "1", "0"), "row 4: discount is '0'; row 2 has '1'"),
        (with_column("gamma", "95"), "row 2: discount is '95'"),
        (with_column("initial", "0.5", "0.25"), "row 3: initial is '0.25'"),
        (with_column("initial", "0.5"), "initial sums to 0.5"),
        (CLEAN + "# checked", "row 10 .* a comment"),
        (CLEAN + "# a, b, c, d, e, f, g", "row 10 .* a comment"),
        (CLEAN.replace("worn,service", "#worn,service"), "row 7 .* a comment"),
        (CLEAN + "Total,,,6,-1486,", "row 10 .* a totals row"),
        (CLEAN + ",,,6,-1486,", "row 10 .* a totals row"),
        (CLEAN + CLEAN, "row 10 .* a second header"),
        (CLEAN + "Source: the workshop", "row 10 .* a note"),
        (CLEAN.replace("state,action", '"state,action"'), "row 1: quotation marks join state"),
        (CLEAN.replace("worn,service", "worn\0,service"), "row 7 holds a NUL"),
        (HEADER + "\n,a,s,1,0", "row 3: state is empty"),
        (HEADER + "s,a,s,1,2,5", "row 2: cell 6 is '5'"),
        (HEADER + "1,a,1.0,1,0", "row 2: next_state is '1.0'"),
        (HEADER + "s,a,s,1", "row 2: reward is empty"),
        (HEADER + "s,a,s,-1,0\ns,a,s,2,0", "row 2: probability is '-1'"),
        (HEADER + 's,a,s,1,"1,234"', "row 2: .* thousands or decimals"),
        (HEADER.replace(",", ";") + "s;a;s;1;1.234", "row 2: .* thousands or decimals"),
        (SEMICOLONS.replace("-2,5", "-2.5"), "row 4 has a decimal point"),
    ],
)
def test_bad_tables_name_the_row(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "header",
    [
        "idstatefrom,idaction,idstateto,probability,reward",
        "from,action,to,prob,reward",
        "Source,Action,Target,Chance,Payoff",
        "s,a,s',p,r",
        "state,action,state',p,reward",
    ],
)
def test_other_headers(tmp_path, header):
    rows = "0,0,1,1,2\n1,0,0,1,3"
    assert_same(read(tmp_path, f"{header}\n{rows}"), read(tmp_path, HEADER + rows))


def test_a_synonym_gives_way_and_one_model_needs_no_number(tmp_path):
    with pytest.warns(UserWarning, match="'source' is ignored"):
        assert_same(read(tmp_path, with_column("source", "a book")), read(tmp_path, CLEAN))
    assert read(tmp_path, CRAAM + "0,0,0,0,1,4").rewards.tolist() == [[4]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("initial", ["", "1"])
def test_a_start_state_may_resemble_another(tmp_path, order, initial):
    rows = [f"picked,pack,packed,1,0,{initial}", "packed,ship,packed,1,1,"][::order]
    mdp = read(tmp_path, HEADER.replace("\n", ",initial\n") + "\n".join(rows))
    assert mdp.state_names == ("picked", "packed")[::order]


def test_other_encodings_are_named(tmp_path):
    with pytest.raises(ValueError, match="row 2 is not UTF-8"):
        read(tmp_path, HEADER + "é,a,é,1,0", "cp1252")


def test_a_state_without_rows_is_terminal_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"'2' \(row 2\)"):
        mdp = read(tmp_path, HEADER + "10,a,2,1,5")
    assert mdp.state_names == ("2", "10") and mdp.terminal.tolist() == [True, False]


@pytest.mark.parametrize(
    "names",
    [
        "worn won",
        "last lost",
        "hold sold",
        "s100 s101",
        "stateA stateB",
        "xoxo xxxo xooo",
        "HHTH HTTH",
    ],
)
def test_a_terminal_state_may_resemble_another(tmp_path, names):
    rows = [f"{a},go,{b},1,1\n" for a, b in itertools.pairwise(names.split())]
    with pytest.warns(UserWarning, match="taken as terminal"):
        mdp = read(tmp_path, HEADER + "".join(rows))
    assert mdp.terminal.tolist() == [False] * len(rows) + [True]


def test_optional_columns(tmp_path):
    mdp = read(tmp_path, with_column("Initial", "1/4", "", "25%", "0.75"))
    assert mdp.initial.tolist() == [0.25, 0.75, 0]
    assert read(tmp_path, with_column("Gamma", "", "0.5")).discount == 0.9
    assert softdp.load(tmp_path / "model.csv").discount == 0.5
    clean = read(tmp_path, CLEAN)
    assert_same(read(tmp_path, CLEAN.replace("done", "is_done")), clean)
    assert_same(read(tmp_path, with_column("initial")), clean)
    with pytest.warns(UserWarning, match="'visits' is ignored"):
        assert_same(read(tmp_path, with_column("visits", "12")), clean)


@pytest.mark.parametrize("actions", ["cba", "012"])
@pytest.mark.parametrize("discount", [1e-9, 0.9, 1 - 1e-9, 1.0])
def test_a_table_keeps_the_whole_model(tmp_path, precision, actions, discount):
    """The first state lacks the first action, and every state lacks the second."""
    mask, rows = [[0, 0, 1], [1, 0, 1]], np.full((2, 3, 2), 0.5)
    names = {"state_names": ["x y", "x\u00a0y"], "action_names": actions}
    mdp = MDP(rows, np.ones((2, 3)), discount, action_mask=mask, initial=[0.25, 0.75], **names)
    softdp.save(tmp_path / "m.csv", mdp)
    with pytest.warns(UserWarning, match="taken as different"):
        back = softdp.load(tmp_path / "m.csv")
    assert (back.state_names, back.action_names) == (mdp.state_names, mdp.action_names)
    for name in ("rewards", "initial", "discount", "one_minus_discount"):
        np.testing.assert_array_equal(getattr(back._arrays, name), getattr(mdp._arrays, name))


def test_a_table_does_not_make_a_state_terminal(tmp_path):
    """The state is worth α log 2, and a terminal one 0."""
    mdp = MDP(np.zeros((1, 2, 1)), np.zeros((1, 2)), 0.9, exit_prob=np.ones((1, 2)))
    with pytest.raises(ValueError, match="from a terminal one"):
        softdp.save(tmp_path / "m.csv", mdp)


def test_names_that_look_alike_give_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"'service' \(row 4\) and 'Service' \(row 7\)"):
        read(tmp_path, CLEAN.replace("worn,service", "worn,Service"))


def test_names_survive_and_stay_text(tmp_path):
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        file.write(HEADER)
        csv.writer(file).writerows([name, name, AWKWARD[0], 1, 2] for name in AWKWARD)
    mdp = softdp.load(tmp_path / "in.csv", 0.9)
    assert mdp.state_names == mdp.action_names == tuple(AWKWARD)
    softdp.save(tmp_path / "out.csv", mdp)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        written = [row["state"] for row in csv.DictReader(file)]
    assert written[:6] == ["'=1+1", "'007", "NA", "'1-2", "'TRUE", "'MAR1"]
    assert_same(softdp.load(tmp_path / "out.csv", 0.9), mdp)


@pytest.mark.parametrize("name", ["m.csv", "m.tsv"])
def test_table_round_trip(tmp_path, name):
    names = {"state_names": "xyz", "action_names": "ab"}
    mdp = dense(terminal=[0, 0, 1], exit_prob=np.array([[0.25, 0], [1, 0.5], [0, 0]]), **names)
    softdp.save(tmp_path / name, mdp)
    back = softdp.load(tmp_path / name, 0.9)
    np.testing.assert_allclose(softdp.solve(back, 0.5).q, softdp.solve(mdp, 0.5).q, rtol=1e-9)


@pytest.mark.parametrize(("name", "other"), [("a b", "a\u00a0b"), ("é", "e\u0301")])
@pytest.mark.parametrize("row", ["worn,service", "worn,run,broken", "run,worn,0.25"])
def test_names_that_look_the_same_are_one(tmp_path, name, other, row):
    text = CLEAN.replace(row, row.replace("worn", other)).replace("worn", name)
    assert_same(read(tmp_path, text), read(tmp_path, CLEAN.replace("worn", name)))


@pytest.mark.parametrize("name", ["NA", "-", "#1", "# 1", "Total", "Good"])
@pytest.mark.filterwarnings("ignore:.*taken as different")
def test_real_states_with_suspect_names(tmp_path, name):
    mdp = read(tmp_path, CLEAN.replace("broken", name))
    assert mdp.state_names == ("good", "worn", name)
    np.testing.assert_array_equal(mdp.rewards, read(tmp_path, CLEAN).rewards)


@pytest.mark.parametrize(
    "names",
    [
        ["a", "A", "NA"],
        ["a b", "a\u00a0b", "a b\u200b"],
        ["é", "e\u0301", "-"],
        ["1", "#1", "# 1"],
    ],
)
@pytest.mark.filterwarnings("ignore:.*taken as different")
def test_a_saved_table_keeps_names_that_look_alike(tmp_path, names):
    rows = np.broadcast_to([1.0, 0, 0], (3, 3, 3))
    mdp = MDP(rows, np.eye(3), 0.9, action_mask=np.eye(3), state_names=names, action_names=names)
    softdp.save(tmp_path / "m.csv", mdp)
    back = softdp.load(tmp_path / "m.csv", 0.9)
    assert back.state_names == back.action_names == tuple(names)
    np.testing.assert_array_equal(back.rewards, mdp.rewards)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_overwriting_keeps_the_permissions(tmp_path, monkeypatch, mode):
    (path := tmp_path / "m.npz").write_text("mine")
    (link := tmp_path / "link.npz").symlink_to(path)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    path.chmod(mode)
    os.utime(path, (0, 0))
    before, folders, write = path.stat(), [], np.savez_compressed

    def spy(file, **arrays):
        folders.append(stat.S_IMODE(Path(file.name).parent.stat().st_mode))
        write(file, **arrays)

    monkeypatch.setattr(np, "savez_compressed", spy)
    softdp.save(link, dense(), overwrite=True)
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (
        before.st_mode, before.st_uid, before.st_gid,
    )  # fmt: skip
    assert folders == [0o700] and link.is_symlink() and after.st_mtime > 0
    assert_same(softdp.load(path), dense())


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_only_a_file_is_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "m.csv")
    with pytest.raises(FileExistsError, match="pipe"):
        softdp.save(path, dense(), overwrite=True)
    assert path.is_fifo()


def test_a_final_value_of_minus_infinity_is_kept(tmp_path):
    mdp = dense(horizon=2, final_value=[0, -np.inf, 1])
    softdp.save(tmp_path / "end.npz", mdp)
    loaded = softdp.load(tmp_path / "end.npz")
    assert loaded.final_value.tolist() == [0, -np.inf, 1]
    assert_same(loaded, mdp)
