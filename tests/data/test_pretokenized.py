"""nanoGPT's and llm.c's token files, written here the way their own scripts write them."""

import os
import pickle

import numpy as np
import pytest
from corpora import cache, save  # noqa: F401

from data.errors import UserError
from data.prepare import prepare
from data.tokenizer import BPETokenizer, ByteTokenizer, from_state

TRAIN, VAL = "First Citizen:\nSpeak, café.\n" * 20, "Speak, Citizen.\n"
EOT = 50256


@pytest.fixture
def chars(tmp_path):
    itos = dict(enumerate(sorted(set(TRAIN))))
    stoi = {char: i for i, char in itos.items()}
    for name, text in (("train", TRAIN), ("val", VAL)):
        np.array([stoi[char] for char in text], np.uint16).tofile(tmp_path / f"{name}.bin")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(itos), "itos": itos, "stoi": stoi}))
    (tmp_path / "input.txt").write_text("not read")
    return tmp_path


@pytest.fixture(scope="module")
def gpt2():
    """As large as GPT-2's vocabulary, with no download."""
    return BPETokenizer("gpt2", [bytes([i]) for i in range(256)] + [b"%05d" % i for i in range(50_000)])


def shard(path, tokens, magic=20240520, dtype=np.uint16):
    header = np.zeros(256, np.int32)
    header[:3] = magic, 1, len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, dtype).tobytes())


def random_ids(count):
    return np.random.default_rng(count).integers(0, EOT + 1, count)


def widen(folder, dtype):
    for path in folder.glob("*.bin"):
        np.fromfile(path, np.uint16).astype(dtype).tofile(path)


def test_nanogpt_characters(chars):
    corpus = prepare(str(chars))
    assert np.array_equal(corpus.train.tokens, np.fromfile(chars / "train.bin", np.uint16))
    assert [corpus.tokenizer.decode(d) for d in corpus.val.documents()] == [VAL]
    assert prepare(str(chars), from_state(corpus.tokenizer.state())).fingerprint == corpus.fingerprint
    everything = prepare(str(chars), corpus.tokenizer, held_out=True)
    assert corpus.tokenizer.decode(everything.val.tokens) == VAL + TRAIN and len(everything.train) == 0


def test_another_tokenizer_encodes_them_again(chars):
    corpus = prepare(str(chars), ByteTokenizer())
    assert (corpus.train.tokens.tolist(), corpus.val.tokens.tolist()) == (list(TRAIN.encode()), list(VAL.encode()))


def test_meta_pkl_runs_no_code(chars):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(chars / "ran"),)

    (chars / "meta.pkl").write_bytes(pickle.dumps({"itos": MakesAFolder()}))
    with pytest.raises(UserError, match="meta.pkl.*only plain data"):
        prepare(str(chars))
    assert not (chars / "ran").exists()


@pytest.mark.parametrize("raw, cause", [(b"", "empty"), (b"\1\0\1", "cut short"), (b"\1\0\xff\0", "the id 255")])
def test_bad_token_files(chars, raw, cause):
    (chars / "val.bin").write_bytes(raw)
    with pytest.raises(UserError, match=rf"val\.bin.*{cause}"):
        prepare(str(chars))


def test_one_file_alone_asks_for_the_folder(chars):
    with pytest.raises(UserError, match="no validation file"):
        prepare(str(chars / "train.bin"))


def test_llmc_shards(tmp_path, gpt2, monkeypatch):
    monkeypatch.setattr("data.reading.build.VAL_TOKENS", 6)
    shard(tmp_path / "fineweb_val_000000.bin", [7, EOT, 8, 9, EOT, 10, 11, 12])
    shard(tmp_path / "fineweb_train_000002.bin", [3, EOT, 50_000])
    shard(tmp_path / "fineweb_train_000001.bin", [EOT, 1, 2])
    corpus = prepare(f"{tmp_path}/*.bin", gpt2)
    assert corpus.train.tokens.tolist() == [EOT, 1, 2, 3, EOT, 50_000]
    assert [d.tolist() for d in corpus.val.documents()] == [[7], [EOT, 8, 9], [EOT, 10]]

    os.truncate(tmp_path / "fineweb_train_000002.bin", 1026)
    with pytest.raises(UserError, match="000002.bin.*cut short"):
        prepare(str(tmp_path), gpt2)
    shard(tmp_path / "fineweb_train_000002.bin", [1, 0], magic=20240801)
    with pytest.raises(UserError, match="Llama 3"):
        prepare(str(tmp_path), gpt2)


@pytest.mark.hub
def test_without_meta_pkl_the_tokens_are_gpt2s(tmp_path):
    np.array([31373, 995, EOT], np.uint16).tofile(tmp_path / "train.bin")
    np.array([31373, 31373, EOT], np.uint16).tofile(tmp_path / "val.bin")
    corpus = prepare(str(tmp_path))
    assert [corpus.tokenizer.decode(d) for d in corpus.val.documents()] == ["hellohello"]
    assert prepare(str(tmp_path), from_state(corpus.tokenizer.state())).fingerprint == corpus.fingerprint
    assert prepare(str(tmp_path), ByteTokenizer()).train.tokens.tolist() == [*b"hello world", 256]


