"""Stands for a service: it answers a small request every 10 ms, and prints how long that takes."""

import statistics
import time

import torch  # type: ignore[import-not-found, unused-ignore]

WIDTH = 1024
REQUESTS_A_LINE = 1000


def main() -> None:
    weights = torch.randn(WIDTH, WIDTH, device="cuda")
    while True:
        latencies = []
        for _ in range(REQUESTS_A_LINE):
            time.sleep(0.01)
            began = time.monotonic()
            (torch.randn(1, WIDTH, device="cuda") @ weights).argmax().item()
            latencies.append(time.monotonic() - began)
        p99 = statistics.quantiles(latencies, n=100)[-1]
        print(f"p99 {p99 * 1000:.2f} ms", flush=True)


if __name__ == "__main__":
    main()
