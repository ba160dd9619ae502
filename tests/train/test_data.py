"""Reading fine-tuning data, holding some out, and packing it."""

import csv
import io
import json
import random
import tracemalloc
from datetime import datetime

import datasets
import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from tokenizers.processors import TemplateProcessing

from ds_accel import DsAccelError
from ds_models.records import sources
from ds_models.records.errors import LARGEST_RECORD
from ds_train._data.corpus import Examples, Writer, split
from ds_train._data.encoding import Encoder
from ds_train._data.packing import IGNORED, micro_batches, sequence_of
from ds_train._data.shapes import Shapes
from support.pretrained import WORDS, byte_tokenizer

PAIRS = [('Say "hi", twice', "hi;\nhi"), ("Café?\u2028", "007"), ("=1+1", "NA")]
EXPECTED = [
    (f"<start>user\n{prompt}<end>\n<start>assistant\n{completion}", f"{completion}<end>")
    for prompt, completion in PAIRS
]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]


def read(source, folder, tokenizer=None, length=512, **columns):
    """Each sequence's inputs and targets as text, and the writer."""
    tokenizer, scratch = (
        tokenizer or byte_tokenizer(),
        folder / f"scratch{len([*folder.iterdir()])}",
    )
    scratch.mkdir()
    encoder = Encoder(tokenizer, [], datetime.now())
    writer = Writer(scratch, encoder, Shapes(**columns), WORDS, length, length)
    list(writer.write(str(source), "main"))
    examples = Examples(scratch, writer.summarize("main"))
    texts = [
        (tokenizer.decode(inputs), tokenizer.decode(targets[targets != IGNORED]))
        for inputs, targets in (
            rows.T for rows in examples.sequences(range(examples.summary.count))
        )
    ]
    return texts, writer


def table(delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *PAIRS])
    return text.getvalue()


def dumped(rows, between="\n", **options):
    return between.join(json.dumps(row, ensure_ascii=False, **options) for row in rows)


def chats(key, role, content, names):
    return [
        {key: [{role: name, content: text} for name, text in zip(names, pair, strict=True)]}
        for pair in PAIRS
    ]


QUOTES = '"', '""'
FILES = {
    "plain.csv": table(),
    "semicolons.csv": table(";", (" Prompt", "COMPLETION ")),
    "titled.csv": f"sep=,\nMy data,\n,\n{table()},\n\n",
    "typed.csv": "prompt, completion\n"
    + "\n".join(f'"{a.replace(*QUOTES)}", "{b}"' for a, b in PAIRS),
    "tabs.tsv": table("\t"),
    "from_a_spreadsheet.txt": table("\t"),
    "lines.jsonl": f"\n{dumped(ROWS)}\n \n",
    "no_suffix": dumped(ROWS),
    "indented.jsonl": dumped(ROWS, indent=2),
    "array.json": dumped([ROWS], indent=1),
    "wrapped.json": dumped([{"version": [1], "data": ROWS, "note": {}}], indent=2),
    "messages.jsonl": dumped(chats("messages", "role", "content", ("user", "assistant"))),
    "sharegpt.json": dumped([chats("conversations", "from", "value", ("human", "gpt"))]),
    "alpaca.json": dumped([[{"instruction": a, "input": "", "output": b} for a, b in PAIRS]]),
}


@pytest.mark.parametrize("name", FILES)
def test_records_read_the_same_however_they_were_saved(tmp_path, name):
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        (path := tmp_path / name).write_text(FILES[name], encoding, newline=newline)
        assert read(path, tmp_path)[0] == EXPECTED


