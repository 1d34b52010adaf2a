import gzip
import io
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard

from shoestring import UserError
from shoestring.config.settings import DataConfig
from shoestring.data import jsons, tables
from shoestring.data.readers import read_file
from shoestring.data.records import ReadStats


def exchange(*texts):
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n«{}<|im_end|>»\n"
    return "".join(turn.format(*texts[at : at + 2]) for at in range(0, len(texts), 2))


FAQ = 'question,answer\nWhat does a café cost?,"2 €, or ""free"".\nAsk."\nCode?,007\n'
FAQ_LEARNED = [exchange("What does a café cost?", '2 €, or "free".\nAsk.'), exchange("Code?", "007")]
RECORDS = [
    {"question": "What does a café cost?", "answer": '2 €, or "free".\nAsk.'},
    {"question": "Code?", "answer": "007"},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def separated(mark):
    return FAQ.replace("?,", f"?{mark}").replace("n,a", f"n{mark}a")


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer := io.BytesIO())
    return buffer.getvalue()


def with_long_window(data):
    """Packs as `zstd --long=31` does."""
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return packer.compress(data) + packer.flush()


SAVED = {
    "clean.csv": FAQ,
    "bom.csv": "\ufeff" + FAQ,
    "windows.csv": FAQ.replace("\n", "\r\n"),
    "mac.csv": FAQ.replace("\n", "\r"),
    "cp1252.csv": FAQ.encode("cp1252"),
    "utf16.csv": separated("\t").encode("utf-16"),
    "semicolons.csv": separated(";"),
    "hint.csv": "sep=;\n" + separated(";"),
    "spaces.csv": separated(", "),
    "tabs.tsv": separated("\t"),
    "title.csv": "Text\nOur FAQ, 2026\n\n" + FAQ,
    "CASE.CSV": FAQ.replace("question,answer", " QUESTION ,Answers"),
    "gaps.csv": FAQ.replace("Code", ",\n\nCode") + ",\n",
    "joined.csv": FAQ.replace("Code", "\ufeffquestion,answer\nCode"),
    "packed.csv.gz": gzip.compress(FAQ.encode()),
    "clean.jsonl": LINES,
    "bom.jsonl": "\ufeff" + LINES.replace("}\n", "}\r\n\r\n"),
    "frames.jsonl.zst": b"".join(zstandard.compress(line.encode()) for line in LINES.splitlines(True)),
    "indented.jsonl.zst": zstandard.compress(json.dumps(RECORDS, indent=1).encode()),
    "long_window.jsonl.zst": with_long_window(LINES.encode()),
    "notepad.jsonl.txt": LINES,
    "notepad.csv.txt": FAQ,
    "lines.txt": LINES,
    "no_ending": json.dumps(RECORDS, indent=1),
    "comments.csv": "# Exported: 2015-10-22, 09:00\n# Rows: 2, all\n" + FAQ,
    "fenced.csv": f"Here it is, as asked:\n\n```csv\n{FAQ}```\nEnjoy, and ask again!\n",
    "swapped.csv": FAQ.replace("Code?,007", "Answer,ID,Question\n007,2,Code?"),
    "questions.json": json.dumps({record["question"]: record["answer"] for record in RECORDS}),
    "questions.jsonl": [{record["question"]: record["answer"]} for record in RECORDS],
    "array.jsonl": json.dumps(RECORDS),
    "bom.json": "\ufeff" + json.dumps(RECORDS, indent=2),
    "lines.json": LINES,
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "table.parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved_the_same_is_learned(learned, write, name):
    assert learned(write(name, SAVED[name])) == FAQ_LEARNED


def test_the_summary_says_how_a_table_was_read(load, write):
    name = write("faq.csv", ("FAQ\n" + separated(";")).encode("cp1252"))
    corpus = load(name)
    facts = ("2 conversations", "cp1252", '";"', "header on line 2", "question → user, answer → assistant")
    assert all(fact in corpus.summary()[0] for fact in facts)
    assert [place for place, _, _ in corpus.examples()] == ["faq.csv:3", "faq.csv:5"]


def test_cells_and_numbers_stay_as_written(learned, write):
    cells = ["NA", "null", "None", "N/A", "007", "1.10", "1e3", "2024-01-02", " padded "]
    name = write("a.csv", "prompt,completion\n" + "".join(f"?,{cell}\n" for cell in cells))
    assert learned(name) == [exchange("?", cell) for cell in cells]
    name = write("a.jsonl", "".join(f'{{"prompt": "?", "completion": {cell}}}\n' for cell in ("1.10", "1e3", "true")))
    assert learned(name) == [exchange("?", cell) for cell in ("1.10", "1e3", "true")]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Čaj stojí tři"),
        ("cp1251", "one\nКак дела? Хорошо, спасибо"),
        ("cp1254", "Çay üç lira, teşekkür ederim. Yağmur yağıyor."),
        ("cp1257", "Arbata kainuoja tris eurus, ačiū. Žąsis skrenda."),
        ("iso-8859-2", "Dziękuję, są świeże śliwki i gorąca herbata."),
        ("mac-roman", "Le café coûte très cher à Noël."),
        ("gbk", "茶要三块钱，谢谢。"),
        ("utf-16-le", "Tea costs three shells."),
    ],
)
def test_the_encoding_is_detected(learned, write, encoding, text):
    assert learned(write("a.txt", text.encode(encoding))) == [f"{text}<eos>"]


