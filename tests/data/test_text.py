"""Files as people save them give the clean text, or a message with the file, the line and the cause."""

import bz2
import gzip
import json
import lzma
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import zstd_compress
from hypothesis import given, settings
from hypothesis import strategies as st

from data.errors import UserError
from data.reading.documents import file_format, read_documents

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
LINES = st.lists(st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff"), min_size=1))
SAVED = st.sampled_from(
    [("", "utf-8")] + [("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]
)
ENDS = st.sampled_from(["\n", "\r\n", "\r"])
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".XZ": lambda raw: lzma.compress(raw, preset=0),
    ".bz2": bz2.compress,
    ".zst": zstd_compress,
}
TEXT = "Café “prices”\nrose by £3.\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(name, raw, text_key="text", text_encoding="auto"):
        (folder / name).write_bytes(raw)
        kind = file_format(folder / name, text_key, text_encoding)
        documents = ["".join(blocks) for blocks in read_documents(folder / name, kind, text_key, text_encoding, "")]
        return documents if kind == "text" else list(filter(None, documents))

    return read


@seeded
@given(lines=LINES, saved=SAVED, end=ENDS, suffix=st.sampled_from(list(PACKERS)), block=st.integers(4, 40))
def test_any_way_of_saving_text(read, lines, saved, end, suffix, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("data.reading.text.BLOCK", block)  # so that characters and CRLFs straddle blocks
        raw = (saved[0] + end.join(lines)).encode(saved[1])
        assert read("a.TXT" + suffix, PACKERS[suffix](raw)) == ["\n".join(lines)]


@seeded
@given(texts=LINES, saved=SAVED, end=ENDS, suffix=st.sampled_from(list(PACKERS)), escape=st.booleans())
def test_any_way_of_saving_jsonl(read, texts, saved, end, suffix, escape):
    lines = [json.dumps({"body": text + end + "\u2028"}, ensure_ascii=escape) for text in texts]
    raw = (saved[0] + f"{end} {end}".join([*lines, '{"body": null}'])).encode(saved[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("data.reading.text.BLOCK", 16)
        documents = read("a.JSONL" + suffix, PACKERS[suffix](raw), text_key="body")
    assert documents == [text + "\n\u2028" for text in texts]


@seeded
@given(
    raw=st.binary(),
    name=st.sampled_from(["a.txt", "a.jsonl", "a.parquet"]),
    start=st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b", b"\xfd7zXZ\0", b"BZh91AY&SY", b'{"text": "', b"PAR1"]),
)
def test_any_bytes_give_text_or_a_message(read, raw, name, start):
    try:
        assert "\r" not in "".join(read(name, start + raw))
    except UserError as error:
        assert name in str(error)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_bom(read, encoding):
    assert read("a.txt", TEXT.encode(encoding)) == [TEXT]


def test_legacy_encodings_are_named_not_guessed(read):
    raw = ("plain\r\n" * 200_000 + TEXT).encode("cp1252")
    with pytest.raises(UserError, match=r"a\.txt is not utf-8.*byte 0xe9.*--text_encoding=cp1252"):
        read("a.txt", raw)
    assert read("a.txt", raw, text_encoding="cp1252") == ["plain\n" * 200_000 + TEXT]
    assert read("a.txt", "日本語".encode("shift_jis"), text_encoding="shift_jis") == ["日本語"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_naming_an_encoding_does_not_garble_unicode_files(read, encoding):
    assert read("a.txt", TEXT.encode(encoding), text_encoding="cp1252") == [TEXT]


@pytest.mark.parametrize(
    "raw", [random.Random(0).randbytes(500), bytes(100), b"%PDF-1.4\nobj", b"text\n" * 9000 + b"\0"]
)
@pytest.mark.parametrize("encoding", ["auto", "latin-1"])
def test_binary_files(read, raw, encoding):
    with pytest.raises(UserError, match="binary"):
        read("a.txt", raw, text_encoding=encoding)


@pytest.mark.parametrize("name", ["a.txt", "a.gz", "a.xz", "a.bz2"])
@pytest.mark.parametrize("packer", list(PACKERS))
def test_content_wins_over_a_wrong_name(read, name, packer):
    assert read(name, PACKERS[packer](TEXT.encode())) == [TEXT]


@pytest.mark.parametrize("text, encoding", [("éèêëàâäôöûü" * 5, "utf-8"), ("a", "utf-16-le")])
def test_text_that_looks_like_something_else(read, text, encoding):
    assert read("a.txt", text.encode(encoding)) == [text]


@pytest.mark.parametrize("text, encoding", [("Café", "cp1252"), ("世界", "gbk"), ("世界", "shift_jis")])
def test_a_short_legacy_file_is_not_taken_for_utf16(read, text, encoding):
    with pytest.raises(UserError, match="--text_encoding"):
        read("a.txt", text.encode(encoding))


@pytest.mark.parametrize("suffix", [".gz", ".XZ", ".bz2", ".zst"])
def test_a_truncated_archive(read, suffix):
    with pytest.raises(UserError, match="cut short"):
        read("a" + suffix, PACKERS[suffix](TEXT.encode())[:-9])


@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"text": "cut', "not valid JSON"),
        ("[1]", "not a JSON object"),
        ('{"body": "b"}', "has no field 'text', only 'body'.*--text_key"),
    ],
)
def test_bad_jsonl_names_the_line(read, monkeypatch, line, cause):
    monkeypatch.setattr("data.reading.text.BLOCK", 16)
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3, .*{cause}"):
        read("a.jsonl", b'{"text": "a"}\n\n' + line.encode())


def test_a_record_has_a_longest_length(read, monkeypatch):
    monkeypatch.setattr("data.reading.text.LONGEST_RECORD", 50)
    with pytest.raises(UserError, match="a line of 50 characters"):
        read("a.jsonl", json.dumps({"text": "x" * 99}).encode())


def test_json_lines_need_no_file_ending(read):
    raw = b'{"id": 1, "body": "one", "text": "1"}\n{"id": 2, "body": "two", "text": "2"}\n'
    assert read("wiki_00", raw, text_key="body") == ["one", "two"] and read("wiki_00", raw) == ["1", "2"]
    assert read("notes", b"{text} in braces") == ["{text} in braces"]


def test_parquet(read):
    texts = [f"row {i}\r\né" for i in range(300)]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(301), "text": [*texts, None]}), sink, row_group_size=100)
    raw = sink.getvalue().to_pybytes()
    assert read("a.parquet", raw) == [text.replace("\r", "") for text in texts]
    for content, key, cause in [
        (raw, "body", "only 'id', 'text'"),
        (raw, "id", "not a string"),
        (raw[:-9], "text", "whole"),
    ]:
        with pytest.raises(UserError, match=cause):
            read("a.parquet", content, text_key=key)
