"""Each format gives the documents that Python's own writers were given, or is refused by name."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import resource
import shutil
import struct
import subprocess
import tarfile
import zipfile
import zlib
from pathlib import Path

import pytest
from corpora import WITH_BOS, read_back, write
from program import PROGRAM, ROOT, attempt, prose, refused, run, weights

SEEDS = ROOT / "tests/fuzz/seeds"
INTO = {"tokenizer": "byte", "o": "tokens"}


def awkward_texts(seed, count=60):
    generator = random.Random(seed)
    pieces = [*'ab ,;\t\n""\\{}[]é日😀', "NaN", '","', "sep=;"]
    return ["".join(generator.choices(pieces, k=generator.randrange(30))) for _ in range(count)]


def as_table(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def arrow_and_parquet():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    if not (PROGRAM.parent / "libbackspool_parquet.so").exists():
        pytest.skip("this build has no Parquet")
    return arrow, parquet


def as_parquet(rows, schema=None, **options):
    arrow, parquet = arrow_and_parquet()
    file = io.BytesIO()
    parquet.write_table(arrow.Table.from_pylist(rows, schema), file, **options)
    return file.getvalue()


def zstd_frame(blocks):
    """Each block is bytes to store, or a byte and how often it comes."""
    frame = [b"\x28\xb5\x2f\xfd\x00\x38"]
    for block in blocks:
        body, size, kind = (block, len(block), 0) if isinstance(block, bytes) else (*block, 1)
        frame += [(size << 3 | kind << 1).to_bytes(3, "little"), body]
    return b"".join(frame) + b"\1\0\0"


def zstd(data):
    return zstd_frame(data[at : at + 99_000] for at in range(0, len(data), 99_000))


WRITERS = {
    "a.jsonl": as_lines,
    "raw.NDJson": lambda rows: as_lines(rows, ensure_ascii=False),
    "list.json": json.dumps,
    "indented.JSON": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "lines.json": as_lines,
    "objects.json": lambda rows: as_lines(rows, indent=1),
    "strings.json": lambda rows: json.dumps([row["text"] for row in rows]),
    "a.csv": as_table,
    "quoted.CSV": lambda rows: as_table(rows, quoting=csv.QUOTE_ALL),
    "semicolons.csv": lambda rows: as_table(rows, delimiter=";") + ";;\n;;\n",
    "excel.csv": lambda rows: "sep=|\n" + as_table(rows, delimiter="|"),
    "one.csv": lambda rows: as_table([{"text": row["text"]} for row in rows]),
    "a.tsv": lambda rows: as_table(rows, delimiter="\t"),
}
SAVERS = [
    str.encode,
    lambda text: text.removesuffix("\n").encode(),
    lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r\n").encode("utf-16"),
]
PACKERS = {"gz": gzip.compress, "zst": zstd, "XZ": lzma.compress, "bz2": bz2.compress}


def rows_of(texts):
    return [{"id": i, "text": text, "note": 'a "b"'} for i, text in enumerate(texts)]


def joined(texts):
    return "".join(text + "\n" for text in texts)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_its_documents_however_it_is_saved(name, request):
    if name.lower().endswith("sv"):
        request.getfixturevalue("has_tables")
    texts = awkward_texts(name)
    text = WRITERS[name](rows_of(texts))
    files = [write(f"{i}/{name}", save(text)) for i, save in enumerate(SAVERS)]
    files += [write(f"{name}.{end}", pack(SAVERS[3](text))) for end, pack in PACKERS.items()]
    assert read_back(*files) == joined(texts) * len(files)


@pytest.mark.parametrize("name", ["a.jsonl", "list.json", "a.csv"])
def test_records_may_be_longer_than_what_is_read_at_once(name, has_tables):
    texts = [text * 20_000 for text in awkward_texts(1, 6)] + ["é" * 600_000]
    assert read_back(write(name, WRITERS[name](rows_of(texts)))) == joined(texts)


@pytest.mark.parametrize("end", PACKERS)
def test_compressed_files_are_read_whole_or_refused(end):
    text = prose(3000)
    packed = PACKERS[end](text.encode())
    assert read_back(write(f"two.txt.{end}", packed * 2)) == text * 2
    assert read_back("/dev/stdin", input=packed) == text
    assert read_back(write("none.jsonl", PACKERS[end](b"")), write("a.txt", "a")) == "a\n"
    damaged = [packed[:-5], packed[: len(packed) // 2], packed[:12], packed + b"more text"]
    if end != "zst":  # These frames have no checksum.
        stored = gzip.compress(text.encode(), 0) if end == "gz" else packed
        damaged.append(stored[:99] + bytes([stored[99] ^ 1]) + stored[100:])
    for data in damaged:
        refused([f"bad.txt.{end}", "damaged"], "prepare", write(f"bad.txt.{end}", data), **INTO)


def test_zstd_as_its_own_library_writes_it():
    assert read_back(SEEDS / "compressed/two.zst") == read_back(SEEDS / "compressed/two.gz")


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "zstd", "row_group_size": 7}, {"use_dictionary": False}],
    ids=["default", "groups", "plain"],
)
def test_parquet_gives_its_documents(options):
    arrow = pytest.importorskip("pyarrow")
    texts = awkward_texts(2, 99)
    rows = [{"meta": {"a": [1], "b": "c"}, "image": b"\xff", "body": text} for text in texts]
    files = [write("a.Parquet", as_parquet(rows, **options))]
    files.append(write("b.parquet.gz", gzip.compress(Path(files[0]).read_bytes())))
    for i, kind in enumerate([arrow.large_string(), arrow.dictionary("int32", "string")]):
        files.append(
            write(f"{i}.parquet", as_parquet(rows, arrow.schema({"body": kind}), **options))
        )
    assert read_back(*files, text_field="body") == joined(texts) * 4
    refused(["a.Parquet, row 1", "text_field", "body", "meta"], "prepare", files[0], **INTO)


def test_bad_parquet_is_refused():
    data = as_parquet([{"text": "a"}, {"text": None}])
    refused(["a.parquet, row 2", "text"], "prepare", write("a.parquet", data), **INTO)
    refused(["b.parquet", "cut short"], "prepare", write("b.parquet", data[:-9]), **INTO)
    refused(["data_format", "parquet"], "prepare", write("part-0", data), **INTO)


def test_without_the_plugin_the_refusal_converts_the_file():
    pyarrow = pytest.importorskip("pyarrow")
    shutil.copy(SEEDS / "parquet/plain.parquet", "it's.parquet")
    write("libbackspool_parquet.so", "not a library")
    result = attempt("prepare", "it's.parquet", env={"BACKSPOOL_PLUGINS": "."}, **INTO)
    assert result.returncode == 2
    python = Path(pyarrow.__file__).parents[4] / "bin"
    subprocess.run(result.err.split("with: ")[1], shell=True, check=True, env={"PATH": python})
    assert read_back("data.jsonl") == read_back(SEEDS / "jsonl/plain.jsonl")


def test_tables_as_people_type_them(has_tables):
    text = 'id\t text \n\n1\t a 5" nail, "bent" \t\n\t\n2\tlast'
    assert read_back(write("a.tsv", text)) == ' a 5" nail, "bent" \nlast\n'
    assert read_back(write("mac.csv", "id,text\r1,a\r2,b\r")) == "a\nb\n"
    assert read_back(write("typed.csv", 'ID, Text, x\n1, "a, b", 3\n2, c, 4')) == "a, b\nc\n"
    assert read_back(write("joined.csv", "id,text\n1,a\nid,text\n2,b\n")) == "a\nb\n"
    marked = '"id","text"\r\n1,a\r\n'.encode("utf-8-sig")
    assert read_back(write("marked.csv", marked * 2)) == "a\na\n"
    assert read_back(write("misnamed.tsv", "id;text\n1;a, b\n")) == "a, b\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", 'id,text\n1,"two\nlines"\n2,a, b\n', ["a.csv:4", "3 fields", "quotes"]),
        ("a.csv", "text,id\nbroken\nline,1\n", ["a.csv:2", "1 fields"]),
        ("a.csv", "My export\nid,text\n1,a\n", ["a.csv:2", "first row"]),
        ("a.csv", "text\na,\n", ["a.csv:2", "quotes"]),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,b\n', ["a.csv:3", "never closed"]),
        ("a.tsv", 'text\n"Hi," he said\n', ["a.tsv:2", "closing quote"]),
        ("a.csv", "text,text\na,b\n", ["a.csv:1", "two columns"]),
        ("a.csv", "id,Body\n1,a\n", ["a.csv:2", "text_field", "Body"]),
        ("a.csv", "id,text\n1,café\n".encode("cp1252"), ["a.csv:2", "UTF-8"]),
        ("a.csv", "text" + "," * 70_000, ["a.csv:1", "65536 columns"]),
        ("a.json", '[\n{"text": "a"},\n{"text": 5}\n]', ["a.json:3", "string"]),
        ("a.json", '[{"text": "a"}, {"txt": "b"}]', ["a.json:1, record 2", "txt"]),
        ("a.json", '[\n{"text": "a"}\n', ["a.json:3", "end"]),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', ["a.json:2", "comma"]),
        ("a.json", '{"text": "a\n{"text": "b"}\n', ["a.json:1", "not valid JSON"]),
        ("a.json", '{"data": [{"text": "a"}]}', ["a.json:1", "text_field", "data"]),
        ("a.jsonl", '[{"text": "a"}]', ["a.jsonl:1", "data_format to json"]),
        ("a.jsonl", '{"a": -Infinity, "text": "NaN"}\n{"text": NaN}', ["a.jsonl:2", "missing"]),
        ("a.jsonl", '{"text": "a"}\r{"text": "b"}', ["a.jsonl:1", "data_format to json"]),
        ("a.csv", "text,body\n,a\n,b\n", ["a.csv", "empty in every record", "text_field"]),
        ("a.csv", "<!DOCTYPE html>\n<p>No, sorry", ["a.csv", "HTML"]),
        ("a.jsonl.zst", zstd(b"{}").replace(b"\x38", b"\xa8", 1), ["a.jsonl.zst", "--long"]),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n\n{"text": null}'), ["a.jsonl.gz:3"]),
    ],
    ids=range(23),
)
def test_a_bad_record_names_its_line(name, content, words, has_tables):
    refused(words, "prepare", write(name, content), **INTO)
    assert not Path("tokens/train.bin").exists()


@pytest.mark.parametrize("name", ["a.jsonl", "indented.JSON", "a.csv", "semicolons.csv", "a.tsv"])
def test_records_under_another_name_need_data_format(name, has_tables):
    texts = awkward_texts(3)
    data = WRITERS[name](rows_of(texts)).encode()
    kind = name.lower().split(".")[1]
    write("part-00000", data)
    for source in ("part-00000", "/dev/stdin"):
        refused(f"data_format to {kind},", "prepare", source, input=data, **INTO)
        assert read_back(source, input=data, data_format=kind) == joined(texts)
    assert read_back("part-00000", data_format="text") == data.decode()
    assert "data_format" in run("prepare", write("named.txt", data), **INTO).err


def archived():
    tar, zipped = io.BytesIO(), io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w:gz") as archive:
        archive.add(write("a.txt", "text"))
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.write("a.txt")
    return {"a.tar.gz": tar.getvalue(), "a.xlsx": zipped.getvalue()}


def test_what_is_plainly_not_prose_is_refused():
    files = archived() | {
        "page": "\n<!DOCTYPE html>\n<title>Sign in</title>",
        "ids.dat": struct.pack("<99H", *range(99)),
        "ids.npy": b"\x93NUMPY\1\0",
        "table": "name,body\na,b\nc,d\n",
        "typed": "ID, Text\n1, a\n2, b\n",
        "chinese": "编号,内容\n1,甲\n2,乙\n",
        "excel": "sep=|\nid|text\n",
        "no_header": '"3","A title","A story, ""told"" at length."\n' * 5,
        "messages": 'ham\tA 5" nail, bent!\n' * 5,
        "redirect": '<meta http-equiv="refresh" content="0">',
        "twice.txt.gz": gzip.compress(lzma.compress(b"text")),
        "a.txt.lz4": b"\x04\x22\x4d\x18text",
    }
    for name, content in files.items():
        refused([name, "data_format"], "prepare", write(name, content), **INTO)


def test_prose_and_code_are_not_mistaken_for_records():
    texts = [
        "Hello, world\nGoodbye, world\nWell, then\n",
        "Roses are red, my love\n" * 9,
        '"Well," he said, "no."\n' * 9,
        "\tx = 1;\n" * 9,
        "[1] A note.\n",
        '["Quoted" words]\n',
        "{a} is a set\n",
        "<p>One tag</p>\n",
        "\tChapter one\n\tIt began\n\tIt ended\n",
        " " * 256 + "mustard",
        "BZh is no bzip2",
    ]
    texts += [file.read_text() for file in sorted((ROOT / "cli").iterdir())]
    assert read_back(*(write(f"{i}.x", text) for i, text in enumerate(texts))) == joined(texts)


def test_bare_ids_of_32_bits_are_not_read_as_16(tiny):
    ids = random.Random(0).choices(range(300), k=3000)
    keys = {"vocab_size": 300, "max_iters": 2}
    for name, code in {"narrow": "H", "wide": "I", "long": "Q"}.items():
        write(f"{name}.bin", struct.pack(f"<3000{code}", *ids))
    write("wide.BIN.xz", lzma.compress(Path("wide.bin").read_bytes()))
    write("large.bin", struct.pack("<3000I", *(400 * i for i in ids)))
    refused(["wide.bin", "data_format to uint32"], "train", tiny, dataset="wide.bin", **keys)
    refused("data_format to uint32", "train", tiny, dataset="large.bin", vocab_size=128_256)
    for stated in ("auto", "uint32"):
        refused("64 bits", "train", tiny, dataset="long.bin", data_format=stated, **keys)
    run("train", tiny, dataset="narrow.bin", **keys)
    for name in ("wide.bin", "wide.BIN.xz"):
        run("train", tiny, dataset=name, data_format="uint32", out_dir=f"out_{name}", **keys)
        assert weights(f"out_{name}") == weights("out")


def test_a_bin_is_not_misjudged_by_its_start(tiny):
    keys = {"vocab_size": 50_257, "max_iters": 0, "eval_interval": 0, "n_embd": 8}
    for name, text in {"page.bin": "<html>" + "Not found " * 200, "text.bin": "é a" * 500}.items():
        refused(
            [name, "not token ids", "data_format"], "train", tiny, dataset=write(name, text), **keys
        )
    # The first id has the two bytes that gzip begins with.
    write("ids.bin", struct.pack("<1000H", 0x8B1F, *range(999)))
    assert "900 training tokens" in run("train", tiny, dataset="ids.bin", **keys).err


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a\r\nb", "CRLF"),
        ("a\rb", "CR,"),
        ("café".encode("cp1252"), "not UTF-8"),
        ("<html>", "HTML"),
    ],
)
def test_a_text_that_is_taken_as_it_is_gets_a_note(content, words):
    assert words in run("prepare", write("a.txt", content), **INTO).err


def under_a_memory_cap():
    """A sanitizer reserves terabytes, so it goes without."""
    if b"__asan_init" in PROGRAM.read_bytes():
        return {}
    cap = 768 << 20
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, (cap, cap)), "threads": 2}


@pytest.mark.parametrize("end", PACKERS)
def test_a_file_that_expands_without_end_is_refused(tiny, end):
    piece = b"a " * (1 << 20)
    packed = zstd_frame([(b"a", 1 << 17)] * 16) if end == "zst" else PACKERS[end](piece)
    name = write(f"endless.txt.{end}", packed * 2000)
    keys = {"dataset": name, "tokenizer": "byte"} | under_a_memory_cap()
    refused([name, "expands", "256.00 MiB"], "train", tiny, **keys)


def test_parquet_that_expands_without_end_is_refused():
    name = write("huge.parquet", as_parquet([{"text": "a" * (65 << 20)}], compression="zstd"))
    refused(["huge.parquet", "limit"], "prepare", name, **INTO, **under_a_memory_cap())


def test_a_small_parquet_file_cannot_ask_for_gigabytes():
    data = as_parquet([{"text": "a" * 40}], compression="none")
    # Its dictionary's header now counts 2^26 entries, and four letters make room for that.
    one, many = b"\x4c\x15\x02", b"\x4c\x15\x80\x80\x80\xc0\x00"
    damaged = data.replace(one, many, 1).replace(b"a" * 40, b"a" * 36, 1)
    refused(["a.parquet", "512.", "damaged"], "prepare", write("a.parquet", damaged), **INTO)


def test_parquet_decodes_few_large_rows_at_once():
    arrow, parquet = arrow_and_parquet()
    texts = arrow.DictionaryArray.from_arrays([0] * 99, ["Z " * (8 << 20)])
    parquet.write_table(arrow.table({"text": texts}), "a.parquet", store_schema=False)
    keys = {"tokenizer": WITH_BOS, "o": "tokens"} | under_a_memory_cap()
    refused(["row 1:", "no token for 'Z'"], "prepare", "a.parquet", **keys)


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", '\n{"text": "'), ("a.json", '[\n{"text": "'), ("a.csv", 'text\n"')],
)
def test_a_record_past_the_limit_is_refused(name, start, has_tables):
    packer = zlib.compressobj(1, wbits=31)
    write(name, packer.compress(start.encode() + b"a" * (66 << 20)) + packer.flush())
    refused([f"{name}:2", "64.00 MiB"], "prepare", name, **INTO, **under_a_memory_cap())
