"""Whole data sets, laid out as public sites, annotation tools and people lay them out."""

import json
import re
import shlex
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_files import PREPROCESSING, encode_image
from PIL import Image

from lookthem.data import open_dataset
from lookthem.utils.errors import LookThemError

IMAGE = encode_image(Image.new("RGB", (2, 2)))
LABELS = ("cat", "dog", "cat", "dog")
PETS = {"cat": 2, "dog": 2}
TRAIN, TRAIN_TEST = {"train": PETS}, {"train": PETS, "test": PETS}
ALL_SPLITS = TRAIN_TEST | {"val": PETS}


def format_rows(pattern):
    """Expand `pattern` for four images: `{i}` is 0 to 3, `{c}` the class, `{p}` 0, 0, 1 and 1."""
    rows = enumerate(LABELS)
    return [pattern.format(i=i, c=c, C=c.title(), b=i % 2, n=1 - i % 2, p=i // 2) for i, c in rows]


def write_layout(root, patterns, tables=None):
    """`tables` has each file's header and then its row patterns."""
    files = {name: IMAGE for pattern in shlex.split(patterns) for name in format_rows(pattern)}
    for name, (header, *rows) in (tables or {}).items():
        lines = [header, *(line for row in rows for line in format_rows(row))]
        files[name] = "\n".join(lines).encode()
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def count_classes(path, **options):
    data = open_dataset(path, **options)
    splits = {name: getattr(data, name) for name in ("train", "val", "test")}
    return {
        name: Counter(split.classes[label] for label in split.labels)
        for name, split in splits.items()
        if split and not split.load(PREPROCESSING).skipped
    }


DIRECTORY_LAYOUTS = {
    "seg_train/seg_train/{c}/{i}.jpg seg_test/seg_test/{c}/{i}.jpg seg_pred/x/{i}.jpg": TRAIN_TEST,
    "a/b/c/d/train/{c}/{i}.jpg a/b/c/d/test/{c}/{i}.jpg a/preview.png": TRAIN_TEST,
    "archive/train/{c}/{i}.jpg 'archive (1)/test/{c}/{i}.jpg'": TRAIN_TEST,
    "data/train/{c}/{i}.jpg data/test/{c}/{i}.jpg docs/{i}.png": TRAIN_TEST,
    "train_data/train/{c}/{i}.jpg train_data/test/{c}/{i}.jpg": TRAIN_TEST,
    "train/images/{c}/{i}.jpg test/images/{c}/{i}.jpg": TRAIN_TEST,
    "train/{c}/images/{i}.jpg test/{c}/images/{i}.jpg": TRAIN_TEST,
    "Final_Training/Images/{c}/{i}.jpg Final_Test/Images/{i}.jpg": TRAIN,
    "train/{c}/{i}.jpg test/202{p}/{c}/{i}.jpg": TRAIN_TEST,
    "train_{p}/{c}/{i}.jpg test/{c}/{i}.jpg": TRAIN_TEST,
    "trainval/{c}/{i}.jpg test/{c}/{i}.jpg": TRAIN_TEST,
    "train/{c}/{i}.jpg dev/{c}/{i}.jpg eval/{c}/{i}.jpg": ALL_SPLITS,
    "train/{c}/{i}.jpg eval/{c}/{i}.jpg test/{c}/{i}.jpg": ALL_SPLITS,
    "train/{c}/{i}.jpg test/{c}/{i}.jpg test_corrupted/{c}/x{i}.jpg": TRAIN_TEST,
    "train/{c}/{i}.jpg train_augmented/{c}/x{i}.jpg": TRAIN,
    "{c}/train/{i}.jpg {c}/test/{i}.jpg": TRAIN_TEST,
    "{c}/{i}.jpg test/{c}/{i}.jpg": TRAIN_TEST,
    "{c}/{i}.jpg test/{i}.jpg": TRAIN,
    "{c}/{i}.jpg Test_Images/{i}.jpg unlabeled/{i}.jpg": TRAIN,
    "{c}/{i}.jpg test/test/{i}.jpg": TRAIN,
    "images/{c}/{i}.jpg test/{i}.jpg": TRAIN,
    "train/{c}/{i}.jpg test/{i}.jpg": TRAIN,
    "train/{c}/{i}.jpg test1/test1/{i}.jpg": TRAIN,
    "train/{c}/{i}.jpg test/unknown/{i}.jpg": TRAIN,
    "train/{c}/{i}.jpg pred/{i}.jpg": TRAIN,
    "{c}/{i}.jpg pets/{c}/{i}.jpg": TRAIN,
    "{c}/{i}.jpg backup/pets/{c}/{i}.jpg": TRAIN,
    "train/{c}/{i}.jpg train/train/{c}/{i}.jpg test/{c}/{i}.jpg": TRAIN_TEST,
    "train/{c}/{i}.jpg test/{c}/{i}.jpg x/train/{c}/{i}.jpg x/test/{c}/{i}.jpg": TRAIN_TEST,
    "pets/{c}/{i}.jpg __MACOSX/pets/{c}/._{i}.jpg": TRAIN,
    "{c}/{i}.jpg runs/a/model.safetensors runs/a/{i}.png runs/plot.png": TRAIN,
    "{c}/{i}.jpg model/.unfinished/state model/{i}.png venv/pyvenv.cfg venv/{i}.png": TRAIN,
    "{c}/202{p}/{i}.jpg": TRAIN,
    "{c}/trip{p}/{i}.jpg": TRAIN,
    "{c}/{i}.jpg val/{c}/{i}.jpg test/{c}/{i}.jpg": ALL_SPLITS,
    "{c}/{c}_train/{i}.jpg {c}/{c}_test/{i}.jpg": TRAIN_TEST,
    "{c}/{i}.jpg 'test tube/0.jpg'": {"train": PETS | {"test tube": 1}},
    "{c}/{i}.jpg dev/0.jpg runs/0.jpg train/0.jpg": {
        "train": PETS | {"dev": 1, "runs": 1, "train": 1}
    },
    "{c}/{i}.jpg unsorted_waste/0.jpg": {"train": PETS | {"unsorted_waste": 1}},
    "valid/{i}.jpg invalid/{i}.jpg": {"train": {"valid": 4, "invalid": 4}},
    "202{b}/{i}.jpg": {"train": {"2020": 2, "2021": 2}},
    "train/control/0.jpg train/test/0.jpg val/control/0.jpg val/test/0.jpg": {
        "train": {"control": 1, "test": 1},
        "val": {"control": 1, "test": 1},
    },
}


@pytest.mark.parametrize("patterns", DIRECTORY_LAYOUTS)
def test_directory_layouts(tmp_path, patterns):
    assert count_classes(write_layout(tmp_path, patterns)) == DIRECTORY_LAYOUTS[patterns]


@pytest.mark.parametrize(
    ("patterns", "message", "class_level", "classes"),
    [
        ("202{p}/{c}/{i}.jpg", r"2020, 2021 \(--class-level 1\) or cat, dog", 2, "cat dog"),
        ("x/camera{p}/{c}/{i}.jpg", "--class-level 2", 1, "camera0 camera1"),
        ("train/202{p}/{c}/{i}.jpg test/202{p}/{c}/{i}.jpg", "--class-level 2", 2, "cat dog"),
        ("part{p}/{i}.jpg", "batches.*--class-level 1", 1, "part0 part1"),
        ("control/{i}.jpg test/{i}.jpg", "--class-level 1", 1, "control test"),
        ("images/{i}.jpg masks/{i}.png", "--class-level 1", 1, "images masks"),
        ("data/{c}/{i}.jpg docs/{i}.png", "--class-level 1", 1, "data docs"),
        ("train/{c}/{i}.jpg car/{i}.jpg", "a split or a class", 1, "car train"),
        ("train/{i}.jpg test/{i}.jpg extra/{i}.jpg", "--class-level 1", 1, "extra test train"),
        ("{c}/{i}.jpg seg_test/{i}.jpg", "unlabelled images, in seg_test", 1, "cat dog seg_test"),
        ("{c}/{i}.jpg eval/{i}.jpg", "unlabelled images, in eval", 1, "cat dog eval"),
        ("{c}/{i}.jpg unsorted/{i}.jpg", "unlabelled images, in unsorted", 1, "cat dog unsorted"),
        ("{c}/{i}.jpg cat_copy/0.jpg", "a copy of a class", 1, "cat cat_copy dog"),
        ("{c}/{i}.jpg more/{c}/x{i}.jpg", "other files", 1, "cat dog more"),
    ],
)
def test_class_level_resolves_ambiguous_directories(
    tmp_path, patterns, message, class_level, classes
):
    with pytest.raises(LookThemError, match=message):
        open_dataset(write_layout(tmp_path, patterns))
    assert open_dataset(tmp_path, class_level=class_level).classes == tuple(classes.split())


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("{i}.png", "no labelled images"),
        ("images/{i}.png", "no labelled images"),
        ("train/{i}.png test/{i}.png", "no labelled images"),
        ("train/images/{i}.png valid/images/{i}.png", "no labelled images"),
        ("val/{c}/{i}.png valid/{c}/{i}.png", "Both"),
        ("set{b}x/train/{c}/{p}.png set{b}x/test/{c}/{p}.png", "Both"),
        ("train/{c}/{i}.png test_a/{c}/{i}.png test_b/{c}/{i}.png", "could be the test split"),
    ],
)
def test_directories_without_one_reading_are_refused(tmp_path, patterns, message):
    with pytest.raises(LookThemError, match=message):
        open_dataset(write_layout(tmp_path, patterns))


