"""The same model in PyTorch at its fastest: fused projections, fused attention and the fused AdamW."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed import fsdp
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.step_speed.contestants.protocol import Entry

Attend = Callable[..., torch.Tensor]

_VOCAB_MULTIPLE = 128
"""GPUs multiply far faster by a table that is padded to this."""

_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
"""For rows of one document, the fastest first. PyTorch's own order depends on its release and on cuDNN's."""


def _norm(model: dict[str, Any]) -> nn.Module:
    return (nn.LayerNorm if model["family"] == "gpt2" else nn.RMSNorm)(model["width"], model["norm_epsilon"])


class Block(nn.Module):
    def __init__(self, model: dict[str, Any]) -> None:
        super().__init__()
        width, self.head, self.is_gpt2 = model["width"], model["head_width"], model["family"] == "gpt2"
        self.counts = [model["heads"], model["kv_heads"], model["kv_heads"]]
        self.attention_norm, self.mlp_norm = _norm(model), _norm(model)
        self.qkv = nn.Linear(width, sum(self.counts) * self.head, self.is_gpt2)
        self.output = nn.Linear(model["heads"] * self.head, width, self.is_gpt2)
        self.up = nn.Linear(width, model["mlp_width"] * (1 if self.is_gpt2 else 2), self.is_gpt2)
        self.down = nn.Linear(model["mlp_width"], width, self.is_gpt2)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, attend: Attend) -> torch.Tensor:
        def rope(x: torch.Tensor) -> torch.Tensor:
            a, b = x.chunk(2, -1)
            return x if self.is_gpt2 else torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head)).transpose(1, 2)
        q, k, v = qkv.split(self.counts, 1)
        mixed = attend(rope(q), rope(k), v, enable_gqa=self.counts[0] != self.counts[1])
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        hidden = self.up(self.mlp_norm(x))
        if self.is_gpt2:
            return x + self.down(functional.gelu(hidden, approximate="tanh"))
        gate, up = hidden.chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, model: dict[str, Any], length: int) -> None:
        super().__init__()
        width, head, padding = model["width"], model["head_width"], -model["vocab_size"] % _VOCAB_MULTIPLE
        self.embedding = nn.Embedding(model["vocab_size"] + padding, width)
        self.positions = nn.Embedding(model["max_length"], width) if model["family"] == "gpt2" else None
        self.blocks = nn.ModuleList(Block(model) for _ in range(model["layers"]))
        self.norm = _norm(model)
        self.unembedding = nn.Linear(width, model["vocab_size"] + padding, bias=False)
        if model["tie_embeddings"]:
            self.unembedding.weight = self.embedding.weight
        self.padded_parameters = padding * width * (1 if model["tie_embeddings"] else 2)
        angles = torch.outer(torch.arange(length), model["rope_theta"] ** -(torch.arange(0, head, 2) / head))
        self.cos, self.sin = angles.cos(), angles.sin()
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(
        self, tokens: torch.Tensor, targets: torch.Tensor, positions: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        x = self.embedding(tokens) + self.positions(positions) if self.positions else self.embedding(tokens)
        cos, sin = self.cos[positions][:, None], self.sin[positions][:, None]
        for block in self.blocks:
            x = block(x, cos, sin, attend)
        return self.loss(x, targets)

    def loss(self, x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.unembedding(self.norm(x))
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def attention_for(entry: Entry) -> Callable[[torch.Tensor], Attend]:
    """From a batch's segment ids to its attention. FlexAttention skips blocks, but trains only on GPUs."""
    dense = functional.scaled_dot_product_attention
    causal = functools.partial(dense, is_causal=True)
    make_mask, flexible = torch.compile(create_block_mask), torch.compile(flex_attention)

    def within(segments: torch.Tensor) -> Attend:
        def visible(row: Any, _: Any, query: Any, key: Any) -> Any:
            return (query >= key) & (segments[row, query] == segments[row, key])

        if not entry.is_packed:
            return causal
        if entry.platform == "cpu":
            return functools.partial(
                dense, attn_mask=(segments[..., None] == segments[:, None]).tril()[:, None]
            )
        rows, length = segments.shape
        mask = make_mask(visible, rows, None, length, length, segments.device)
        return functools.partial(flexible, block_mask=mask)

    return within


def shard(entry: Entry, model: Decoder, dtype: torch.dtype) -> None:
    """FSDP2, a block at a time. Weights that stay gathered for the backward pass are its fastest setting."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store = f"file://{entry.rows}.{entry.port}"
    backend, device = ("gloo", "cpu") if entry.platform == "cpu" else ("nccl", "cuda")
    torch.distributed.init_process_group(backend, store, rank=entry.rank, world_size=entry.ranks)
    mesh = torch.distributed.init_device_mesh(device, (entry.ranks,))
    if entry.setting == "compiled":
        model.loss = torch.compile(model.loss)  # type: ignore[method-assign]
        for block in model.blocks:
            block.compile()
    for part in (*model.blocks, model):
        fsdp.fully_shard(
            part, mesh=mesh, reshard_after_forward=False, mp_policy=fsdp.MixedPrecisionPolicy(dtype)
        )


def main(entry: Entry) -> None:
    job, device = entry.job, "cuda" if entry.platform == "gpu" else "cpu"
    settings, is_bf16 = job["optimizer"], job["training"]["precision"] == "bf16"
    torch.manual_seed(0)
    with torch.device(device):
        model = Decoder(job["model"], job["data"]["sequence_length"])
    parameters = sum(weight.numel() for weight in model.parameters()) - model.padded_parameters
    if entry.ranks > 1:
        shard(entry, model, torch.bfloat16 if is_bf16 else torch.float32)
    elif entry.setting == "compiled":
        model.compile()
    optimizer = torch.optim.AdamW(
        model.parameters(),
        settings["learning_rate"],
        (settings["beta1"], settings["beta2"]),
        weight_decay=settings["weight_decay"],
        fused=True,
    )
    attention = attention_for(entry)
    batches = entry.batches()

    def on_device(array: np.ndarray) -> torch.Tensor:
        """A copy from memory that is not pinned can make the host wait for the GPU's last step."""
        tensor = torch.from_numpy(array).long()
        return tensor if device == "cpu" else tensor.pin_memory().to(device, non_blocking=True)

    def run(steps: int) -> float:
        for _ in range(steps):
            batch = {name: on_device(array) for name, array in next(batches).items()}
            positions = batch["positions"] if entry.is_packed else batch["positions"][:1]
            with torch.autocast(device, torch.bfloat16, enabled=is_bf16):
                loss = model(batch["tokens"], batch["targets"], positions, attention(batch["segment_ids"]))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), settings["clip_norm"], foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    with sdpa_kernel(_KERNELS, set_priority=device == "cuda"):
        entry.serve(f"torch {torch.__version__}", parameters, run)


if __name__ == "__main__":
    main(Entry.given())