PLAIN_PROSE = "The kettle is on the stove, and there is cake in the tin for those who come early.\n"


def decoded(content):
    [(_, document)] = read_file(io.BytesIO(content), "a.txt", DataConfig(), ReadStats())
    return "".join(document.blocks)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-8", "Page one.\f" + PLAIN_PROSE * 13_000 + "The café’s end."),
        ("utf-8", "id\x01text\n" + PLAIN_PROSE * 13_000 + "The café’s end."),
        ("ascii", "12:00:00 \x1b[32mINFO\x1b[0m served in 5 ms\n" * 50),
        ("ascii", "A short DOS note.\n\x1a"),
        ("cp1252", PLAIN_PROSE * 20 + "Add ½ cup of milk."),
        ("cp1251", PLAIN_PROSE * 500 + "Как дела? Хорошо, спасибо. Чай стоит три рубля.\n" * 9),
        ("iso2022_jp", "お茶は三円です。"),
        ("utf-16-le", "Как дела? Хорошо, спасибо"),
    ],
    ids=["form feed", "separator", "colours", "DOS", "fraction", "late Cyrillic", "escapes", "seven-bit UTF-16"],
)
def test_control_characters_and_long_ascii_do_not_mislead_the_detection(encoding, text):
    assert decoded(text.encode(encoding)) == text


def test_a_stray_byte_far_into_utf8_is_reported_and_garbles_nothing(learned, write):
    lines = '{"text": "Le café coûte très cher."}\n'.encode() * 500
    with pytest.raises(UserError, match=r"a\.jsonl:501: there is a broken character"):
        learned(write("a.jsonl", lines + b'{"text": "\x92"}\n'))
    assert learned("a.jsonl", max_examples=1) == ["Le café coûte très cher.<eos>"]


def test_utf8_stays_utf8_under_a_named_encoding(learned, write):
    write("notes/new.txt", "Dziękuję")
    write("notes/old.txt", "Dziękuję".encode("cp1250"))
    assert learned("notes", encoding="cp1250") == ["Dziękuję<eos>"] * 2


def test_a_named_code_page_does_not_make_a_binary_file_text(load, write):
    with pytest.raises(UserError, match="not a text file"):
        load(write("a.txt", b"PK\x03\x04\x14" + bytes(30)), encoding="cp1250")


@pytest.mark.parametrize(("saved_as", "named"), [("utf-8", None), ("utf-8", "cp1250"), ("cp1250", "cp1250")])
def test_the_first_accent_may_come_late(learned, write, saved_as, named):
    lines = json.dumps({"text": "plain", "unused": "x" * 2**20}) + '\n{"text": "Dziękuję"}'
    assert learned(write("a.jsonl", lines.encode(saved_as)), encoding=named) == ["plain<eos>", "Dziękuję<eos>"]


