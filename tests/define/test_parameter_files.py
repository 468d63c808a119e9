import csv
import datetime
import io
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from registry import Registry, command
from registry.inputs.files import delimited, text_files
from registry.inputs.files.parameter_files import read_parameters

CLEAN = "n,rate,label,code\n10,0.5,café,007\n2000,1234.25,two words,100\n"
ROWS = [(10, 0.5, "café", "007"), (2000, 1234.25, "two words", "100")]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "semicolons and decimal commas": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
    "a separator line": "sep=;\n" + SEMICOLONS,
    "a byte order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "row numbers, as pandas writes them": ",n,rate,label,code\n0,10,0.5,café,007\n1,2000,1234.25,two words,100\n",
    "R's write.table": '"n" "rate" "label" "code"\n"a" 10 0.5 "café" "007"\n"b" 2000 1234.25 "two words" "100"\n',
    "lined up": '   n     rate  label        code\n  10      0.5  café         007\n2000  1234.25  "two words"  100 \n',
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "a title": "Study 4, second try\n\n" + CLEAN,
    "a padded title that names a parameter": "Rate;;;\nSaved;2024-01-31;;\n;;;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "an empty column": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "quotes": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "quotes and spaces": '"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "another letter case": CLEAN.replace("n,rate,label", "N,RATE,Label"),
    "exponents": CLEAN.replace("0.5", "5E-01"),
}


def echo(n, rate, label, code):
    return n, rate, label, code


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(path, parameters=("x", "y")):
    columns = {}
    for batch in read_parameters(path, parameters):
        for name, cells in batch.items():
            columns.setdefault(name, []).extend(cells if isinstance(cells, list) else cells.to_pylist())
    return columns


@pytest.fixture
def reg(tmp_path):
    return Registry(tmp_path / "registry")


def test_each_format_gives_the_same_jobs(reg, tmp_path):
    jobs = reg.map(echo, str(save(tmp_path / "params.csv", CLEAN)))
    assert repr(list(jobs.submit(workers=1).results())) == repr(ROWS)

    table = pa.table(list(zip(*ROWS, strict=True)), names=["N", "rate", "label", "code"])
    pq.write_table(table, tmp_path / "a[1].parquet")
    lines = '{"N": 10, "rate": 0.5, "label": "café", "code": "007"}\r\n\n'
    lines += '{"code": "100", "N": 2000, "rate": 1234.25, "label": "two words"}'
    for path in (tmp_path / "a[1].parquet", save(tmp_path / "params.JSONL", lines.encode("utf-8-sig"))):
        assert reg.map(echo, path).status().done == 2
    assert len(reg.jobs) == 2


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_gives_the_jobs_of_a_clean_one(reg, tmp_path, way):
    reg.map(echo, save(tmp_path / "clean.csv", CLEAN))
    with warnings.catch_warnings(action="error"):
        assert len(reg.map(echo, save(tmp_path / "saved.csv", SAVED[way]))) == 2
    assert len(reg.jobs) == 2


def test_added_rows_leave_the_earlier_jobs_as_they_are(reg, tmp_path):
    reg.map(echo, save(tmp_path / "params.csv", CLEAN))
    reg.map(echo, save(tmp_path / "params.csv", CLEAN + f"2.5,3,12,x\nNA,,NA,\n{2**70},nan,true,1\n"))
    assert len(reg.jobs) == 5


def test_a_refused_file_registers_nothing(reg, tmp_path):
    with pytest.raises(ValueError, match=r"params\.csv, line 4: '#DIV/0!' in column 'rate'"):
        reg.map(echo, save(tmp_path / "params.csv", CLEAN + "1,#DIV/0!,a,b\n"))
    with pytest.raises(ValueError, match=r"no file .*absent\.csv"):
        reg.map(echo, tmp_path / "absent.csv")
    assert len(reg.jobs) == 0


