"""Tables, arrays, archives, separators and compression, as people bring them."""

import csv
import gc
import gzip
import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import cache, prose, texts, write, zstd_compress  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st

from data.errors import UserError
from data.prepare import prepare
from data.reading.text import read_text, split_at

CELLS = ['She said "no", twice;\tthen left.', "two\n\nlines, é", " text ", "long " * 40_000]
STUB = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9000000\n"


def read(path, **options):
    return texts(prepare(path, "byte", held_out=True, **options))[1]


def notes(path, **options):
    first, cached = (prepare(path, "byte", held_out=True, **options).notes for _ in range(2))
    assert first == cached
    return "\n".join(first)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("title", [[], [["Review"], []], [["Review", "", ""]], [[], ["Exported", "today"]]])
@pytest.mark.parametrize("name, encoding", [("a.csv", "utf-8-sig"), ("a.TSV", "utf-16")])
def test_tables_as_spreadsheets_save_them(tmp_path, delimiter, title, name, encoding):
    rows = [*title, ["id", " REVIEW", "stars"]]
    for number, cell in enumerate(CELLS):
        rows += [[number, cell, "4,5"], ["", "", ""], []]
    with (tmp_path / name).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert read(tmp_path / name, text_key="review") == CELLS


@pytest.mark.parametrize(
    "content, cells",
    [
        ('text\n"a, b"\nc; d\n', ["a, b", "c; d"]),
        ('Title\ntext\na, b\n"c; d"\n', ["a, b", "c; d"]),
        ('id\ttext\n1\t"No," he said\n2\t"open\n', ['"No," he said', '"open']),
        ('id, text\n1, a\n2, "b, c"\n', ["a", "b, c"]),
        ("Details,,Values\nid,text,stars\n1,a,5\n", ["a"]),
        ("sep=;\nid;text\n1;a\nid;text\n2;b\n", ["a", "b"]),
    ],
)
def test_odd_tables(tmp_path, content, cells):
    assert read(write(tmp_path / "a.csv", content)) == cells


def test_a_table_without_the_column(tmp_path):
    path = write(tmp_path / "a.csv", "id,kind,review\n1,text,good\n")
    for key in ("text", "body"):
        with pytest.raises(UserError, match=f"no field '{key}', only 'id', 'kind', 'review'.*--text_key.*header row"):
            read(path, text_key=key)


@pytest.mark.parametrize("row", ["2,one, two", '2,"cut short'])
def test_a_broken_row_is_refused_by_its_line(tmp_path, row):
    with pytest.raises(UserError, match="a.csv, line 3"):
        read(write(tmp_path / "a.csv", f"id,text\n1,a\n{row}\n"))


def test_zstd_shards_beside_a_readme(tmp_path):
    write(tmp_path / "README.md", "About these shards.")
    frames = [zstd_compress(json.dumps({"text": text}).encode() + b"\n") for text in ("one", "two")]
    (tmp_path / "part0.jsonl.zst").write_bytes(b"".join(frames))
    assert read(tmp_path) == ["one", "two"] and "README.md" in notes(tmp_path)


def test_json_arrays(tmp_path, monkeypatch):
    path = write(tmp_path / "a.json", json.dumps([{"text": text} for text in CELLS], indent=1))
    assert read(path) == CELLS
    with pytest.raises(UserError, match="item 1, has no field 'body'"):
        read(path, text_key="body")
    monkeypatch.setattr("data.reading.documents.LONGEST_RECORD", 50)
    with pytest.raises(UserError, match="JSON array of over 50"):
        prepare(path, "byte")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_archives_are_refused(tmp_path, kind):
    write(tmp_path / "books/a.txt", prose(100))
    archive = shutil.make_archive(str(tmp_path / "packed"), kind, tmp_path / "books")
    with pytest.raises(UserError, match="Unpack an archive"):
        read(archive)
    assert "binary or have no field of text: packed." in notes(tmp_path)


