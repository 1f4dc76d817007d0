"""Measures a service beside four batch jobs on one GPU, in each way of sharing it.

It needs an idle GPU with 40 GiB, PyTorch, and mps-shim on PATH. It starts a daemon of its own and
changes no GPU setting. Every process waits for its work and exits by itself.
"""

import argparse
import bisect
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WORKLOADS = Path(__file__).with_name("workloads.py")
JOBS = ["train", "train", "matrices", "matrices"]
# For the jobs to reach their pace before the first request.
LEAD_SECONDS = 1.0
DAEMON_START_SECONDS = 60


@dataclass
class Row:
    name: str
    # The options of `mps-shim run`. None stands for no MPS.
    service: str | None
    jobs: str | None
    job_count: int = len(JOBS)


ROWS = [
    Row("alone", None, None, job_count=0),
    Row("no MPS", None, None),
    Row("plain MPS", "", ""),
    Row("service at high priority", "--priority high", ""),
    Row("jobs at low priority, 20% each", "", "--priority low --gpu-share 20"),
    Row("jobs at low priority, 19% each", "", "--priority low --gpu-share 19"),
]


@contextlib.contextmanager
def daemon(gpu: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="mps-") as directory:
        options = ["--gpu", gpu, "--directory", directory, "--log-level", "warn"]
        with subprocess.Popen(["mps-shim", "daemon", *options]) as process:
            try:
                health = ["mps-shim", "health", "--shim", str(process.pid)]
                deadline = time.monotonic() + DAEMON_START_SECONDS
                while (
                    subprocess.run(health, capture_output=True, check=False).returncode
                    != 0
                ):
                    if process.poll() is not None or time.monotonic() > deadline:
                        sys.exit("the daemon did not start; see its messages above")
                    time.sleep(0.1)
                yield Path(directory)
            finally:
                process.terminate()


class Tenant:
    def __init__(
        self, kind: str, options: str | None, gpu: str, directory: Path
    ) -> None:
        command = [sys.executable, str(WORKLOADS), kind]
        if options is None:
            # The driver runs a process outside MPS if it finds no daemon in this directory.
            variables = {
                "CUDA_MPS_PIPE_DIRECTORY": "/dev/null",
                "CUDA_VISIBLE_DEVICES": gpu,
            }
            variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        else:
            variables = {"CUDA_MPS_PIPE_DIRECTORY": str(directory / gpu)}
            shim = [
                "mps-shim",
                "run",
                "--mps",
                "require",
                "--log-level",
                "warn",
                "--name",
                kind,
            ]
            command = [*shim, *options.split(), "--", *command]
        pipe, environment = subprocess.PIPE, os.environ | variables
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, env=environment
        )

    def tell(self, line: str) -> None:
        print(line, file=self.process.stdin, flush=True)

    def listen(self) -> str:
        line = self.process.stdout.readline() if self.process.stdout else ""
        return line or sys.exit("a workload has failed; see its messages above")

    def dismiss(self) -> None:
        """The end of its input makes it finish its step and leave."""
        if self.process.stdin:
            self.process.stdin.close()


def steps_by(moment: float, ends: list[float]) -> float:
    """Counts a step that is under way in part, since a starved job finishes few."""
    done = min(bisect.bisect(ends, moment), len(ends) - 1)
    return done + (moment - ends[done - 1]) / (ends[done] - ends[done - 1])


def heartbeat_wait(directory: Path) -> float | None:
    listing = subprocess.check_output(
        ["mps-shim", "ps", "--json", "--directory", directory]
    )
    tenants = json.loads(listing)["gpus"][0]["tenants"]
    return next((it["wait_seconds"] for it in tenants if it["name"] == "service"), None)


def measure(row: Row, settings: argparse.Namespace, directory: Path) -> dict[str, Any]:
    service = Tenant("service", row.service, settings.gpu, directory)
    jobs = [
        Tenant(kind, row.jobs, settings.gpu, directory)
        for kind in JOBS[: row.job_count]
    ]
    try:
        for tenant in [service, *jobs]:
            tenant.listen()
        for job in jobs:
            job.tell("go")
        time.sleep(LEAD_SECONDS)
        service.tell(json.dumps([settings.requests, settings.longest]))
        time.sleep(min(settings.longest, settings.requests / 100) * 0.95)
        wait = heartbeat_wait(directory)
        served = json.loads(service.listen())
        for job in jobs:
            job.dismiss()
        worked = [json.loads(job.listen())["step_ends"] for job in jobs]
    finally:
        for tenant in [service, *jobs]:
            tenant.dismiss()
        for tenant in [service, *jobs]:
            tenant.process.wait()
    latencies, began, ended = (
        sorted(served["latencies"]),
        served["began"],
        served["ended"],
    )
    return {
        "row": row.name,
        "requests": len(latencies),
        "median_ms": statistics.median(latencies) * 1000,
        "p99_ms": latencies[(len(latencies) * 99 - 1) // 100] * 1000,
        "steps_a_second": [
            (steps_by(ended, it) - steps_by(began, it)) / (ended - began)
            for it in worked
        ],
        "wait_seconds": wait,
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="0", help="its index (default: 0)")
    parser.add_argument(
        "--requests", type=int, default=1000, help="in each row (default: 1000)"
    )
    parser.add_argument(
        "--longest",
        type=float,
        default=3600,
        metavar="SECONDS",
        help="end a row early after this long; under plain MPS, 1000 requests can take minutes",
    )
    parser.add_argument(
        "--row",
        nargs=2,
        action="append",
        metavar=("SERVICE", "JOBS"),
        help="measure these options in place of the usual rows, as in --row '' '--gpu-share 15'",
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the results here"
    )
    return parser.parse_args()


def main() -> None:
    settings = parse_arguments()
    own_rows = [
        Row(f"{service} | {jobs}", service, jobs)
        for service, jobs in settings.row or []
    ]
    results = []
    print("requests  median ms    p99 ms  steps a second: training, matrices")
    with daemon(settings.gpu) as directory:
        for row in own_rows or ROWS:
            results.append(found := measure(row, settings, directory))
            rates = " ".join(f"{rate:5.2f}" for rate in found["steps_a_second"])
            times = f"{found['median_ms']:10.2f} {found['p99_ms']:9.2f}"
            print(f"{found['requests']:8} {times}  {rates:23}  {row.name}", flush=True)
            if settings.json:
                settings.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
