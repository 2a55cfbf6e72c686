"""A language model in PyTorch's idioms. It prints its losses, and draws only from `rng`."""

import io
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

rng = np.random.default_rng(0)
TEXT, CONTEXT, WIDTH = b"the rain in spain stays mainly in the plain. " * 2, 8, 16


class Windows(Dataset[tuple]):
    def __len__(self):
        return len(TEXT) - CONTEXT

    def __getitem__(self, i):
        codes = torch.LongTensor(list(TEXT[i : i + CONTEXT + 1]))
        targets = codes[1:].clone()
        targets[targets == ord(" ")] = -100
        return codes[:-1], targets


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(128, WIDTH)
        self.recur = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.qkv, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 128, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("later", torch.ones(CONTEXT, CONTEXT).triu(1).bool(), persistent=False)

    def forward(self, codes):
        x, _ = self.recur(self.embed(codes))
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q.bmm(k.transpose(1, 2)).div(math.sqrt(WIDTH))
        x = x + scores.masked_fill_(self.later, -math.inf).softmax(-1) @ v
        return self.head(self.norm(x))


def start():
    model = Model().to(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    for p in model.parameters():
        p.data.copy_(torch.from_numpy(rng.normal(0, 0.2, p.shape)))
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return model, torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


def train(model, optimizer):
    for step, (codes, targets) in enumerate(DataLoader(Windows(), batch_size=8)):
        loss = F.cross_entropy(model(codes).view(-1, 128), targets.view(-1))
        loss.backward()
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
        print(f"{loss}")


model, optimizer = start()
train(model, optimizer)
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file := io.BytesIO())
file.seek(0)
checkpoint, (model, optimizer) = torch.load(file, map_location="cpu"), start()
model.load_state_dict(checkpoint["model"])
optimizer.load_state_dict(checkpoint["optimizer"])
train(model, optimizer)