JSONL_ROW = '{{"file_name": "part{p}/{i}.jpg", "label": "{c}"}}'
TABLE_LAYOUTS = {
    "ImageFolder": ("part{p}/{i}.jpg", {"metadata.jsonl": ["", JSONL_ROW]}, TRAIN),
    "ImageFolder with splits": (
        "train/part{p}/{i}.jpg dev/part{p}/{i}.jpg eval/part{p}/{i}.jpg",
        {f"{split}/metadata.jsonl": ["", JSONL_ROW] for split in ("train", "dev", "eval")},
        ALL_SPLITS,
    ),
    "ImageFolder with a table in each directory": (
        "may/{i}.jpg june/{i}.jpg",
        {f"{month}/metadata.csv": ["file_name,label", "{i}.jpg,{c}"] for month in ("may", "june")},
        {"train": {"cat": 4, "dog": 4}},
    ),
    "captions": ("{c}/{i}.jpg", {"metadata.csv": ["file_name,text", "{c}/{i}.jpg,Pet {i}"]}, TRAIN),
    "Roboflow": (
        "train/{i}.jpg valid/{i}.jpg test/{i}.jpg",
        {
            f"{split}/_classes.csv": ["filename, Unlabeled, cat, dog", "{i}.jpg, 0, {n}, {b}"]
            for split in ("train", "valid", "test")
        },
        ALL_SPLITS,
    ),
    "Roboflow with a class named like a column": (
        "train/{i}.jpg",
        {"train/_classes.csv": ["filename, label, photo", "{i}.jpg, {n}, {b}"]},
        {"train": {"label": 2, "photo": 2}},
    ),
    "placeholder test labels": (
        "train/{i}.jpg test/{i}.jpg",
        {"train.csv": ["id,label", "{i},{b}"], "test.csv": ["id,label", "{i},0"]},
        {"train": {"0": 2, "1": 2}},
    ),
    "named like predictions": ("x/{i}.jpg", {"predictive.csv": ["id,label", "{i},{c}"]}, TRAIN),
    "one-hot floats": ("x/{i}.jpg", {"gt.csv": ["image,cat,dog", "{i},{n}.0,{b}.0"]}, TRAIN),
    "one-hot with a constant column": (
        "{i}.jpg",
        {"a.csv": ["id,cat,dog,source", "{i},{n}.0e+00,{b}.0e+00,web"]},
        TRAIN,
    ),
    "one-hot class named train": (
        "{i}.jpg",
        {"labels.csv": ["file,bus,train", "{i}.jpg,{n},{b}"]},
        {"train": {"bus": 2, "train": 2}},
    ),
    "Label Studio upload": (
        "images/{i}.jpg",
        {
            "export.csv": [
                "annotator,choice,id,image",
                "{p},{c},{b},/data/upload/1/0a1b2c3d-{i}.jpg",
            ]
        },
        TRAIN,
    ),
    "Label Studio local files": (
        "'my pets/{i}.jpg'",
        {"export.csv": ["id,image,animal", "{b},/data/local-files/?d=my%20pets/{i}.jpg,{c}"]},
        TRAIN,
    ),
    "Kaggle": (
        "train/train/{i}.jpg test/test/{i}.jpg",
        {
            "train.csv": ["id,site,breed", "{i},s{p},{c}"],
            "test.csv": ["id,site", "{i},s{p}"],
            "sample_submission.csv": ["id,label", "{i},cat"],
        },
        TRAIN,
    ),
    "Kaggle with labels.csv": (
        "train/{i}.jpg test/{i}.jpg",
        {"labels.csv": ["id,breed", "{i},{c}"]},
        TRAIN,
    ),
    "paths of another machine": (
        "train/{i}.jpg test/{i}.jpg",
        {
            "all.csv": [
                "filepaths,labels",
                r"C:\me\train\{i}.jpg,{c}",
                "/kaggle/input/test/{i}.jpg,{c}",
            ]
        },
        TRAIN_TEST,
    ),
    "several directories": ("images_{p}/images/{i}.jpg", {"a.csv": ["id,label", "{i},{c}"]}, TRAIN),
    "a directory of tables": (
        "images/{i}.jpg images/x{i}.jpg",
        {
            "meta/train.csv": ["path,label", "{i}.jpg,{c}"],
            "meta/val.csv": ["path,label", "images/x{i}.jpg,{c}"],
            "meta/classes.csv": ["id,name", "{i}00,{c}"],
        },
        {"train": PETS, "val": PETS},
    ),
    "no header": ("x/{i}.jpg", {"train.csv": ["", "{i}.jpg,{c}"]}, TRAIN),
    "other language": ("x/{i}.jpg", {"a.csv": ["Tiere\nBild;Art", "{i}.jpg;{c}"]}, TRAIN),
    "contradicts directories": (
        "m{p}x/{i}.jpg",
        {"a.csv": ["path,label", "m{p}x/{i}.jpg,{c}"]},
        TRAIN,
    ),
    "renames directories": ("n{b}x/{i}.jpg", {"a.csv": ["path,label", "n{b}x/{i}.jpg,{c}"]}, TRAIN),
    "numbers directories": (
        "train/{c}/{i}.jpg test/{i}.jpg",
        {
            "train.csv": ["path,ClassId", "train/{c}/{i}.jpg,{b}"],
            "test.csv": ["path,ClassId", "test/{i}.jpg,{b}"],
        },
        TRAIN_TEST,
    ),
    "labels only the test split": (
        "train/{c}/{i}.jpg test/{i}.jpg",
        {"test_labels.csv": ["file,label", "{i}.jpg,{c}"]},
        TRAIN_TEST,
    ),
    "splits class directories": (
        "{c}/{i}.jpg {c}/x{i}.jpg",
        {"test.csv": ["path,label", "{c}/x{i}.jpg,{c}"]},
        TRAIN_TEST,
    ),
    "repeats part of the directories": (
        "{c}/{i}.jpg",
        {"hard.csv": ["path,label\ncat/0.jpg,cat"]},
        TRAIN,
    ),
    "predictions": (
        "{c}/{i}.jpg",
        {
            "out.csv": ["path,label,probability", "{c}/{i}.jpg,cat,0.5"],
            "predictions.csv": ["path,label", "{c}/{i}.jpg,cat"],
        },
        TRAIN,
    ),
    "unrelated tables": (
        "{c}/{i}.jpg",
        {
            "credits.csv": ["path,author", "{c}/{i}.jpg,a{p}"],
            "exif.csv": ["path,lens,city", "{c}/{i}.jpg,a{p},b{p}"],
            "budget.xlsx": ["PK"],
            "config.json": ['{\n"a": 1\n}'],
        },
        TRAIN,
    ),
}


