"""Planned step times, beside runs on this CPU and beside figures that others published."""

import statistics

from benchmarks.planned_jobs.command import Document, llama, run

# Llama 2 has Llama 3.1's layers with a smaller vocabulary, and at 7B a narrower MLP and no grouped queries.
_LLAMA_2 = {"model": {"preset": "llama3.1-70b", "vocab_size": 32000}}
_LLAMA_2_7B = {"model": {"preset": "llama3.1-8b", "vocab_size": 32000, "kv_heads": 32, "mlp_width": 11008}}
_GPT_2 = {"model": {"preset": "gpt2-124m"}}

# Tokens a second are for each chip. Our policy nearest to torchtitan's selective remat is `attention`.
PUBLISHED = {
    "MaxText, Llama 2 70B, 256 v5p": (llama("70B", "v5p 4x8x8", 1024, 4096) | _LLAMA_2, "mfu", 0.65),
    "MaxText, Llama 3.1 70B, 256 v6e": (llama("70B", "v6e 16x16", 512, 8192), "mfu", 0.50),
    "torchtitan, Llama 3.1 8B, 8 H100": (
        llama("8B", "h100 8", 16, 8192, remat="attention"),
        "tokens_per_second",
        6667,
    ),
    "MaxText, Llama 2 7B, 8 H100": (
        llama("8B", "h100 8", 32, 4096) | _LLAMA_2_7B,
        "tokens_per_second",
        11361,
    ),
    "llm.c, GPT-2 124M, one H100": (llama("1B", "h100 1", 64, 1024) | _GPT_2, "tokens_per_second", 468_000),
}


def on_cpu(width: int, length: int, **mesh: int) -> Document:
    return {
        "model": {"layers": 4, "width": width, "heads": 4, "vocab_size": 2048},
        "data": {"train": "builtin:random", "sequence_length": length},
        "training": {"steps": 12, "batch_size": 8, "precision": "f32", "log_every_steps": 1},
        "parallelism": {"mesh": mesh},
        "resources": {"accelerator": "cpu"},
    }


def waiting_share(tokens: int) -> float:
    """Of the time that FSDP over three axes of v5p computes, how much its collectives take."""
    document = llama("70B", "v5p 4x4x4", 64, tokens, remat="none") | {"parallelism": {"mesh": {"fsdp": 64}}}
    (plan,) = run("plan", document)
    return sum(traffic["seconds"] for traffic in plan["collectives"]) / plan["compute_seconds"]


def main() -> None:
    for width, length, mesh in ((256, 128, {"data": 1}), (512, 256, {"fsdp": 2}), (512, 256, {"tensor": 2})):
        document = on_cpu(width, length, **mesh)
        (plan,), rows = run("plan", document), run("train", document)
        ratio = statistics.median(row["tokens_per_second"] for row in rows[2:]) / plan["tokens_per_second"]
        print(f"CPU, width {width}, {mesh}: planned time / measured {ratio:.2f}", flush=True)
    for name, (document, key, published) in PUBLISHED.items():
        (plan,) = run("plan", document)
        planned = plan[key] / (1 if key == "mfu" else plan["devices"])
        ends = (plan[f"{end}_step_seconds"] for end in ("slowest", "fastest"))
        span = " to ".join(f"{planned * plan['step_seconds'] / seconds:,.0f}" for seconds in ends if seconds)
        print(f"{name}: {key} planned {planned:,.2f} {span}, published {published:,}", flush=True)
    for tokens in (512, 850, 1024):
        print(
            f"v5p, FSDP, {tokens} tokens a chip: collectives / compute {waiting_share(tokens):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
