"""apps/language_model.py in PyTorch. It runs eagerly, which is faster here than torch.compile."""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

CONTEXT, BATCH, SCORING_BATCH = 64, 12, 64
PEAK_LR, WARM_UP, DECAY_STEPS = 0.001, 100, 2000


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.dense_norm = nn.LayerNorm(width, bias=False)
        self.dense_in = nn.Linear(width, 4 * width, bias=False)
        self.dense_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        n, length, width = x.shape
        queries, keys, values = (
            part.view(n, length, self.heads, -1).transpose(1, 2)
            for part in self.attention_in(self.attention_norm(x)).split(width, 2)
        )
        found = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.attention_out(found.transpose(1, 2).reshape(n, length, width))
        return x + self.dense_out(F.gelu(self.dense_in(self.dense_norm(x))))


class GPT(nn.Module):
    def __init__(self, vocabulary: int, width: int = 128, depth: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / (2 * depth) ** 0.5 if "_out" in name else 0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return F.linear(self.norm(self.blocks(x)), self.tokens.weight)


class LSTM(nn.Module):
    def __init__(self, vocabulary: int, width: int = 200, depth: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, depth, batch_first=True)
        self.head = nn.Linear(width, vocabulary)
        nn.init.kaiming_uniform_(self.head.weight)  # as needle's Linear starts
        nn.init.zeros_(self.head.bias)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.tokens(tokens))[0])


MODELS = {"gpt": GPT, "lstm": LSTM}


def loss_at(model: nn.Module, tokens: np.ndarray, starts: np.ndarray, how: str) -> torch.Tensor:
    windows = torch.from_numpy(tokens[starts[:, None] + np.arange(CONTEXT + 1)])
    logits = model(windows[:, :-1]).flatten(0, 1)
    return F.cross_entropy(logits, windows[:, 1:].flatten(), reduction=how)


def train(model: nn.Module, tokens: np.ndarray, steps: int) -> list[float]:
    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if w.ndim == 2], "weight_decay": 0.1},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer, history = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True), []
    for step in range(1, steps + 1):
        angle = math.pi * min(1, (step - WARM_UP) / (DECAY_STEPS - WARM_UP))
        share = step / WARM_UP if step <= WARM_UP else 0.55 + 0.45 * math.cos(angle)
        for group in optimizer.param_groups:
            group["lr"] = PEAK_LR * share
        loss = loss_at(model, tokens, np.random.randint(len(tokens) - CONTEXT, size=BATCH), "mean")
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        history.append(loss.item())
    return history


@torch.inference_mode()
def validate(model: nn.Module, tokens: np.ndarray) -> float:
    starts, padded = np.arange(0, len(tokens) - 1, CONTEXT), np.pad(tokens, (0, CONTEXT))
    batches = np.split(starts, range(SCORING_BATCH, len(starts), SCORING_BATCH))
    losses = torch.cat([loss_at(model, padded, batch, "none") for batch in batches])
    return losses[: len(tokens) - 1].mean().item()


@torch.inference_mode()
def sample(model: nn.Module, tokens: list[int], length: int, temperature: float) -> list[int]:
    for _ in range(length):
        logits = model(torch.tensor([tokens[-CONTEXT:]]))[0, -1].numpy()
        noise = np.random.gumbel(scale=temperature, size=len(logits))
        tokens = [*tokens, int(np.argmax(logits + noise))]
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", choices=MODELS, default="gpt")
    for flag, default in ("--steps", 2000), ("--seed", 0), ("--length", 500):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.manual_seed(options.seed)
    np.random.seed(options.seed)

    text = options.text.read_text(encoding="utf-8-sig")
    characters = sorted(set(text))
    numbers = {character: i for i, character in enumerate(characters)}
    tokens = np.fromiter(map(numbers.__getitem__, text), np.int64)
    training, validation = np.split(tokens, [int(0.9 * len(tokens))])

    model = MODELS[options.model](len(characters))
    train(model, training, options.steps)
    print(f"validation loss {validate(model.eval(), validation):.4f}", flush=True)
    print("".join(characters[i] for i in sample(model, [int(tokens[0])], options.length, 0.8)))


if __name__ == "__main__":
    main()
