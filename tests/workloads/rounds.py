"""The shape that every workload here shares. None of them knows about the shim."""

import contextlib
import hashlib
import json
import os
import socket
import time

GO = os.environ.get("GO")
WITNESS = os.environ.get("WITNESS")
LONGEST_QUEUE_SECONDS = 2


def hold():
    """Has the witness, if there is one, keep this process's GPU memory mapped past its death."""
    if not WITNESS:
        return
    descriptors = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{number}").endswith("dev/nvidia-uvm"):
                descriptors.append(int(number))
    request = {"request": "hold", "name": "python", "queue": LONGEST_QUEUE_SECONDS}
    link = socket.socket(socket.AF_UNIX)
    link.connect(WITNESS)
    socket.send_fds(link, [json.dumps(request).encode()], descriptors)
    answer = json.loads(link.recv(4096))
    if "Ok" not in answer:
        raise RuntimeError(answer)
    link.detach()  # Its end tells the witness of this process's death.


def announce_queued(milliseconds):
    """False if nobody listens any more. To raise then would end the context with work in flight."""
    try:
        os.write(1, f"queued_ms={milliseconds}\n".encode())
    except BrokenPipeError:
        return False
    return True


def announce_warm(result):
    # One write, since several ranks share this stream.
    os.write(1, f"warm digest={hashlib.sha256(result).hexdigest()[:16]}\n".encode())


def may_go():
    return GO and os.path.exists(GO)


def await_go():
    """False if no go will ever come."""
    while GO and not may_go():
        time.sleep(0.01)
    return bool(GO)


def run(enqueue, finish):
    """Warms up, waits for the file $GO, and then works for as long as that file exists.

    `enqueue` queues one round of GPU work. `finish` waits for it, and returns its result as bytes.
    """
    hold()
    for _ in range(3):
        began = time.monotonic()
        enqueue()
        result = finish()
        round_ms = round(1000 * (time.monotonic() - began))
    announce_warm(result)

    await_go()
    is_heard = True
    while is_heard and may_go():
        began = time.monotonic()
        enqueue()
        left_ms = max(0, round_ms - round(1000 * (time.monotonic() - began)))
        is_heard = announce_queued(left_ms)
        finish()
        round_ms = round(1000 * (time.monotonic() - began))