@pytest.mark.parametrize("name", TABLE_LAYOUTS)
def test_table_layouts(tmp_path, name):
    patterns, tables, expected = TABLE_LAYOUTS[name]
    assert count_classes(write_layout(tmp_path, patterns, tables)) == expected


@pytest.mark.parametrize(
    ("patterns", "tables", "message", "options"),
    [
        (
            "{i}.jpg",
            {"a.csv": ["id,kind,city", "{i},{c},x{p}"]},
            "kind, city",
            {"label_column": "kind"},
        ),
        (
            "a/{i}.jpg b/{i}.png",
            {"a.csv": ["id,label", "{i},{c}"]},
            "could be",
            {"image_root": "a"},
        ),
        ("a/{i}.jpg", {"a.csv": ["path,label", "b/{i}.jpg,{c}"]}, "b/0.jpg", {"image_root": "a"}),
        (
            "{i}.jpg",
            {"a.csv": ["id,label,split", "{i},{c},{p}"]},
            "line 2",
            {"split_column": "none"},
        ),
        (
            "{i}.jpg",
            {"a.csv": ["id,label,partition", "{i},{c},{p}"]},
            "line 2",
            {"split_column": "none"},
        ),
        (
            "x{p}x/{i}.jpg",
            {"export.csv": ["id,animal", "{i},{c}"]},
            "x0x, x1x",
            {"label_column": "animal"},
        ),
        (
            "x{p}x/{i}.jpg",
            {"a.csv": ["id,species", "{i},{c}"]},
            "x0x, x1x",
            {"label_column": "species"},
        ),
        (
            "{c}/{i}.jpg",
            {"fixes.csv": ["path,label\ncat/0.jpg,dog"]},
            "fixes.csv",
            {"class_level": 1},
        ),
        ("{c}/{i}.jpg", {"labels.xlsx": ["PK"]}, r"labels\.xlsx.*CSV", {"class_level": 1}),
    ],
)
def test_an_option_resolves_an_ambiguous_table(tmp_path, patterns, tables, message, options):
    with pytest.raises(LookThemError, match=message) as error:
        open_dataset(write_layout(tmp_path, patterns, tables))
    assert f"--{next(iter(options)).replace('_', '-')}" in str(error.value)
    assert count_classes(tmp_path, **options) == TRAIN


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("sample_submission.csv", ["id,label", "{i},{c}"], "submission"),
        ("_classes.csv", ["file,a,b\n0.jpg,1,?", "{i}.jpg,1,0", "{i}.jpg,1,0"], "line 2.*0 or 1"),
        ("a.xlsx", ["PK"], r"a\.xlsx is a spreadsheet"),
        ("_classes.csv", ["filename,cat,dog", "{i}.jpg,1,{b}"], "line 3.*cat and dog"),
        ("a.jsonl", ["", '{{"image": "{i}.jpg", "label": ["a", "{c}"]}}'], "line 2.*a list"),
        ("a.jsonl", ['{"image": "0.jpg", "label": "a"}\n{"image":'], "line 2.*JSON"),
    ],
)
def test_unusable_tables_are_refused(tmp_path, name, rows, message):
    write_layout(tmp_path, "{i}.jpg", {name: rows})
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(LookThemError, match=message):
            open_dataset(path)