@pytest.mark.parametrize(
    "text", ["- ✅ Run it with `--trust`", "½ cup", "한국어 텍스트", "x +ZeVnLIqe- y", '<meta charset="cp1252"> café']
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_never_taken_for_anything_else(learned, write, text, encoding):
    assert learned(write("a.md", text.encode(encoding))) == [f"{text}<eos>"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("padding", ["", "a", "ab", "abc"])
def test_a_character_may_straddle_the_first_mebibyte(learned, write, encoding, padding):
    lines = '{"text": "é"}\n{"text": "' + padding + "🙂" * 2**18 + '"}'
    assert learned(write("a.jsonl", lines.encode(encoding)), max_examples=1) == ["é<eos>"]


def test_a_broken_byte_in_a_file_named_as_utf8_is_found(learned, write):
    name = write("a.jsonl", '{"text": "a café"}\n'.encode() + b'{"text": "\xff"}\n')
    with pytest.raises(UserError, match=r"a\.jsonl:2: there is a broken character"):
        learned(name, encoding="utf-8")
    assert learned(name, encoding="utf-8", skip_bad=True) == ["a café<eos>"]


def test_arrow_adds_no_null_arguments(learned, write):
    calls = [{"name": "f", "arguments": arguments} for arguments in ({"n": 1}, {"q": True})]
    records = [{"messages": [TURNS[0], {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records), "a.arrow")
    assert learned(write("a.parquet", parquet(records))) == learned("a.arrow") == learned(write("a.jsonl", records))


def speakers(*pairs):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in pairs]}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "words", "url": "x"}, "words<eos>"),
        ({"inputs": "?", "targets": "!"}, exchange("?", "!")),
        ({"instruction": "Add", "input": "1 2", "output": "3", "text": "all"}, exchange("Add\n\n1 2", "3")),
        ({"instruction": "Greet", "input": "", "output": "Hi"}, exchange("Greet", "Hi")),
        ({"instruction": "2", "output": "b", "history": [["1", "a"]]}, exchange("1", "a", "2", "b")),
        (speakers(("human", "1"), ("gpt", "a"), ("Human", "2"), ("gpt", "b")), exchange("1", "a", "2", "b")),
        (
            speakers(
                ("human", "?"), ("function_call", '{"name": "f", "arguments": {}}'), ("observation", "7"), ("gpt", "!")
            ),
            exchange(
                "?",
                '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
                "<tool_response>\n7\n</tool_response>",
                "!",
            ),
        ),
        (
            {
                "prompt": [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}],
                "completion": [{"role": "assistant", "content": "!"}],
            },
            exchange("ab", "!"),
        ),
    ],
)
def test_schemas(learned, write, record, expected):
    assert learned(write("a.jsonl", [record])) == learned(write("a.json", json.dumps(record))) == [expected]


def test_natural_instructions(load, learned, write):
    for task in "abc":
        instances = [{"id": "1", "input": "in", "output": [task, "other"]}]
        write(f"ni/tasks/{task}.json", json.dumps({"Definition": ["Do it."], "Instances": instances, "URL": ["x"]}))
    write("ni/splits/default/train_tasks.txt", "b\na\n")
    write("ni/splits/default/test_tasks.txt", "c\n")
    assert learned("ni") == [exchange("Do it.\n\nin", task) for task in "ba"]
    assert "Natural Instructions" in load("ni").summary()[0]
    assert len(load("ni", test_holdout=0.1).held_out("test", True)["ni"]) == 1


@pytest.mark.parametrize("header", ["English,French", "question,answer,response"])
def test_an_ambiguous_table_lists_its_columns_and_names_the_flag(learned, write, header):
    names = header.split(",")
    write("a.csv", f"Title\n{header}\n" + ",".join("xyz"[: len(names)]))
    with pytest.raises(UserError, match=f"a.csv:2: .*{', '.join(names)}.*--columns"):
        learned("a.csv")
    assert learned("a.csv", write("b.jsonl", [{"text": "t"}]), columns=names[:2]) == [exchange("x", "y"), "t<eos>"]
    assert learned("a.csv", columns=names[1].upper()) == ["y<eos>"]
    with pytest.raises(UserError, match="--columns asks for nope"):
        learned("b.jsonl", columns="nope")