def test_stories_between_separators(tmp_path):
    stories = [prose(20, seed) + "." for seed in range(5)]
    path = write(tmp_path / "a.txt", "\r\n<|endoftext|>\r\n".join(stories) + "\r\n")
    assert read(path, separator="<|endoftext|>") == stories and "5 document(s)" in notes(
        path, separator="<|endoftext|>"
    )
    assert read(write(tmp_path / "b.txt", "a\nb\n\nc"), separator=r"\n\n") == ["a\nb", "c"]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(text=st.text("ab\n"), separator=st.text("ab\n", min_size=1, max_size=3), size=st.integers(1, 9))
def test_blocks_do_not_change_where_a_text_is_split(text, separator, size):
    blocks = iter(lambda stream=io.StringIO(text): stream.read(size), "")  # noqa: B008
    in_blocks, whole = (["".join(part) for part in split_at(given, separator)] for given in (blocks, [text]))
    assert in_blocks == whole


@pytest.mark.parametrize("compress", [gzip.compress, zstd_compress])
def test_a_file_that_expands_too_far_is_refused_until_allowed(tmp_path, monkeypatch, compress):
    monkeypatch.setattr("data.reading.text.UNCHECKED_BYTES", 1000)
    (tmp_path / "a.txt").write_bytes(compress(b"a" * 500_000))
    with pytest.raises(UserError, match="more than 200 times.*NANOPOS_MAX_EXPANSION"):
        read(tmp_path / "a.txt")
    monkeypatch.setenv("NANOPOS_MAX_EXPANSION", "inf")
    assert read(tmp_path / "a.txt") == ["a" * 500_000]


