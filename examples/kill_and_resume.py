"""The demo: converts real text, trains on two ranks, kills them mid-epoch, resumes, and compares every loss."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

WORLD_SIZE = 2
KILL_AT = 0.55  # of the epoch

Losses = dict[int, list[float]]  # each rank's loss, by step

console = Console(highlight=False)


def write_corpus(path: Path) -> None:
    """One JSON line for each paragraph of source code in half of Python's standard library."""
    with path.open("w", encoding="utf-8") as corpus:
        for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-m]*.py")):
            for paragraph in module.read_text(encoding="utf-8", errors="replace").split("\n\n"):
                if 16 <= len(paragraph.encode()) <= 512:
                    print(json.dumps({"module": module.stem, "text": paragraph}), file=corpus)


def streamshard(folder: Path, *arguments: str) -> None:
    console.print(f"$ streamshard {' '.join(arguments)}", style="cyan")
    subprocess.run([Path(sysconfig.get_path("scripts")) / "streamshard", *arguments], cwd=folder, check=True)


def start_rank(rank: int, folder: Path, checkpoint: str, store: Path) -> subprocess.Popen[str]:
    # The ranks meet through a file and talk over loopback, so that nothing listens on the network.
    meeting = f"{store.as_uri()}?rank={rank}&world_size={WORLD_SIZE}"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return subprocess.Popen(
        [
            sys.executable,
            Path(__file__).resolve().with_name("train.py"),
            "corpus",
            checkpoint,
            "--init-method",
            meeting,
        ],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def kill(ranks: list[subprocess.Popen[str]]) -> None:
    """Sends SIGKILL to the ranks that still run, and to their workers."""
    for rank in ranks:
        if rank.poll() is None:
            os.killpg(rank.pid, signal.SIGKILL)
    for rank in ranks:
        rank.wait()


def train(folder: Path, checkpoint: str, kill_at: float | None = None) -> Losses:
    """Runs train.py on every rank, to the end of the epoch or until SIGKILL at the fraction `kill_at` of it."""
    store = Path(tempfile.mkdtemp(dir=folder)) / "store"
    ranks = [start_rank(rank, folder, checkpoint, store) for rank in range(WORLD_SIZE)]
    losses: Losses = {}
    try:
        with console.status("starting the ranks") as status:
            for line in ranks[0].stdout:
                report = json.loads(line)
                losses[report["step"]] = report["losses"]
                status.update(f"step {report['step']} of {report['steps']}, loss {report['losses'][0]:.3f}")
                if kill_at is not None and report["step"] == round(kill_at * report["steps"]):
                    kill(ranks)
        expected = 0 if kill_at is None else -signal.SIGKILL
        if any(rank.wait() != expected for rank in ranks) or not losses:
            sys.exit("Training did not run as planned.")
        return losses
    finally:
        kill(ranks)


def show_losses(reference: Losses, killed: Losses, resumed: Losses) -> None:
    table = Table("step", "uninterrupted", "killed", "resumed", title="Loss on ranks 0 and 1")
    last = max(reference)
    for step in sorted(
        {1, last // 4, min(resumed) - 1, min(resumed), max(killed), max(killed) + 1, last * 3 // 4, last}
    ):
        runs = (reference, killed, resumed)
        table.add_row(str(step), *(" ".join(f"{loss:.6f}" for loss in run.get(step, [])) for run in runs))
    console.print(table)


def main(folder: Path) -> None:
    console.rule("1. Convert Python's standard library")
    write_corpus(folder / "stdlib.jsonl")
    streamshard(folder, "convert", "stdlib.jsonl", "-o", "corpus", "--text", "text", "--tokenizer", "bytes")
    streamshard(folder, "info", "corpus")

    console.rule("2. Train for one epoch on two ranks")
    reference = train(folder, "reference.pt")
    last = max(reference)
    console.print(f"{last} steps. The loss fell from {reference[1][0]:.2f} to {reference[last][0]:.2f}.")

    console.rule("3. Train again, and kill both ranks")
    killed = train(folder, "interrupted.pt", kill_at=KILL_AT)
    cursor = torch.load(folder / "interrupted.pt")["data"]["cursor"]
    console.print(f"SIGKILL after step {max(killed)}. The last checkpoint's whole data state, {len(cursor)} bytes:")
    console.print(cursor, style="cyan", markup=False)

    console.rule("4. Resume")
    resumed = train(folder, "interrupted.pt")
    show_losses(reference, killed, resumed)

    if min(resumed) == 1:
        sys.exit("The run started over instead of resuming.")
    if killed | resumed != reference or resumed | killed != reference:
        sys.exit("The losses differ from those of the uninterrupted run.")
    expected, actual = (torch.load(folder / name)["model"] for name in ("reference.pt", "interrupted.pt"))
    if not all(torch.equal(expected[name], actual[name]) for name in expected):
        sys.exit("The final weights differ from those of the uninterrupted run.")
    console.print(f"All {last} steps' losses on both ranks, and the final weights, are equal.", style="bold green")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="streamshard-demo-") as temporary:
        main(Path(temporary))