def test_a_header_alone_gives_no_jobs(reg, tmp_path):
    assert len(reg.map(echo, save(tmp_path / "params.csv", "n,rate,label,code\n"))) == 0


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "2.0", "+3", "\u22124", "1e3", "", "NA", "-inf"], [1, 2.0, 3, -4, 1000.0, None, None, float("-inf")]),
        ([str(2**60 + 1), "0.5"], [2**60 + 1, 0.5]),
        ([str(2**63), "1"], [2**63, 1]),
        (["1.234", "0.5"], [1.234, 0.5]),
        (["1,234", "2"], [1.234, 2]),
        (["007", "100"], ["007", "100"]),
        (["NA", "DE", "FR", "12"], ["NA", "DE", "FR", "12"]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (['" a; b"', '"say ""hi"""', '"two\r\nlines"', '5" disk'], [" a; b", 'say "hi"', "two\nlines", '5" disk']),
        (["2024-02-01", "2024/2/1", "1 Feb 2024", "February 1, 2024"], [datetime.date(2024, 2, 1)] * 4),
        (["01.02.2024", "13.02.2024"], [datetime.date(2024, 2, 1), datetime.date(2024, 2, 13)]),
        (["1/2/2024", "1/13/2024 9:30"], [datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 13, 9, 30)]),
        (["2024-02-01T10:00:00Z"], [datetime.datetime(2024, 2, 1, 10, tzinfo=datetime.UTC)]),
    ],
)
def test_what_cells_stand_for(tmp_path, cells, values):
    path = save(tmp_path / "p.csv", "x;y\n" + "".join(f"{cell};a\n" for cell in cells))
    with warnings.catch_warnings(action="error"):
        assert repr(read(path)["x"]) == repr(values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x;y\n1;a\n1.234;b\n", r"line 3: '1\.234' .* fraction or thousands"),
        ("x;y\n0,5;1.234\n", r"line 2: '1\.234' .* fraction or thousands"),
        ("x\ty\n1,234\ta\n", "line 2: '1,234' .* fraction or thousands"),
        ("x;y\n0.5;a\n0,5;b\n", "line 3: '0,5' .* line 2 has a point"),
        ('x,y\n"1,234",a\n', "line 2: '1,234' .* decimal comma or a thousands comma"),
        ("x;y\n1.234,5;a\n", "line 2: .* not a plain number"),
        ("x,y\n01/02/2024,a\n03/04/2024,b\n", "line 2: '01/02/2024' .* day or the month first"),
        ("x,y\n13/02/2024,a\n02/13/2024,b\n", "line 3: .* month first, but"),
        ("x,y\n13/02/24,a\n", "line 2: .* which part is the day"),
        ("x,y\n2024-02-01,a\n2024-02-30,a\n", "line 3: '2024-02-30'"),
        ("x,y\n1e999,a\n", "line 2: .* beyond the range"),
        ("x,y\nkg,m\n1,2\n3,4\n", "line 2: 'kg' .* units"),
        ("x,y\n1,2\nx,y\n3,4\n", "line 3: .* repeats the header"),
        ("x,y\n1,a\n2,a\nabout 3,a\n", "line 4: 'about 3' .* numbers"),
        ('x,y\n1,"a\nb"\n\n2,b,c\n', r"line 5: the header \(line 1\) has 2 cells and this line has 3"),
        ("x,y\nkg,\n1,a\n3,b\n", "line 2: 'kg' .* units"),
        ("x,y\n1,a\n2,a\n1.2.3,a\n", r"line 4: '1\.2\.3' .* numbers"),
        ("x,y\n1,a\n2,a\n5 kg,a\n", "line 4: '5 kg' .* numbers"),
        ("[Data]\nx,y\n1,2\n\n[Settings]\nAdapter,ACGT\n", r"line 5: \[Settings\] begins another section"),
        ("x\n0,5\n1,5\n", "line 2: the header"),
        ('x,y\n1,"a\n2,b\n', "line 2: a quote is opened and never closed"),
        ('x,y\n1,"a"b\n', "line 2: 'b' follows a closing quote"),
        ("x,,y\n0,1,2\n", "line 2: column 2 .* no name"),
        (",x,y\n,1,2\nnote,3,4\n", "line 3: column 1 .* no name"),
        ("x,y\na,0,5\nb,1,5\n", "line 2: the header .* begin the header with an empty cell"),
        ("x y\nNew York 8\nSan Diego 1\n", "line 2: the header .* put quotes around a cell that holds ' '"),
        ("x y\n1 2\n3\n", "line 3: the header .* has 2 cells and this line has 1"),
        ("x\ty\n" + "".join(f"r{n}\t1\t2\n" for n in range(300)) + "1\t2\n", "line 302: .* row's name counts"),
        ("x,y,x\n1,2,3\n", "line 1: several columns are named 'x'"),
        ("1,2\n3,4\n", "line 1: '1' is a value, not a name"),
        ("x,y\n1,a\0\n", "line 2: .* NUL"),
        ("x,y\n1,é\n".encode("cp1252") + b"2,\x81\n", "line 2: .* Save it as UTF-8"),
        (b"PK\x03\x04....", "is a spreadsheet"),
        ("\n", "is empty"),
    ],
)
def test_what_is_ambiguous_is_refused_by_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(save(tmp_path / "p.csv", content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"x": 1}\n{"x": 1,}\n', "line 2: .* at character"),
        ('{"x": 1, "x": 2}\n', "line 1: the key 'x' is there twice"),
        ('{"x": 1e999}\n', "line 1: .* beyond the range"),
        ('[{"x": 1}]\n', "line 1: each line must be one JSON object"),
    ],
)
def test_wrong_json_lines_are_refused_by_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(save(tmp_path / "p.jsonl", content))


