"""Reads Hugging Face's streaming datasets through a Stream, whole and then with a stop after every few steps.

It prints, for each way of making the dataset, the samples of both runs and how many the second has read. Then
it prints what is said of going on with other datasets.
"""

import json
import sys
from pathlib import Path

import datasets
import pyarrow.parquet

import elasticjob

folder, reads = Path(sys.argv[1]), []
for number, (start, end) in enumerate([(0, 50), (50, 90), (90, 150), (150, 200)]):
    rows = [{"id": index} for index in range(start, end)]
    (folder / f"{number}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{number}.parquet", row_group_size=16)


def load(kind, reverse=False):
    files = sorted(map(str, folder.glob(f"*.{kind}*")), reverse=reverse)
    return datasets.load_dataset(kind, data_files=files, split="train", streaming=True, cache_dir=folder / "cache")


def counted(row):
    reads.append(row)
    return row


def doubled(rows):
    return {"id": [index + extra for index in rows["id"] for extra in (0, 1000)]}


DATASETS = {
    "json": lambda: load("json").map(counted),
    "parquet": lambda: load("parquet").map(counted),
    "as tensors": lambda: load("parquet").with_format("torch"),
    "filtered": lambda: load("parquet").filter(lambda row: row["id"] % 3),
    "mapped in batches": lambda: load("json").map(doubled, batched=True, batch_size=7),
    "shuffled": lambda: load("json").shuffle(seed=1, buffer_size=20),
    "skipped": lambda: load("parquet").skip(30),
}


def steps(dataset, stop_every, **options):
    state, found = elasticjob.State(), []
    state._replica.begin(0)
    stream = elasticjob.Stream(state, dataset, global_batch_size=8, epochs=2, **options)
    while True:
        for batch in stream:
            found.append(batch["id"].tolist())
            state._replica.commit()
            if state.step % stop_every == 0:
                break
        else:
            return found


def refusal_of(other):
    positions = {}
    for dataset in (load("json"), other):
        state = elasticjob.State()
        state._replica.positions = positions
        state._replica.begin(0)
        try:
            next(iter(elasticjob.Stream(state, dataset, global_batch_size=8)))
        except ValueError as error:
            return str(error)
        state._replica.commit()
        positions = state._replica.positions
    return ""


results = {}
for name, make in DATASETS.items():
    whole = steps(make(), 10**6)
    reads.clear()
    results[name] = {
        "expected": [int(row["id"]) for row in make()],
        "whole": whole,
        "stopped": reads.clear() or steps(make(), 3),
        "reads": len(reads),
        "with workers": steps(make(), 25, num_workers=2),
    }
others = [load("json", reverse=True), load("json").filter(lambda row: row["id"] % 3), load("json")]
print(json.dumps([results, list(map(refusal_of, others))]))
