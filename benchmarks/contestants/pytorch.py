"""The same Llama in PyTorch at its fastest: fused projections, fused attention and the fused AdamW."""

import json
import sys
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.contestants.protocol import serve


class Block(nn.Module):
    def __init__(self, model: dict[str, Any]) -> None:
        super().__init__()
        width, self.head = model["width"], model["head_width"]
        self.counts = [model["heads"], model["kv_heads"], model["kv_heads"]]
        self.attention_norm = nn.RMSNorm(width, model["norm_epsilon"])
        self.qkv = nn.Linear(width, sum(self.counts) * self.head, bias=False)
        self.output = nn.Linear(model["heads"] * self.head, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, model["norm_epsilon"])
        self.gate_up = nn.Linear(width, 2 * model["mlp_width"], bias=False)
        self.down = nn.Linear(model["mlp_width"], width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def rope(x: torch.Tensor) -> torch.Tensor:
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head)).transpose(1, 2)
        q, k, v = qkv.split(self.counts, 1)
        grouped = self.counts[0] != self.counts[1]
        mixed = functional.scaled_dot_product_attention(
            rope(q), rope(k), v, is_causal=True, enable_gqa=grouped
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, model: dict[str, Any], length: int) -> None:
        super().__init__()
        width, head = model["width"], model["head_width"]
        self.embedding = nn.Embedding(model["vocab_size"], width)
        self.blocks = nn.ModuleList(Block(model) for _ in range(model["layers"]))
        self.norm = nn.RMSNorm(width, model["norm_epsilon"])
        self.unembedding = nn.Linear(width, model["vocab_size"], bias=False)
        if model["tie_embeddings"]:
            self.unembedding.weight = self.embedding.weight
        angles = torch.outer(torch.arange(length), model["rope_theta"] ** -(torch.arange(0, head, 2) / head))
        self.cos, self.sin = angles.cos(), angles.sin()
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = self.unembedding(self.norm(x))
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def main() -> None:
    job, is_compiled = json.loads(sys.argv[1]), sys.argv[2] == "compiled"
    settings, length = job["optimizer"], job["data"]["sequence_length"]
    torch.manual_seed(0)
    model = Llama(job["model"], length)
    optimizer = torch.optim.AdamW(
        model.parameters(),
        settings["learning_rate"],
        (settings["beta1"], settings["beta2"]),
        weight_decay=settings["weight_decay"],
        fused=True,
    )
    forward = torch.compile(model) if is_compiled else model

    def run(steps: int) -> float:
        for _ in range(steps):
            tokens = torch.randint(job["model"]["vocab_size"], (job["training"]["batch_size"], length + 1))
            with torch.autocast("cpu", torch.bfloat16, enabled=job["training"]["precision"] == "bf16"):
                loss = forward(tokens)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), settings["clip_norm"], foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    serve(f"torch {torch.__version__}", sum(weight.numel() for weight in model.parameters()), run)


if __name__ == "__main__":
    main()