def test_a_key_that_a_line_lacks_is_the_default_or_none(reg, tmp_path):
    path = save(tmp_path / "p.jsonl", '{"x": 1}\n{"x": 2, "Heat": null}\n{"heat2": 0, "Heat": 0.1}\n')
    jobs = reg.map(lambda x, heat=0.7, **others: (x, heat, others), path).submit(workers=1)
    assert list(jobs.results()) == [(1, 0.7, {"heat2": None}), (2, None, {"heat2": None}), (None, 0.1, {"heat2": 0})]
    unset = object()
    with pytest.raises(ValueError, match="line 3: there is no key 'x', and its default"):
        reg.map(lambda x=unset, **others: x is unset, path, name="other")


@pytest.mark.parametrize(
    "content",
    [
        '"","x","y"\n"a",1,"p"\n"b",2,NA\n',
        '"x","y"\n"a",1,"p"\n"b",2,NA\n',
        "x\ty\na\t1\tp\nb\t2\tNA\n",
        "\tx\ty\na\t1\tp\nb\t2\tNA\n",
        " x y\na 1 p\nb 2 NA\n",
        "   x   y\na  1   p\nb  2  NA\n",
    ],
)
def test_row_names_are_left_out_unless_they_are_asked_for(tmp_path, content):
    path, columns = save(tmp_path / "p.txt", content), {"x": [1, 2], "y": ["p", "NA"]}
    with warnings.catch_warnings(action="error"):
        assert read(path) == read(path, []) == columns
        assert read(path, ["row_name", "x", "y"]) == {"row_name": ["a", "b"], **columns}


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("a\tb\nr\ts\tt\nu\tv\tw\n", {"a": ["s", "v"], "b": ["t", "w"]}),
        ('"x"\n"1" 0.5\n"2" 2\n', {"x": [0.5, 2]}),
        ("# x y\n1 2\n3 4\n", {"x": [1, 3], "y": [2, 4]}),
        (" x y\n0 1 \n1 2 \n", {"x": [1, 2], "y": [None, None]}),
        ("x,y\n1,2,\n3,4,\n", {"x": [1, 3], "y": [2, 4]}),
        ("x\nx y\ny x\n", {"x": ["x y", "y x"]}),
        ("full name\nA B\nC D\n", {"full name": ["A B", "C D"]}),
        ("x,y\nNA,none\n,none\n", {"x": [None, None], "y": ["none", "none"]}),
        ("x,y\nmin,1\nmax,2\nsum,4\n", {"x": ["min", "max", "sum"], "y": [1, 2, 4]}),
        ("x,y\nmin,0\nmax,0\nsum,0\n", {"x": ["min", "max", "sum"], "y": [0, 0, 0]}),
        ("x,y\nmax,5\nsum,5\n", {"x": ["max", "sum"], "y": [5, 5]}),
    ],
)
def test_layouts_that_look_alike_are_told_apart(tmp_path, content, columns):
    assert read(save(tmp_path / "p.csv", content)) == columns


