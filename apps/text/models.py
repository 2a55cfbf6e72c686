"""Two causal language models: (n, length) tokens -> (n, length, vocab_size) next-token logits."""

import needle as ndl
from needle import nn

CONTEXT = 64  # the most tokens that a model sees at once


class Block(nn.Module):
    """A pre-norm transformer block: causal self-attention, then an MLP at each position."""

    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.dense_norm = nn.LayerNorm(width, bias=False)
        self.dense_in = nn.Linear(width, 4 * width, bias=False)
        self.dense_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: ndl.Tensor) -> ndl.Tensor:
        n, length, width = x.shape
        queries, keys, values = (
            part.reshape(n, length, self.heads, -1).transpose(1, 2)
            for part in self.attention_in(self.attention_norm(x)).split(width, 2)
        )
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).reshape(n, length, width))
        return x + self.dense_out(nn.functional.gelu(self.dense_in(self.dense_norm(x))))


class GPT(nn.Module):
    def __init__(self, vocab_size: int, width: int = 128, depth: int = 4, heads: int = 4) -> None:
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # The 2 * depth residual branches all add to x, so their last layers start smaller.
                std = 0.02 / (2 * depth) ** 0.5 if "_out" in name else 0.02
                weight.data = ndl.randn(weight.shape) * std

    def forward(self, tokens: ndl.Tensor) -> ndl.Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.norm(self.blocks(x)) @ self.tokens.weight.T


class LSTM(nn.Module):
    def __init__(self, vocab_size: int, width: int = 200, depth: int = 2) -> None:
        self.tokens = nn.Embedding(vocab_size, width)
        self.lstm = nn.LSTM(width, width, depth, batch_first=True)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, tokens: ndl.Tensor) -> ndl.Tensor:
        outputs, _ = self.lstm(self.tokens(tokens))
        return self.head(outputs)


MODELS = {"gpt": GPT, "lstm": LSTM}