def test_parquet_and_data_sets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder := tmp_path / "set").mkdir()
    rows = [
        row | {"picture": b"\xff"}
        for row in chats("messages", "role", "content", ("user", "assistant"))
    ]
    rows[0]["messages"][0]["id"] = 1  # the other messages get a null for it
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(rows[:1]), folder / "test.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for source in (folder / "train.parquet", folder, tmp_path / "saved"):
        assert read(source, tmp_path)[0] == EXPECTED
    assert read(folder, tmp_path)[1].unused() == ['"picture"', '"id in messages"']

    load, asked = datasets.load_dataset, []

    def from_the_hub(name, subset, split):
        asked.append((name, subset))
        return load(str(folder), split=split)

    monkeypatch.setattr(datasets, "load_dataset", from_the_hub)
    assert read("owner/set", tmp_path)[0] == EXPECTED
    assert read("owner/set:small@test", tmp_path)[0] == EXPECTED[:1]
    with pytest.raises(DsAccelError, match=r"cannot read owner/set\.csv: No such file"):
        read("owner/set.csv", tmp_path)
    assert asked == [("owner/set", None), ("owner/set", "small")]


def test_named_columns_a_system_prompt_and_unused_columns(tmp_path):
    (path := tmp_path / "t.csv").write_text("id\x1b,Question,Answer\n1,a,b\n2,c,d\n")
    with pytest.raises(
        DsAccelError, match=r'line 2: .*has "id\\u001b", "Question", "Answer"; name'
    ):
        read(path, tmp_path)
    texts, writer = read(path, tmp_path, prompt="Question", completion="answer", system="Be kind")
    assert texts[1][0].startswith("<start>system\nBe kind<end>\n<start>user\nc<end>")
    assert writer.unused() == ['"id\\u001b"']


def test_alpaca_inputs_labels_and_prompts_that_are_chats(tmp_path):
    turns = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user")]
    rows = [
        {"system": "s", "instruction": "Add", "input": "1 2", "output": 3, "history": [["a", "b"]]},
        {"prompt": turns, "completion": [{"role": "assistant", "content": "z"}]},
    ]
    (path := tmp_path / "rows.jsonl").write_text(dumped(rows))
    alpaca, pair = read(path, tmp_path)[0]
    assert alpaca[0].startswith("<start>system\ns<end>") and "user\nAdd\n\n1 2<end>" in alpaca[0]
    assert (alpaca[1], pair[1]) == ("b<end>3<end>", "z<end>")


def test_without_a_template_texts_may_spell_special_tokens_and_pairs_may_not(tmp_path):
    tokenizer = byte_tokenizer(None)
    start = TemplateProcessing(single="<start> $A", special_tokens=[("<start>", 1)])
    tokenizer.backend_tokenizer.post_processor = start
    rows = [
        {"text": "<start>a<pad><end>"},
        {"text": "a<pad>"},
        {"prompt": "q", "completion": "<end>"},
    ]
    (path := tmp_path / "rows.jsonl").write_text(dumped(rows))
    texts, writer = read(path, tmp_path, tokenizer)
    assert texts == [("<start>a<pad>", "a<pad><end>")] * 2 + [("<start>q\n<end>", "<end><end>")]
    assert writer.summarize("main").targets == 3 + 3 + len("<end>") + 1


@pytest.mark.parametrize("gap", ["\n", " ", "", " " * 70])
def test_plain_text_comes_in_small_pieces_and_whole(tmp_path, monkeypatch, gap):
    monkeypatch.setattr(sources, "_PIECE", 50)
    (path := tmp_path / "book").write_text(f"\n\n{(text := gap.join(['some words'] * 40))}\n")
    pieces = list(sources.read(str(path), Shapes().fits))
    assert "".join(pieces) == text and max(map(len, pieces)) <= 100