@pytest.mark.parametrize(
    "content",
    [
        "x,y\na,1\nb,2\nTotal,3\n\n",
        "x;y\n1;0,33\n2;0,33\nSUM:;0,67\n",
        ",x,y\n0,a,1\n1,b,2\n2,total,3\n",
        ",x,y\na,1,0.1\nb,NA,0.2\nGrand Total,1,0.30000000000000004\n",
    ],
)
def test_a_line_of_totals_is_refused(reg, tmp_path, content):
    for fn in (lambda x, y: x, command("echo {x} {y}")):
        with pytest.raises(ValueError, match=r"line 4: .* is a line of totals"):
            reg.map(fn, save(tmp_path / "p.csv", content))
    assert len(reg.jobs) == 0


@pytest.mark.parametrize(("cell", "encoding", "shown"), [("café", "cp1252", "café"), ("Łąka", "cp1250", "£¹ka")])
def test_a_reading_as_windows_1252_is_named_with_a_cell_that_depends_on_it(tmp_path, cell, encoding, shown):
    with pytest.warns(UserWarning, match=f"Windows-1252, so line 3 has '{shown}'.* save it as UTF-8"):
        assert read(save(tmp_path / "p.csv", f"x,y\n1,a\n2,{cell}\n".encode(encoding)))["y"] == ["a", shown]


def test_text_beyond_the_sample_is_utf_8_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", 8)
    assert read(save(tmp_path / "p.csv", "x,y\n1,a\n2,é\n"))["y"] == ["a", "é"]
    with pytest.raises(ValueError, match=r"line 3: .* Save it as UTF-8"):
        read(save(tmp_path / "p.csv", "x,y\n1,a\n2,é\n".encode("cp1252")))


def test_json_values_are_exact(tmp_path):
    path = save(tmp_path / "p.jsonl", "".join(f'{{"x": {x}}}\n' for x in (1, 1.0, "true", 2**70, '{"a": [" b"]}')))
    assert repr(read(path)["x"]) == repr([1, 1.0, True, 2**70, {"a": [" b"]}])


@pytest.mark.parametrize("cells", [["1", "2", "X"], ["sqrt", "log2", "0.5"]])
def test_a_word_that_turns_numbers_into_text_is_named(tmp_path, cells):
    with pytest.warns(UserWarning, match="line .: '(X|sqrt)' makes all of column 'x' text"):
        assert read(save(tmp_path / "p.csv", "\n".join(["x", *cells])))["x"] == cells


@pytest.mark.parametrize("line", [2, 3, 4])
@pytest.mark.parametrize("odd", ["not measured", "rate_k1", "k(on)", "see note b2"])
@pytest.mark.parametrize("beside", ["", ",1", ",a"])
def test_a_phrase_or_a_name_among_numbers_is_text_as_a_word_is(tmp_path, line, odd, beside):
    cells = ["1", "2"]
    cells.insert(line - 2, odd)
    content = ("x,y\n" if beside else "x\n") + "".join(f"{cell}{beside}\n" for cell in cells)
    with pytest.warns(UserWarning, match=f"line {line}: .* makes all of column 'x' text"):
        assert read(save(tmp_path / "p.csv", content))["x"] == cells


