"""Times SmolLM2-135M's tokens and prompts in Plugbay and in ONNX Runtime, and finds peak memory.

python decoding.py [KIND...]
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import smollm2
import staging
from decoders import OrtSession, PlugbaySession, Session, SharedCacheSession
from downloaded import downloaded

KINDS = ("float32", "float16", "int4")
ROUNDS = 7
# In each round. The rounds go on from one another, so that no length comes back.
TOKENS = 7


def seconds(session: Session, tokens: Sequence[int]) -> float:
    began = time.perf_counter()
    session.predict(tokens)
    return time.perf_counter() - began


def token(session: Session) -> float:
    return statistics.median(seconds(session, [it]) for it in smollm2.tokens(TOKENS))


def prompt(session: Session) -> float:
    start = session.state
    taken, session.state = seconds(session, smollm2.tokens(512)), start
    return taken


def compare(kind: str, threads: int) -> None:
    model = downloaded(f"smollm2-{kind}").model
    peer = OrtSession(model, threads)
    sessions: list[Session] = [PlugbaySession(model, threads), peer]
    # Only GroupQueryAttention can write into a cache that has spare room, as genai has it do.
    if kind == "int4":
        sessions.append(SharedCacheSession(model, threads, 2048 + ROUNDS * TOKENS))
    empty = [session.state for session in sessions]
    works = [("A prompt of 512", 0, prompt)]
    works += [(f"A token after {past:,}", past, token) for past in (32, 2048)]
    for name, past, measure in works:
        for session, state in zip(sessions, empty, strict=True):
            session.state = state
            session.predict(smollm2.tokens(past or 512))
            session.state = session.state if past else state
        rounds = []
        for _ in range(ROUNDS):
            times = []
            for session in sessions:
                # The other side's threads stop spinning meanwhile.
                time.sleep(0.1)
                times.append(measure(session) * 1e3)
            rounds.append(times)
        ours, *peers = zip(*rounds, strict=True)
        theirs = min(peers, key=statistics.median)
        ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        cells = " | ".join(f"{statistics.median(it):.1f} ms" for it in (ours, theirs))
        print(f"| {name}, {kind} | {threads} | {cells} | {ratio:.2f} |", flush=True)


def peak_mib(runtime: str, model: Path, length: int) -> float:
    """The peak resident size of a new process that reads a prompt and gives 32 tokens."""
    program = (
        "import sys, pathlib, decoders; runtime, model, length = sys.argv[1:];"
        "session = getattr(decoders, runtime)(pathlib.Path(model), 2);"
        "session.generate(range(100, 100 + int(length)), 32);"
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    path = {"PYTHONPATH": f"{staging.FOLDER}:{Path(smollm2.__file__).parent}"}
    command = [sys.executable, "-c", program, runtime, str(model), str(length)]
    return int(subprocess.check_output(command, env=path)) / 1024


def main() -> None:
    sys.path.insert(0, str(staging.stage()))
    kinds = sys.argv[1:] or KINDS
    print("| Work | Threads | Plugbay | ONNX Runtime | Ratio |\n|---|---|---|---|---|")
    for kind in kinds:
        for threads in (1, 2):
            compare(kind, threads)
    print("\n| Peak memory | Plugbay | ONNX Runtime | Ratio |\n|---|---|---|---|")
    for kind in kinds:
        for length in (32, 512):
            model = downloaded(f"smollm2-{kind}").model
            ours, theirs = (peak_mib(it, model, length) for it in ("PlugbaySession", "OrtSession"))
            cells = f"{ours:.0f} MiB | {theirs:.0f} MiB | {ours / theirs:.2f}"
            print(f"| {kind}, after a prompt of {length} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
