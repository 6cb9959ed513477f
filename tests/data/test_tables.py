import csv
import json
import sys
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_files import load_contents, write_grey_image, write_images
from hypothesis import given, settings
from hypothesis import strategies as st

from lookthem.data import open_dataset
from lookthem.utils.errors import LookThemError

CLEAN = "path,label\nimg/001.png,007\nimg/é 2.png,NA\nimg/3.png,crème\n"
EXPECTED = [(1, "007"), (2, "NA"), (3, "crème")]


@pytest.fixture
def write_table(tmp_path):
    write_images(tmp_path / "img", {"001.png": 1, "é 2.png": 2, "3.png": 3})

    def write_file(text, name="labels.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " , "])
def test_separators_and_encodings(write_table, separator, encoding):
    path = write_table(CLEAN.replace(",", separator), encoding=encoding)
    assert load_contents(open_dataset(path).train) == EXPECTED


VARIANTS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": "sep=,\nMy pets; 2024,\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,\n\n"),
    "empty columns": "," + CLEAN.replace("\n", ",,\n,"),
    "notes in an unnamed column": CLEAN.replace("\n", ",\n").replace("NA,", "NA,blurry"),
    "header case": CLEAN.replace("path,label", " File Name ,CLASS"),
    "backslashes": CLEAN.replace("/", "\\"),
    "path case": CLEAN.replace("img/", "IMG/").replace(".png", ".PNG"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "ids": CLEAN.replace("img/", "").replace(".png", "").replace("path", "id"),
    "footer": CLEAN + "Total,3\n",
    "ids and footer": "id,label\n001,007\né 2,NA\n3,crème\0\nTotal,3\n",
    "joined twice": CLEAN + CLEAN,
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_spreadsheets_export_reads_like_a_clean_file(write_table, variant):
    path = write_table(VARIANTS[variant], "Labels.CSV")
    assert load_contents(open_dataset(path).train) == EXPECTED
    assert load_contents(open_dataset(path.parent).train) == EXPECTED


def test_any_label_is_text(write_table):
    path = write_table("")
    texts = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1)

    @settings(max_examples=50, derandomize=True, deadline=None)
    @given(texts, st.sampled_from(",;\t"))
    def check_example(label, separator):
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator).writerows(
                [["image", "class"], ["img/3.png", label]]
            )
        assert open_dataset(path).classes == (unicodedata.normalize("NFC", label),)

    check_example()


def test_named_columns(write_table):
    path = write_table(CLEAN.replace("path,label", "Bild,Art"))
    with pytest.raises(LookThemError, match=r"Bild, Art.*--label-column"):
        open_dataset(path)
    assert (
        load_contents(open_dataset(path, path_column="bild", label_column="Art").train) == EXPECTED
    )


def test_rows_that_cannot_be_used_are_reported(write_table, caplog):
    path = write_table(CLEAN + "img/gone.png,NA\nimg/unsorted.png,\n")
    assert load_contents(open_dataset(path).train) == EXPECTED
    assert "gone.png" in caplog.text
    assert "unsorted.png" in open_dataset(path).format_summary()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no rows"),
        (CLEAN.partition("\n")[2], "no column of labels"),
        (CLEAN + "img/3.png,NA\n", "line 5.*another label"),
        (CLEAN.replace("NA", "cat, black"), "line 3.*more cells"),
        (CLEAN.replace("\n", ",\n").replace("NA", "cat, black"), "line 3.*more cells"),
        (CLEAN.replace("NA", '"NA'), "line 3.*quotes"),
        (CLEAN.replace("img/", "other/"), "other/001.png.*--image-root"),
        ("path,label,class\nimg/3.png,0,cat\n", "--label-column"),
        ("path,label,split\nimg/3.png,a,train\nimg/001.png,a,tset\n", "line 3.*split"),
    ],
)
def test_ambiguous_tables_are_refused(write_table, text, message):
    with pytest.raises(LookThemError, match=message):
        open_dataset(write_table(text))


def test_a_split_column_is_honoured(write_table):
    data = open_dataset(write_table("path,label,Split\nimg/001.png,a,train\nimg/3.png,a,Test\n"))
    assert (load_contents(data.train), load_contents(data.test)) == ([(1, "a")], [(3, "a")])


def test_a_table_for_each_split(tmp_path):
    write_images(tmp_path, {"train/1.png": 1, "test/1.png": 2})
    for name in ("train", "test", "sample_submission"):
        (tmp_path / f"{name}.csv").write_text("filename,label\n1.png,a\n")
    data = open_dataset(tmp_path)
    assert (load_contents(data.train), load_contents(data.test)) == ([(1, "a")], [(2, "a")])
    assert "sample_submission.csv" in data.format_summary()


