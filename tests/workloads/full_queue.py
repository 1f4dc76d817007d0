"""PyTorch products that are never waited for, so that each launch waits for room in the queue."""

import time

import rounds
import torch

torch.manual_seed(0)
matrix = torch.randn(2048, 2048, device="cuda")
product = torch.empty_like(matrix)


def enqueue():
    for _ in range(2000):
        torch.mm(matrix, matrix, out=product)


def finish():
    return bytes(product[0].cpu().numpy())


rounds.hold()
enqueue()
rounds.announce_warm(finish())
if rounds.await_go():
    enqueue()
    began = time.monotonic()
    finish()
    queued_ms = round(1000 * (time.monotonic() - began))
    while rounds.may_go():
        enqueue()
        if not rounds.announce_queued(queued_ms):
            break
    finish()