def test_ids_of_an_unknown_tokenizer(tmp_path, gpt2):
    for name, ids in (("train", [1, 1499, 7]), ("val", [3, 4])):
        np.array(ids, np.uint16).tofile(tmp_path / f"{name}.bin")
    with pytest.raises(UserError, match="end at 1,499.*each token's text.*--tokenizer=gpt2"):
        prepare(tmp_path)
    assert prepare(tmp_path, gpt2).notes == ["read as gpt2 tokens: train.bin, val.bin"]


def test_a_duplicate_in_token_files_leaves_the_validation_set(tmp_path, gpt2):
    shard(tmp_path / "a_train_0.bin", [EOT, 1, 2, EOT, 3, 4])
    shard(tmp_path / "a_val_0.bin", [EOT, 3, 4, EOT, 5, 6])
    assert prepare(tmp_path, gpt2).val.tokens.tolist() == [EOT, 5, 6]


def test_val_data_and_token_files(chars):
    text = chars / "input.txt"
    text.write_text("Citizen, Speak.")
    corpus = prepare(chars / "train.bin", val_data=text)
    assert corpus.tokenizer.decode(corpus.val.tokens) == "Citizen, Speak."
    corpus = prepare(text, "byte", val_data=chars)
    assert corpus.tokenizer.decode(corpus.val.tokens) == VAL


@pytest.mark.parametrize("dtype", ["<u2", "<i2", "<u4", "<i4", "<u8", "<i8"])
@pytest.mark.parametrize("val_dtype", ["<u2", "<i8"])
def test_wide_ids(tmp_path, gpt2, dtype, val_dtype):
    train_ids, val_ids = random_ids(2000), random_ids(401)
    train_ids.astype(dtype).tofile(tmp_path / "train.bin")
    val_ids.astype(val_dtype).tofile(tmp_path / "val.bin")
    corpus = prepare(tmp_path, gpt2)
    assert np.array_equal(corpus.train.tokens, train_ids) and np.array_equal(corpus.val.tokens, val_ids)


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u4", "<i4", "<i8"])
def test_wide_character_ids(chars, dtype):
    widen(chars, dtype)
    corpus = prepare(chars)
    assert [corpus.tokenizer.decode(split.tokens) for split in (corpus.train, corpus.val)] == [TRAIN, VAL]
    corpus = prepare(chars / "input.txt", "byte", val_data=chars)
    assert corpus.tokenizer.decode(corpus.val.tokens) == VAL


def test_all_the_ids_decide_their_width(tmp_path, gpt2, monkeypatch):
    monkeypatch.setattr("data.reading.pretokenized.BLOCK_TOKENS", 100)
    ids = np.concatenate([np.zeros(9000), random_ids(101)])
    ids.astype("<u2").tofile(tmp_path / "train.bin")
    assert np.array_equal(prepare(tmp_path, gpt2, held_out=True).val.tokens, ids)


@pytest.mark.parametrize(
    "last, dtype, cut, cause",
    [(60_000, "<u2", 0, "60000"), (60_000, "<u4", 0, "60000"), (-100, "<i8", 0, "ends at"), (1, "<u4", 2, "cut short")],
)
def test_ids_are_not_made_to_fit_by_a_narrower_reading(tmp_path, gpt2, last, dtype, cut, cause):
    raw = np.append(random_ids(100), last).astype(dtype).tobytes()
    (tmp_path / "val.bin").write_bytes(raw[: len(raw) - cut])
    with pytest.raises(UserError, match=cause):
        prepare(tmp_path, gpt2, held_out=True)


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_a_header_does_not_say_whose_ids_follow(tmp_path, gpt2, dtype):
    shard(tmp_path / "web_train_0.bin", [1, 1499, 7], dtype=dtype)
    shard(tmp_path / "web_val_0.bin", [3, 0], dtype=dtype)
    with pytest.raises(UserError, match="end at 1,499"):
        prepare(tmp_path, vocab_size=1500)
    corpus = prepare(tmp_path, gpt2)
    assert (corpus.train.tokens.tolist(), corpus.val.tokens.tolist()) == ([1, 1499, 7], [3, 0])


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", "<i8"])
@pytest.mark.parametrize("ending", ["npy", "bin"])
def test_npy_shards(tmp_path, gpt2, dtype, ending):
    shards = {"train_000001": random_ids(200), "train_000002": random_ids(60).reshape(6, 10), "val_000000": [7, 0]}
    for name, ids in shards.items():
        with (tmp_path / f"web_{name}.{ending}").open("wb") as file:
            np.save(file, np.array(ids, dtype))
    corpus = prepare(tmp_path, gpt2)
    assert corpus.train.tokens.tolist() == [*random_ids(200), *random_ids(60)] and corpus.val.tokens.tolist() == [7, 0]
    os.truncate(tmp_path / f"web_train_000001.{ending}", 200)
    with pytest.raises(UserError, match="000001.*whole"):
        prepare(tmp_path, gpt2)


@pytest.mark.parametrize("array", [np.ones(4), np.array([1, -1]), np.array([{}]), np.ones((2, 3), int, order="F")])
def test_arrays_that_are_not_ids(tmp_path, gpt2, array):
    np.save(tmp_path / "val.npy", array)
    with pytest.raises(UserError, match="val.npy"):
        prepare(tmp_path, gpt2, held_out=True)


def test_a_copy_as_npy_is_not_read_too(chars):
    np.save(chars / "train.npy", np.fromfile(chars / "train.bin", np.uint16))
    assert len(prepare(chars).train) == len(TRAIN)
