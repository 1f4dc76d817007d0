"""The tenants of sharing.py: `workloads.py service|train|matrices`.

Each warms up, prints `ready`, and waits for a line of input. It then works, waits for the GPU,
prints its timings as JSON, and exits by itself.
"""

import json
import select
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

REQUEST_INTERVAL = 0.01
MATRIX_SIDE = 8192
PRODUCTS_A_STEP = 20
Step = Callable[[], None]


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> Any:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = 4 * width
        self.path = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(),
            convolution(width, width, 3, stride),
            nn.ReLU(),
            convolution(width, outputs, 1),
        )
        is_reshaped = inputs != outputs
        self.shortcut = (
            convolution(inputs, outputs, 1, stride) if is_reshaped else nn.Identity()
        )

    def forward(self, features: Any) -> Any:
        return torch.relu(self.path(features) + self.shortcut(features))


def resnet50() -> Any:
    layers = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            layers.append(
                Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1)
            )
            inputs = 4 * width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)]
    return nn.Sequential(*layers, *head).cuda()


def service() -> Step:
    model = resnet50().half().eval().requires_grad_(False)
    image = torch.randn(1, 3, 224, 224, device="cuda", dtype=torch.half)
    model(image)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(image)
    return lambda: graph.replay()


def train() -> Step:
    model = resnet50()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    images = torch.randn(128, 3, 224, 224, device="cuda")
    labels = torch.randint(1000, (128,), device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


def matrices() -> Step:
    matrix = torch.randn(MATRIX_SIDE, MATRIX_SIDE, device="cuda", dtype=torch.bfloat16)

    def step() -> None:
        for _ in range(PRODUCTS_A_STEP):
            torch.mm(matrix, matrix)

    return step


def finish(step: Step) -> float:
    step()
    torch.cuda.synchronize()
    return time.monotonic()


def serve(step: Step, requests: int, longest_seconds: float) -> dict[str, Any]:
    latencies: list[float] = []
    first = due = time.monotonic()
    while len(latencies) < requests and due - first < longest_seconds:
        time.sleep(max(0, due - time.monotonic()))
        began = time.monotonic()
        ended = finish(step)
        latencies.append(ended - began)
        due = max(due + REQUEST_INTERVAL, ended)
    return {"latencies": latencies, "began": first, "ended": time.monotonic()}


def work_until_told(step: Step) -> dict[str, Any]:
    ends = [time.monotonic()]
    while not select.select([sys.stdin], [], [], 0)[0]:
        ends.append(finish(step))
    return {"step_ends": [*ends, finish(step)]}


def main() -> None:
    step = {"service": service, "train": train, "matrices": matrices}[sys.argv[1]]()
    for _ in range(2):
        finish(step)
    print("ready", flush=True)
    # The service's line has its number of requests and its time limit. No line calls the run off.
    if line := sys.stdin.readline():
        is_service = sys.argv[1] == "service"
        print(
            json.dumps(
                serve(step, *json.loads(line)) if is_service else work_until_told(step)
            )
        )


if __name__ == "__main__":
    main()
