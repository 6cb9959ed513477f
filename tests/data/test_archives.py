import gzip
import io
import shutil
import tarfile
import zipfile

import pytest
from data_files import encode_tar, load_contents, write_grey_image, write_images

from lookthem.data import open_dataset
from lookthem.data.sources import archives
from lookthem.utils.errors import LookThemError

EXPECTED = [(1, "cat"), (2, "dog")]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOKTHEM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def image_bytes(tmp_path):
    return write_grey_image(tmp_path / ".image", 1).read_bytes()


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_reads_like_its_directory(tmp_path, format):
    files = {"pets/cat/1.png": 1, "pets/dog/2.png": 2, "__MACOSX/pets/cat/._1.png": 9}
    source = write_images(tmp_path / "source", files)
    path = shutil.make_archive(tmp_path / "downloads/pets", format, source)
    assert load_contents(open_dataset(path).train) == EXPECTED
    assert load_contents(open_dataset(tmp_path / "downloads").train) == EXPECTED


def test_a_changed_archive_replaces_its_extracted_copy(tmp_path, cache_directory, image_bytes):
    for name in ("first", "second"):
        path = write_zip(
            tmp_path / "a.zip", {rf"{name}\1.png": image_bytes, "b/1.png": image_bytes}
        )
        assert open_dataset(path).classes == ("b", name)
    assert len(list(cache_directory.glob("archives/*/*/"))) == 1


def test_image_root_can_be_an_archive(tmp_path, image_bytes):
    write_zip(tmp_path / "train.zip", {"train/1.png": image_bytes})
    (tmp_path / "train.csv").write_text("id,label\n1,cat\n")
    with pytest.raises(LookThemError, match=r"--image-root.*train\.zip"):
        open_dataset(tmp_path)
    assert load_contents(open_dataset(tmp_path, image_root="train.zip").train) == [(1, "cat")]


@pytest.mark.parametrize("encoding", ["utf-8", "cp866"])
def test_zip_names_without_a_declared_encoding(tmp_path, image_bytes, encoding):
    name = "кошка".encode(encoding)
    path = write_zip(tmp_path / "a.zip", {"#" * len(name) + "/1.png": image_bytes})
    path.write_bytes(path.read_bytes().replace(b"#" * len(name), name))
    if encoding != "utf-8":
        with pytest.raises(LookThemError, match="--encoding"):
            open_dataset(path)
    assert open_dataset(path, encoding="cp866").classes == ("кошка",)


@pytest.mark.parametrize("name", ["../../../../escaped.png", r"a\..\..\..\..\..\escaped.png"])
def test_members_cannot_leave_the_cache(tmp_path, name):
    (tmp_path / "a.tar").write_bytes(encode_tar({name: b"x"}))
    for path in (tmp_path / "a.tar", write_zip(tmp_path / "a.zip", {name: b"x"})):
        with pytest.raises(LookThemError, match="unsafe path"):
            open_dataset(path)
    assert not list(tmp_path.rglob("escaped.png"))


@pytest.mark.parametrize("link_type", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_tar_links_resolve_only_within_the_archive(tmp_path, image_bytes, link_type):
    def write_archive(target):
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            file, link = tarfile.TarInfo("cat/1.png"), tarfile.TarInfo("cat/2.png")
            file.size, link.type, link.linkname = len(image_bytes), link_type, target
            archive.addfile(file, io.BytesIO(image_bytes))
            archive.addfile(link)
        return tmp_path / "a.tar"

    target = "1.png" if link_type == tarfile.SYMTYPE else "cat/1.png"
    assert load_contents(open_dataset(write_archive(target)).train) == [(1, "cat")] * 2
    for target in (str(tmp_path / ".image"), "../" * 4 + ".image", "../" * 5 + ".image", "."):
        with pytest.raises(LookThemError, match=r"a\.tar links.*not a file in the archive"):
            open_dataset(write_archive(target))


@pytest.mark.parametrize("limit", ["MAX_MEMBERS", "MIN_SIZE_LIMIT"])
def test_limits_leave_nothing_extracted(tmp_path, cache_directory, monkeypatch, limit):
    monkeypatch.setattr(archives, limit, 1)
    members = {"a/1.png": bytes(2**20), "a/2.png": bytes(2**20)}
    (tmp_path / "a.tgz").write_bytes(gzip.compress(encode_tar(members)))
    for path in (tmp_path / "a.tgz", write_zip(tmp_path / "a.zip", members)):
        with pytest.raises(LookThemError, match="exceeds the limit"):
            open_dataset(path)
    assert not list(cache_directory.rglob("*.png"))


def test_an_oversized_tar_header_is_not_read(tmp_path):
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2**32
    (tmp_path / "a.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(LookThemError, match="header declares"):
        open_dataset(tmp_path / "a.tar")


def test_damaged_and_unsupported_archives_are_refused(tmp_path, image_bytes):
    compressed = gzip.compress(encode_tar({"cat/1.png": image_bytes}))
    files = {
        "a.zip": b"PK",
        "b.tgz": compressed[:-20],
        "c.tgz": compressed[:-8] + bytes(8),
        "d.7z": b"7z",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(LookThemError, match=name):
            open_dataset(tmp_path / name)


def test_a_nested_archive_is_not_extracted(tmp_path, image_bytes):
    inner = write_zip(tmp_path / "inner.zip", {"cat/1.png": image_bytes})
    with pytest.raises(LookThemError, match=r"Unpack.*inner\.zip"):
        open_dataset(write_zip(tmp_path / "outer.zip", {"inner.zip": inner.read_bytes()}))