def test_rows_with_half_missing_are_counted(load, write):
    summary = "\n".join(load(write("a.csv", "q,a\n1,one\n2,\n,three\n")).summary())
    assert "1 skipped, with no reply (a.csv:3)" in summary
    assert "1 skipped, with no prompt (a.csv:4)" in summary


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": oops}', "not valid JSON at column 10"),
        (b'{"txet": "a"}', "columns: txet"),
        (b'{"text": ["a"]}', "text must be text"),
        (b'{"text": "a\\ud800"}', "broken character"),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', "role 'narrator'"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "not text"),
        (b'{"messages": [' + b"{}," * 2000 + b"{}]}", "limit of 2,000"),
        (b'{"text": "a", "x": ' + b"[" * 101 + b"]" * 101 + b"}", "limit of 100 levels"),
        (b"[" * 10**5, "limit of 100 levels"),
        (b"7", "must be an object"),
    ],
    ids=range(10),
)
def test_a_bad_record_is_named_or_skipped_and_counted(load, write, line, reason):
    name = write("a.jsonl", b'{"text": "one"}\n\n' + line + b'\n{"text": "two"}\n')
    with pytest.raises(UserError, match=f"^a.jsonl:3: .*{reason}"):
        load(name)
    corpus = load(name, skip_bad=True)
    assert len(list(corpus.examples())) == 2
    assert "1 skipped, unreadable (a.jsonl:3)" in "\n".join(corpus.summary())


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00ff\nsize 12345\n"
BROKEN = {
    "comma.csv": ('q,a\n"two\nlines",x\nwhy, oh why,y\n', "comma.csv:4: the row has 3 cells"),
    "quote.csv": ('q,a\n1,x\n2,"open\n3,z\n', "quote.csv:3: a cell opens with a double quote"),
    "syntax.json": ('[\n {"text": "a"},\n {"text": oops}\n]', "syntax.json:3: not valid JSON at column 11"),
    "wrapped.json": ('{"data": [\n {"text": "a"},\n {"txet": "b"}\n]}', "wrapped.json:3: .*txet"),
    "tags.json": ('{"title": "a", "tags": ["b"]}', "tags.json has nothing to score: .*like settings; see --columns"),
    "splits.json": ('{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "splits.json:1: .*columns: train, test"),
    "paper.pdf": ("%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n", "paper.pdf: this is a PDF"),
    "letter.txt": ("{\\rtf1\\ansi Dear all}", "letter.txt: this is an RTF"),
    "book.txt": (LFS_POINTER, "book.txt: .*git lfs pull"),
    "table.parquet": (LFS_POINTER, "table.parquet: .*git lfs pull"),
    "download.csv": ("<!DOCTYPE html>\n<html>\nbody\nSign in</html>", "download.csv: this is a web page"),
    "short.json": ('[\n {"text": "a"}\n', "short.json:3: .*ends early"),
    "short.txt.gz": (gzip.compress(b"words " * 99)[:-9], "Cannot read short.txt.gz"),
    "short.txt.zst": (zstandard.compress(b"words " * 99)[:-2], "Cannot read short.txt.zst: .*ended before"),
    "short.parquet": (parquet(RECORDS)[:-9], "Cannot read short.parquet"),
    "book.xlsx": (b"PK\x03\x04\x14" + bytes(30), "book.xlsx: this is not a text file"),
    "header.csv": ("q,a\n", "header.csv has nothing to score"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_names_the_cause(load, write, name):
    with pytest.raises(UserError, match=BROKEN[name][1]):
        load(write(name, BROKEN[name][0]))


def test_the_limit_on_a_record_is_not_one_on_the_file(load, write, monkeypatch):
    for module in (jsons, tables):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 2**20)
    huge = "x" * 3 * 2**20
    for name, content in {
        "a.jsonl": [{"text": huge}],
        "a.json": f'[{{"text": "{huge}"}}]',
        "a.csv": f"text\n{huge}",
    }.items():
        with pytest.raises(UserError, match=rf"{name}:\d: the record is over the limit"):
            load(write(name, content))
    records = {str(index): {"text": str(index), "unused": "x" * 50_000} for index in range(70)}
    for shape in (records, list(records.values()), {"data": list(records.values())}):
        corpus = load(write("large.json", json.dumps(shape, indent=0)))
        assert len(list(corpus.examples())) == 70


def test_a_huge_object_keeps_its_questions(learned, write, monkeypatch):
    monkeypatch.setattr(jsons, "MAX_RECORD_CHARS", 2**20)
    answers = {"Tea?": "Yes."} | {f"And {number}?": "x" * 50_000 for number in range(70)}
    assert learned(write("a.json", json.dumps(answers)), max_examples=1) == [exchange("Tea?", "Yes.")]


TURNS = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
REFUSED = {
    "word,meaning\napple,a fruit\nbody,a person\ncat,a pet\n": "columns: word, meaning",
    "word,meaning\nbody,a person\ncat,a pet\n": "columns: word, meaning",
    "word,opposite\nhot,cold\nquestion,answer\nup,down\n": "columns: word, opposite",
    "word\napple\nbody\ncat\n": "columns: word",
    "id,kind,note\n1,image,a photo\n2,text,hello there\n3,video,a clip\n": "columns: id, kind, note",
    ",kind,note\n0,text,hello\n1,video,a clip\n": "columns: kind, note",
    "Question,A,B,C,D,Correct\n2+2?,3,4,5,6,B\n": "columns: Question, A, B",
    "question,option A,option B,answer\n2+2?,3,4,B\n": "columns: question, option A",
    "input,output\nhot,cold\noutput,input\nup,down\n": ":3: this row may be data, or the header",
    "text,label\nhello,a\nsentiment,text\nb,bye\n": ":3: .*header of another table",
    "role,content\nuser,?\nassistant,!\n": "which conversation",
    "chat,role,content\n1,user,?\n2,user,?\n1,assistant,!\n": ":4: chat '1' comes again",
    "chat,role,content\n1,user,?\n,assistant,!\n": ":3: chat is empty",
    "chat,role,content\n1,assistant,!\n1,user,?\n": "newest first",
    "chat,turn,role,content\n1,2,user,?\n1,1,assistant,!\n": ":3: .*order of turn",
    "chat,role,content\n1,customer,?\n1,agent,!\n": "role 'customer'",
}


@pytest.mark.parametrize("table", REFUSED)
def test_a_doubtful_table_is_refused(load, write, table):
    with pytest.raises(UserError, match=REFUSED[table]):
        load(write("a.csv", table))


@pytest.mark.parametrize("title", ["Content,FAQ export", "Text,,", "Questions,Answers,\n,,", "By,me\nOn,Monday"])
def test_a_title_is_not_the_header(learned, write, title):
    assert learned(write("a.csv", f"{title}\nQuestion,Answer,Topic\n?,!,x\n")) == [exchange("?", "!")]
    assert learned(write("b.csv", "Content,FAQ export\nQuestion,Answer\n?,!\n")) == [exchange("?", "!")]


def test_documents_stay_documents(learned, write):
    for table in ("id,text\n1,chat\n2,body\n", "Title\ntext\nchat\nbody\n", "role,text\ndeveloper,chat\ncook,body\n"):
        assert learned(write("a.csv", table)) == ["chat<eos>", "body<eos>"]


def test_turns_are_joined(learned, write):
    one = [exchange("?", "!")]
    assert learned(write("a.json", json.dumps(TURNS, indent=1))) == one
    assert learned(write("b.json", [TURNS, TURNS])) == one * 2
    table = write("a.csv", "Conversation ID,Role,Content\n1,user,?\n1,assistant,!\n2,User,?\n2,Assistant,!\n")
    assert learned(table) == learned(write("a.jsonl", [t | {"id": n} for n in (0, 1) for t in TURNS])) == one * 2
    assert learned(table, columns="content") == ["?<eos>", "!<eos>"] * 2


@pytest.mark.parametrize(
    "dressed",
    [
        "# Exported: 2015-10-22\n{}",
        "# Exported: 2015-10-22\n# By: Ann, of Sales\n\n{}",
        "```csv\n{}```\n",
        "Sure, here it is:\n```\n{}```\nAnything else?\n",
    ],
)
def test_a_table_of_one_column_is_read_as_the_clean_file(learned, write, dressed):
    assert learned(write("a.csv", dressed.format("text\nTea\nCake\n"))) == ["Tea<eos>", "Cake<eos>"]


def test_a_comment_is_not_listed_as_the_columns(load, write):
    with pytest.raises(UserError, match=r"a\.csv:2: .*columns: saying\."):
        load(write("a.csv", "# Exported: 2015-10-22\nsaying\nTea\n"))


def test_a_fence_within_a_cell_is_text(learned, write):
    assert learned(write("a.csv", 'text\n"Run:\n```\nls\n```"\nCake\n')) == ["Run:\n```\nls\n```<eos>", "Cake<eos>"]


@pytest.mark.parametrize("broken", ['"open,x', '"a "b" c\nd, e",x'])
def test_skipping_never_loses_or_invents_rows_after_an_open_quote(load, write, broken):
    rows = [f"{number},x" for number in range(1000)]
    rows[10] = broken
    with pytest.raises(UserError, match=r"a\.csv:12: a cell opens with a double quote"):
        load(write("a.csv", "\n".join(["q,a", *rows])), skip_bad=True)


def test_a_misquoted_row_of_one_line_can_be_skipped(learned, write):
    assert learned(write("a.csv", 'q,a\n"Hi" there,x\n?,!\n'), skip_bad=True) == [exchange("?", "!")]


def test_a_joined_table_with_other_names_is_refused(load, write):
    with pytest.raises(UserError, match=r"a\.csv:3: .*header of another table"):
        load(write("a.csv", "question,answer\n?,!\ncompletion,prompt\n!,?\n"), skip_bad=True)


@pytest.mark.parametrize(("opening", "closing"), [('1,"oops', '2,size 5"'), ('"oops,1', 'size 5",2')])
def test_an_open_quote_that_a_later_row_closes_does_not_swallow_rows(load, write, opening, closing):
    name = write("a.csv", "\n".join(["q,a", "0,x", opening, *["Tea?,Yes."] * 20, closing]))
    with pytest.raises(UserError, match=r"a\.csv:3: .*takes in what look like the rows below"):
        load(name, skip_bad=True)
    assert "line 3 has a cell that looks like more rows" in load(name, columns=["q", "a"]).summary()[0]


@pytest.mark.parametrize("cell", ["a,b\n1,2\n3,4\n5,6", "Verse\nTea is hot,\nIce is not,\nCake, a lot\nand so, on"])
def test_a_cell_may_hold_a_table_or_verse(learned, write, cell):
    assert learned(write("a.csv", f'q,a\n?,"{cell}"\n')) == [exchange("?", cell)]


def test_a_later_header_is_counted(load, learned, write):
    name = write("a.csv", "q,a\nTea?,Yes.\nq,a\nCake?,No.\na,q\nSoon.,Milk?\n")
    assert learned(name) == [exchange("Tea?", "Yes."), exchange("Cake?", "No."), exchange("Milk?", "Soon.")]
    summary = "\n".join(load(name).summary())
    assert "1 skipped, as a repeated header (a.csv:3)" in summary
    assert "1 skipped, as a header with another order of columns (a.csv:5)" in summary
    turns = "chat,role,content\n1,user,?\n1,assistant,!\n"
    assert learned(write("b.csv", turns + turns.replace("1", "2"))) == [exchange("?", "!")] * 2


def test_a_note_that_begins_with_json_stays_a_note(learned, write):
    note = '{"text": "a"}\nis how a record looks.'
    assert learned(write("a.md", note)) == [f"{note}<eos>"]