@pytest.mark.parametrize("form", [b'{"text": "a"}\n\n%b\n', b'[{"text": "a"},\n\n%b]'])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b'{"text": "a" "b"}', "not JSON"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "a"}', 'has "prompt"'),
        (b'{"text": 3}', "must be a string"),
        (b'"text"', "must be an object"),
        (b'{"messages": {}}', "must be a list"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant's turn"),
        (b'{"messages": [{"role": "gpt", "content": "a"}]}', "role 'gpt'"),
        (b'{"messages": [{"role": "assistant"}]}', '"content" of message 1'),
        (b'{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "0 or 1"),
        (b'{"text": "a \\ud83d"}', "half of a character"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, record, message, form):
    (path := tmp_path / "data.json").write_bytes(form % record)
    with pytest.raises(DsAccelError, match=f"line 3: .*{message}"):
        read(path, tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,\n', 'line 4: "completion" is empty'),
        ("a.csv", b"prompt,completion\na,b,c\n", "line 2: it has 3 cells under 2 columns"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', "line 2: its quotes do not pair up"),
        ("a.csv", b"prompt,completion\ncaf\xe9,b\n", "line 2: this is not UTF-8"),
        ("a.csv", b"prompt,completion,Prompt\na,b,c\n", "two columns are named"),
        ("a.csv", b"prompt,completion\n", "nothing to learn from"),
        ("a.xlsx", b"PK\3\4\0", "not text"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.txt", b"fine\ncaf\xe9", "line 2: this is not UTF-8"),
        ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "a"}]}', '"train" and "test"'),
        ("a.json", b'[{"text": "a"}', "not JSON .*at the end of the file"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(DsAccelError, match=message):
        read(path, tmp_path)


@pytest.mark.parametrize(("name", "form"), [("a.json", '\n{"text": "%s"}'), ("a.csv", "text\n%s")])
def test_a_record_past_the_limit_is_refused(tmp_path, name, form):
    (path := tmp_path / name).write_text(form % ("a" * (LARGEST_RECORD + 10**5)))
    with pytest.raises(DsAccelError, match="line 2: this record is over the limit of 10,000,000"):
        read(path, tmp_path)


@pytest.mark.parametrize("form", ["[%s]", '{"data": [%s]}'])
def test_a_large_file_on_one_line_is_never_held_whole(tmp_path, monkeypatch, form):
    for module in ("json_values", "sources"):
        monkeypatch.setattr(f"ds_models.records.{module}.LARGEST_RECORD", 10**5)
    (path := tmp_path / "a.json").write_text(form % dumped([{"text": "é" * 999}] * 4000, ","))
    tracemalloc.start()
    lengths = [len(row.fields["text"]) for row in sources.read(str(path), Shapes().fits)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lengths == [999] * 4000 and peak < 2_000_000


@pytest.mark.parametrize("seed", range(20))
def test_copies_never_straddle_the_split(seed):
    draw = random.Random(seed)
    keys = np.array(draw.choices(range(draw.choice([1, 2, 5, 1000])), k=draw.randint(1, 90)))
    training, held_out = split(keys)
    assert sorted([*training, *held_out]) == list(range(len(keys))) and len(training)
    assert not {*keys[training]} & {*keys[held_out]}
    assert bool(len(held_out)) == (len({*keys}) > 1)


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_micro_batches_hold_each_token_once_within_their_budget(seed, packs):
    draw, ranks = random.Random(seed), seed % 3 + 1
    lengths = [draw.randint(1, 70) for _ in range(draw.randint(1, 12))]
    sequences = [sequence_of([n] * size, range(size)) for n, size in enumerate(lengths)]
    shares = [micro_batches(sequences, rank, ranks, 50, 1, packs) for rank in range(ranks)]
    seen = []
    for inputs, targets, positions in (batch for share in shares for batch in share):
        counts = targets != IGNORED
        seen += zip(inputs[counts].tolist(), targets[counts].tolist(), strict=True)
        assert inputs.numel() <= 50 or len(inputs[counts].unique()) == 1
        assert positions is None or (counts.all() and positions.equal(targets))
    assert sorted(seen) == [(n, place) for n, size in enumerate(lengths) for place in range(size)]
    assert len({len(share) for share in shares}) == 1