@pytest.mark.parametrize(("name", "separator"), [("p.tsv", "\t"), ("p.txt", "\t"), ("p.csv", ";")])
@pytest.mark.parametrize(("cell", "value"), [("1.5", 1.5), ("high", "high")])
@pytest.mark.parametrize("parameters", [[], ["id", "label", "value", "prior"]])
def test_cells_left_off_a_row_are_none(tmp_path, name, separator, cell, value, parameters):
    lines = ["id label value prior", *(f"k{c} k_(on,{c}) {cell}" for c in "abc"), f"kd k_(on,d) {cell} flat"]
    with pytest.warns(UserWarning, match="line 2: the row ends before column 'prior'.* 2 more rows") as said:
        columns = read(save(tmp_path / name, "\n".join(lines).replace(" ", separator)), parameters)
    assert len(said) == 1
    assert columns == {
        "id": ["ka", "kb", "kc", "kd"],
        "label": [f"k_(on,{c})" for c in "abcd"],
        "value": [value] * 4,
        "prior": [None, None, None, "flat"],
    }


def test_a_tsv_with_tabs_in_its_first_line_is_not_split_at_commas(tmp_path):
    with pytest.warns(UserWarning, match="ends before column 'note'"):
        assert read(save(tmp_path / "p.tsv", "pair\tnote\nx,y\na,b\nc,d\n"))["pair"] == ["x,y", "a,b", "c,d"]


@pytest.mark.parametrize("title", ["Runs, second try, final", "Runs,second,final\n"])
def test_a_title_with_commas_is_no_header_of_short_rows(tmp_path, title):
    with pytest.warns(UserWarning, match="was taken as the header"):
        assert read(save(tmp_path / "p.csv", f"{title}\na,b\nc,d\n"), []) == {"a": ["c"], "b": ["d"]}


@pytest.mark.parametrize("table", ["sample,index,lane\ns1,ACGT,1\ns2,TTGA,2\n", "sample,index\ns1,ACGT\ns2,TTGA\n"])
@pytest.mark.parametrize("separator", ",;")
def test_the_table_below_a_sample_sheets_sections_is_read(tmp_path, table, separator):
    top = "[Header]\n" + "".join(f"Key{n},text {n}\n" for n in range(9)) + "\n[Reads]\n151\n151\n\n[Data]\n"
    with pytest.warns(UserWarning, match="line 17 was taken as the header"):
        columns = read(save(tmp_path / "p.csv", (top + table).replace(",", separator)), [])
    assert (columns["sample"], columns["index"]) == (["s1", "s2"], ["ACGT", "TTGA"])


def test_a_title_is_skipped_with_a_warning_when_no_parameter_confirms_the_header(tmp_path):
    with pytest.warns(UserWarning, match="line 3 was taken as the header"):
        assert read(save(tmp_path / "p.csv", "Runs\n\na;b\n0,5;1,5\n2,5;3,5\n"), []) == {
            "a": [0.5, 2.5],
            "b": [1.5, 3.5],
        }


def test_the_end_of_a_long_file_counts_for_its_start(tmp_path):
    content = "x,y\n" + "1,a long enough label\n" * 100_000
    assert set(read(save(tmp_path / "p.csv", content + "007,a\n"))["x"]) == {"1", "007"}
    with pytest.raises(ValueError, match="line 100002:"):
        read(save(tmp_path / "p.csv", content + "1,a,b\n"))


texts = st.text('ab ,;"\t\né', max_size=6).map(lambda text: f"a{text}b")


@settings(max_examples=40)
@given(st.lists(st.tuples(texts, texts), min_size=1), st.sampled_from(",;\t"), st.sampled_from([1, 20, 1 << 20]))
def test_any_text_survives_wherever_the_blocks_end(tmp_path, monkeypatch, rows, separator, block):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", block)
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("x", "y"), *rows])
    assert list(zip(*read(save(tmp_path / "p.csv", text.getvalue())).values(), strict=True)) == rows
