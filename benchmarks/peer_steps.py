"""Times a greedy decoding step of other engines at batch 1, with random weights and synthetic acceptance.

It needs torch and transformers, but not jax. Each of these engines (a peer) runs in its own process. All compile at
once, so the device must hold all their models. They are then timed one at a time. The output has the format of
`jaxspec bench step --json`.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from peers.case import Case, read_config
from peers.processes import run_one_at_a_time

PEERS = ("transformers", "torch", "torch-eagle3")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="the engines to run")
    parser.add_argument("--shape", default="llama-3.1-8b", help="a shape's name, or a folder with a config.json")
    parser.add_argument("--drafter", default="eagle3-llama-3.1-8b", help="the shape of torch-eagle3's drafter")
    parser.add_argument("--depth", type=int, default=3, help="drafts in a step of torch-eagle3")
    parser.add_argument("--acceptance-length", type=float, default=2.6, help="synthetic tokens per step")
    parser.add_argument("--context", type=int, default=1024, help="tokens before the first step")
    parser.add_argument("--steps", type=int, default=100, help="steps in each timed run")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for testing this script")
    parser.add_argument("--limit", type=float, default=240, help="seconds for a peer to load and compile")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    arguments = parser.parse_args()
    case = Case(**{field.name: getattr(arguments, field.name) for field in fields(Case)})
    if min(case.depth, case.context, case.acceptance_length) < 1 or case.steps < 3:
        parser.error("--depth, --context and --acceptance-length must be at least 1, and --steps at least 3")
    try:
        read_config(case.shape)
        read_config(case.drafter)
        if arguments.json:
            arguments.json.open("a").close()  # An unwritable path fails here, before the benchmark runs.
    except (ValueError, OSError) as error:
        parser.error(str(error))

    jobs = {peer: functools.partial(prepare, peer, case) for peer in arguments.peers}
    rows = []
    for row in run_one_at_a_time(jobs, arguments.limit):
        print(json.dumps(row), flush=True)
        rows.append(row)
        if arguments.json:
            arguments.json.write_text(json.dumps(rows, indent=2) + "\n")
    sys.exit(len(rows) < len(jobs))


def prepare(peer: str, case: Case) -> Callable[[], dict[str, Any]]:
    from peers import timing  # This imports torch, which only the peers' processes need.

    engine, _, drafts = peer.partition("-")
    return timing.prepare(engine, case if drafts else replace(case, drafter="none", depth=0))


if __name__ == "__main__":
    main()