@pytest.mark.parametrize(
    ("header", "training", "held_out", "split"),
    [
        ("is_valid", "False", "True", "val"),
        ("isValidation", "0.0", "1.0", "val"),
        ("is_test", "no", "yes", "test"),
        ("is_training_image", "1", "0", "test"),
        ("Usage", "Training", "PrivateTest", "test"),
        ("data set", "train", "valid", "val"),
        ("phase", "TRAIN", "dev", "val"),
        ("split", "train", "eval", "test"),
    ],
)
def test_split_columns(tmp_path, header, training, held_out, split):
    rows = [f"id,label,{header}", "{i},{c}," + training, "x{i},{c}," + held_out]
    write_layout(tmp_path, "{i}.jpg x{i}.jpg", {"train.csv": rows})
    assert count_classes(tmp_path) == count_classes(tmp_path / "train.csv") == TRAIN | {split: PETS}


@pytest.mark.parametrize(
    ("values", "expected"),
    [("Training PublicTest PrivateTest", ALL_SPLITS), ("train test test_corrupted", TRAIN_TEST)],
)
def test_qualified_split_values(tmp_path, values, expected):
    rows = [f"{value}-{{i}},{{c}},{value}" for value in values.split()]
    patterns = " ".join(f"{value}-{{i}}.jpg" for value in values.split())
    assert (
        count_classes(write_layout(tmp_path, patterns, {"a.csv": ["id,label,set", *rows]}))
        == expected
    )


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["0", "1", "0.0", "1.00"], {"0": 2, "1": 2}),
        (["007", "7", "7.0", "1.5"], {"007": 1, "7": 2, "1.5": 1}),
        (["-1", "1", "nan", "NA"], {"-1": 1, "1": 1}),
        (["NA", "None", "NaN", "Nan"], {"NA": 1, "None": 1, "Nan": 1}),
        (["cat", "Cat", "Cat", "DOG"], {"Cat": 3, "DOG": 1}),
        (["OK", "ok", "No tumor", "no tumor"], {"ok": 2, "no tumor": 2}),
        (["cat", "cat", "cat.", "\uff43\uff41\uff54"], {"cat": 4}),
        (["a", "A", "key_b", "key_B"], {"a": 1, "A": 1, "key_b": 1, "key_B": 1}),
    ],
)
def test_label_spellings(tmp_path, labels, expected):
    rows = [f"{index}.jpg,{label}" for index, label in enumerate(labels)]
    write_layout(tmp_path, "{i}.jpg", {"a.csv": ["\n".join(["path,label", *rows])]})
    assert count_classes(tmp_path) == {"train": expected}
    assert open_dataset(tmp_path).unlabelled_count == 4 - sum(expected.values())