def test_a_table_inside_each_split_directory(tmp_path):
    write_images(tmp_path, {"train/1.png": 1, "test/1.png": 2})
    for name in ("train", "test"):
        (tmp_path / name / "metadata.csv").write_text("file_name,label\n1.png,a\n")
    data = open_dataset(tmp_path)
    assert (load_contents(data.train), load_contents(data.test)) == ([(1, "a")], [(2, "a")])


def write_shard(path, levels, labels, names=None, cell=lambda data: {"bytes": data, "path": None}):
    scratch = path.with_name(".scratch")
    cells = [cell(write_grey_image(scratch, level).read_bytes()) for level in levels]
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    metadata = names and {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"img": cells, "label": labels}, metadata=metadata), path, 50)
    return path


def test_parquet_as_the_hub_stores_it(tmp_path):
    directory, names = tmp_path / "plain_text", ["zebra", "ant"]
    write_shard(directory / "train-00000-of-00002.parquet", range(150), [0, 1] * 75, names)
    last = write_shard(directory / "train-00001-of-00002.parquet", [200, 201], [1, -1], names)
    write_shard(directory / "valid-00000-of-00001.parquet", [7], [1], names)
    write_shard(directory / "test-00000-of-00001.parquet", [8], [-1], names)
    data = open_dataset(tmp_path)
    first = [(i, names[i % 2]) for i in range(150)]
    assert (data.classes, data.evaluation.image_size, data.test) == (tuple(names), (6, 8), None)
    assert load_contents(data.train) == [*first, (200, "ant")]
    assert load_contents(data.evaluation) == [(7, "ant")]
    write_shard(last, [222], [0], names)
    assert load_contents(open_dataset(tmp_path).train) == [*first, (222, "zebra")]


@pytest.mark.parametrize(
    "cell",
    [
        lambda data: data,
        lambda data: {"bytes": data},
        lambda data: {"bytes": data, "path": "elsewhere.png"},
        lambda data: {"bytes": None, "path": "beside.png"},
        lambda data: "beside.png",
    ],
)
def test_parquet_image_cells(tmp_path, cell):
    write_grey_image(tmp_path / "beside.png", 5)
    path = write_shard(tmp_path / "a.parquet", [5], ["007"], cell=cell)
    assert load_contents(open_dataset(path).evaluation) == [(5, "007")]


def test_a_broken_parquet_image_is_reported(tmp_path, caplog):
    cells = [b"system_files", write_grey_image(tmp_path / "1.png", 1).read_bytes(), None]
    pq.write_table(pa.table({"image": cells, "label": [1, 1, 1]}), tmp_path / "a.parquet")
    assert load_contents(open_dataset(tmp_path / "a.parquet").train) == [(1, "1")]
    assert "a.parquet #0" in caplog.text
    assert "a.parquet #2" in caplog.text


def test_parquet_failures_raise_clear_errors(tmp_path, monkeypatch):
    path = write_shard(tmp_path / "a.parquet", [1], [2], ["a"])
    with pytest.raises(LookThemError, match="label 2 has no class name"):
        open_dataset(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(LookThemError, match=r"Cannot read.*a\.parquet"):
        open_dataset(path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(LookThemError, match="pip install pyarrow"):
        open_dataset(path)


@pytest.mark.parametrize("row", ["train/1.png", "1.png"])
def test_one_image_in_the_tables_of_two_splits_is_refused(tmp_path, row):
    write_images(tmp_path, {"train/1.png": 1})
    for name in ("train", "test"):
        (tmp_path / f"{name}.csv").write_text(f"filename,label\n{row},a\n")
    with pytest.raises(LookThemError, match=r"train\.csv and .*test\.csv list .*1\.png"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("name", ["all.parquet", "train-00000-of-00001.parquet"])
def test_a_parquet_split_column_is_honoured(tmp_path, name):
    cells = [write_grey_image(tmp_path / ".scratch", level).read_bytes() for level in (1, 2, 3)]
    rows = {"image": cells, "label": ["a", "b", "a"]}
    pq.write_table(pa.table(rows | {"Split": ["train", "Test", "train"]}), tmp_path / name)
    data = open_dataset(tmp_path)
    assert (load_contents(data.train), load_contents(data.test)) == (
        [(1, "a"), (3, "a")],
        [(2, "b")],
    )
    pq.write_table(pa.table(rows | {"split": ["train", None, "test"]}), tmp_path / name)
    with pytest.raises(LookThemError, match="#1: the split must be"):
        open_dataset(tmp_path)


def test_parquet_page_checksums_are_checked(tmp_path):
    cells = [write_grey_image(tmp_path / ".scratch", level).read_bytes() for level in (1, 2)]
    path, rows = tmp_path / "data.parquet", pa.table({"image": cells, "label": ["sound", "other"]})
    pq.write_table(rows, path, compression=None, write_page_checksum=True, write_statistics=False)
    path.write_bytes(path.read_bytes().replace(b"sound", b"round"))
    with pytest.raises(LookThemError, match=r"data\.parquet"):
        open_dataset(path)
