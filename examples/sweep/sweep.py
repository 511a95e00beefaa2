"""Trains examples/in-place at several learning rates side by side, and prints each job's last loss."""

import argparse
import re
from pathlib import Path

import elasticjob

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", help="any image with PyTorch")
parser.add_argument("--rates", nargs="+", default=["0.0002", "0.002", "0.02"])
parser.add_argument("-n", "--namespace")
options = parser.parse_args()

client = elasticjob.Client(options.namespace)
script = Path(__file__).parents[1] / "in-place/train.py"
names = {rate: f"sweep-{number}" for number, rate in enumerate(options.rates)}
for rate, name in names.items():
    run = elasticjob.Run(image=options.image, nodes=(1, 2), script=script, args=[f"--lr={rate}", "--epochs=5"])
    client.create(name, run, labels={"sweep": "rates"})

for rate, name in names.items():
    try:
        client.wait(name)
    except elasticjob.JobFailedError as error:
        print(f"rate {rate}: {error}")  # the job stays, with its logs
        continue
    losses = [found[1] for line in client.logs(name, rank=0) if (found := re.search(r"loss (\S+)", line.text))]
    print(f"rate {rate}: loss {losses[-1]}")
    client.delete(name)