def test_integer_labels_match_a_model_with_decimal_class_names(tmp_path):
    write_layout(tmp_path, "{i}.jpg", {"a.csv": ["id,label", "{i},{b}.0"]})
    loaded = open_dataset(tmp_path).train.load(PREPROCESSING, ["1.0", "0.0"])
    assert loaded.labels.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("labels", [[0, 1, -1, None], [0.0, 1.0, float("nan"), -1.0]])
def test_unlabelled_parquet_rows(tmp_path, labels):
    write_layout(tmp_path, "{i}.jpg")
    pq.write_table(
        pa.table({"image": format_rows("{i}.jpg"), "label": labels}), tmp_path / "a.parquet"
    )
    assert count_classes(tmp_path / "a.parquet") == {"train": {"0": 1, "1": 1}}
    assert open_dataset(tmp_path / "a.parquet").unlabelled_count == 2


def test_hub_shards_of_another_split_are_not_merged(tmp_path):
    write_layout(tmp_path, "figures/plot{p}/{i}.png")
    for split in ("train", "dev", "test", "test_corrupted"):
        table = pa.table({"image": [{"bytes": IMAGE}] * 4, "label": LABELS})
        pq.write_table(table, tmp_path / f"{split}-00000-of-00001-9f3a7c.parquet")
    assert count_classes(tmp_path) == ALL_SPLITS