@pytest.mark.parametrize(
    "name",
    [
        "a.txt",
        "a.jsonl",
        "a.json",
        "a.csv",
        "a.parquet",
        "a.arrow",
        "a.jsonl.zst",
        "valid.parquet",
        "val.bin",
        "val.npy",
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_stub_is_refused_wherever_it_stands(tmp_path, name, line_end):
    book = write(tmp_path / "clone/book.txt", prose(100))
    stub = tmp_path / "clone" / name
    stub.write_text(STUB, newline=line_end)
    for options in ({"data": stub}, {"data": stub.parent}, {"data": book, "val_data": stub}):
        with pytest.raises(UserError, match=f"{name} is a Git LFS stub.*git lfs pull"):
            prepare(tokenizer="byte", **options)
    with pytest.raises(UserError, match="git lfs pull"):
        next(read_text(stub))  # as a prompt file is read


def test_a_stub_for_meta_pkl(tmp_path):
    (tmp_path / "train.bin").write_bytes(b"\1\0\2\0")
    write(tmp_path / "meta.pkl", STUB)
    with pytest.raises(UserError, match="meta.pkl is a Git LFS stub"):
        prepare(tmp_path)


def test_a_stub_that_is_quoted_or_not_read_is_no_fault(tmp_path):
    write(tmp_path / "train.txt", text := f"A stub looks so:\n{STUB}")
    write(tmp_path / "valid.txt", prose(100))
    write(tmp_path / "test.txt", STUB)
    assert texts(prepare(tmp_path, "byte"))[0] == [text]


@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_a_folder_as_datasets_saves_it(tmp_path, new_writer):
    splits = {name: [prose(50, f"{name}{i}") for i in range(5)] for name in ("train", "validation", "test")}
    (tmp_path / "dataset_dict.json").write_text(json.dumps({"splits": list(splits)}))
    for name, documents in splits.items():
        write(tmp_path / name / "state.json", json.dumps({"_split": name}, indent=2))
        table = pa.table({"id": range(5), "text": documents})
        for stem in ("data-00000-of-00001", "cache-0123456789abcdef"):  # Dataset.map leaves the second
            with new_writer(str(tmp_path / name / f"{stem}.arrow"), table.schema) as writer:
                writer.write_table(table, max_chunksize=2)
    assert texts(prepare(tmp_path, "byte")) == [splits["train"], splits["validation"]]
    with pytest.raises(UserError, match="no field 'body', only 'id', 'text'"):
        prepare(tmp_path, "byte", text_key="body")
    path = tmp_path / "train/data-00000-of-00001.arrow"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="damaged or cut short"):
        prepare(tmp_path, "byte")


@pytest.mark.parametrize("name", ["", "train_text_document.bin", "train_text_document.idx"])
def test_megatron_is_refused(tmp_path, name):
    for split in ("train", "val"):
        np.arange(300, 50_000, 97, dtype="<u2").tofile(tmp_path / f"{split}_text_document.bin")
        (tmp_path / f"{split}_text_document.idx").write_bytes(b"MMIDIDX\0\0\1" + bytes(40))
    with pytest.raises(UserError, match="binary"):
        prepare(tmp_path / name, "byte")


@pytest.mark.parametrize(
    "start, name",
    [(b"\x93NUMPY\1\0", "NumPy"), (b"\x89HDF\r\n", "HDF5"), (b"PAR1\x15", "Parquet"), (b"ARROW1\0\0", "Arrow")],
)
def test_other_formats_are_refused(tmp_path, start, name):
    (tmp_path / "corpus").write_bytes(start + bytes(100))
    with pytest.raises(UserError, match="corpus is a binary file"):
        read(tmp_path / "corpus")


@pytest.mark.parametrize(
    "turns",
    [
        [{"role": "user", "content": "Hi."}, {"role": "bot", "content": None}, {"role": "bot", "content": "Yes?"}],
        [{"role": "user", "content": "Hi."}, {"role": "bot", "tool_calls": ["look"]}, {"content": "Yes?"}],
        [{"from": "human", "value": "Hi."}, {"from": "gpt", "value": "Yes?"}],
        [{"speaker": "A", "text": "Hi."}, {"speaker": "B", "utterance": "Yes?"}],
        [{"role": "user", "content": [{"type": "text", "text": "Hi."}, {"type": "text", "text": "Yes?"}]}],
        ["Hi.", "Yes?"],
    ],
)
def test_a_chat_is_one_document(tmp_path, turns):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": turns}))
    (tmp_path / "b.json").write_text(json.dumps([{"messages": turns}]))
    pq.write_table(pa.table({"messages": [turns]}), tmp_path / "c.parquet")
    assert read(tmp_path, text_key="messages") == ["Hi.\nYes?"] * 3


@pytest.mark.parametrize("turns", [[{"content": "Hi."}, {"role": "bot", "said": "Yes?"}], [1, 2]])
def test_no_turn_is_dropped_in_silence(tmp_path, turns):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": turns}))
    with pytest.raises(UserError, match="'messages' is not a string.*content"):
        read(tmp_path / "a.jsonl", text_key="messages")


@pytest.mark.parametrize("encoding", ["auto", "cp1252"])
def test_a_cut_character_is_not_read_in_another_encoding(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("é, café 🌍".encode()[:-1])
    with pytest.raises(UserError, match="cut short"):
        read(tmp_path / "a.txt", text_encoding=encoding)


def test_the_limit_on_expansion_covers_all_files_together(tmp_path, monkeypatch):
    monkeypatch.setattr("data.reading.text.UNCHECKED_BYTES", 600_000)
    for number in range(3):
        (tmp_path / f"{number}.gz").write_bytes(gzip.compress(b"a" * 500_000))
    assert len(read(tmp_path / "0.gz")) == 1
    with pytest.raises(UserError, match="more than 200 times"):
        read(tmp_path)


def test_a_parquet_file_that_repeats_one_long_text_is_refused_before_it_fills_the_memory(tmp_path):
    column = pa.DictionaryArray.from_arrays([0] * 1000, ["a" * 5_000_000])
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", compression="zstd", store_schema=False)
    pool = pa.proxy_memory_pool(before := pa.default_memory_pool())
    pa.set_memory_pool(pool)
    try:
        with pytest.raises(UserError, match="more than 200 times"):
            read(tmp_path / "a.parquet")
        gc.collect()  # nothing may outlive its pool
    finally:
        pa.set_memory_pool(before)
    assert (tmp_path / "a.parquet").stat().st_size < 2000 and 5e6 < pool.max_memory() < 100e6