def test_label_studio_json_export(tmp_path):
    tasks = [
        {
            "data": {"image": f"/data/upload/1/{index}.jpg"},
            "annotations": [{"result": [{"value": {"choices": [label]}}]}],
        }
        for index, label in enumerate(LABELS)
    ]
    write_layout(tmp_path, "upload/1/{i}.jpg", {"export.json": [json.dumps(tasks, indent=1)]})
    assert count_classes(tmp_path) == TRAIN


@pytest.mark.parametrize("cell", ["{i}", "/home/me/train/{i}.jpg"])
def test_a_missing_image_does_not_resolve_to_another_split(tmp_path, cell):
    write_layout(tmp_path, "train/{i}.jpg test/{i}.jpg", {"train.csv": ["id,label", cell + ",{c}"]})
    (tmp_path / "train/0.jpg").unlink()
    loaded = open_dataset(tmp_path).train.load(PREPROCESSING)
    assert loaded.names == [str(tmp_path / f"train/{index}.jpg") for index in (1, 2, 3)]
    assert loaded.skipped == 1


@pytest.mark.parametrize(
    ("encoding", "label"), [("cp1251", "кошка"), ("cp1252", "crème"), ("shift_jis", "猫")]
)
def test_other_encodings_need_the_option(tmp_path, encoding, label):
    write_layout(tmp_path, "x{p}x/{i}.jpg")
    rows = ["id,label", *format_rows("{i}," + label + "{b}")]
    (tmp_path / "a.csv").write_text("\n".join(rows), encoding)
    for path in (tmp_path, tmp_path / "a.csv"):
        with pytest.raises(LookThemError, match=r"a\.csv, line 2.*--encoding"):
            open_dataset(path)
        assert open_dataset(path, encoding=encoding).classes == (f"{label}0", f"{label}1")


@pytest.mark.parametrize(
    "options", [{"encoding": "hex"}, {"class_level": 0}, {"image_root": "absent"}]
)
def test_invalid_options_are_refused(tmp_path, options):
    with pytest.raises(LookThemError, match=next(iter(options))):
        open_dataset(write_layout(tmp_path, "{c}/{i}.jpg"), **options)


def test_the_summary_has_splits_counts_sources_and_exclusions(tmp_path):
    tables = {"train.csv": ["id,breed", "{i},{c}\x1b"]}
    summary = open_dataset(
        write_layout(tmp_path, "train/{i}.jpg test/{i}.jpg", tables)
    ).format_summary()
    assert r"train: 4 images, 2 classes (cat\x1b: 2, dog\x1b: 2)" in summary
    assert f"from the column 'breed' in {tmp_path / 'train.csv'}" in summary
    assert re.search(r"not used: 4 with no label: .*test/0\.jpg", summary)


def test_a_class_with_no_readable_image_is_an_error(tmp_path):
    write_layout(tmp_path, "{c}/{i}.jpg fox/0.jpg")
    (tmp_path / "fox/0.jpg").write_text("<html>")
    with pytest.raises(LookThemError, match=r"no readable image: fox.*0\.jpg: not a JPEG"):
        open_dataset(tmp_path).train.load(PREPROCESSING)
