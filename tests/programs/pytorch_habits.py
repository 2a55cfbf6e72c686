import numpy as np
import torch
import torch.nn as nn
from torch.utils.data import DataLoader, Dataset


class Table(Dataset):
    def __init__(self, x, y=None):
        self.x, self.y = torch.FloatTensor(x), None if y is None else torch.FloatTensor(y)

    def __getitem__(self, i):
        return self.x[i] if self.y is None else (self.x[i], self.y[i])

    def __len__(self):
        return len(self.x)


class Model(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, x):
        return self.layers(x).squeeze(1)


np.random.seed(0)
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
features = np.random.randn(300, 4)
targets = features @ [1, -1, 0.5, 0]
model = Model(4).to(device)
criterion = nn.MSELoss(reduction="mean")
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
loader = DataLoader(Table(features, targets), batch_size=32, shuffle=True, pin_memory=True)

for _ in range(10):
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        loss = criterion(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        assert loss.cpu().item() >= 0

model.eval()
with torch.no_grad():
    parts = [model(x.to(device)).detach().cpu() for x in DataLoader(Table(features), batch_size=64)]
print(np.mean((torch.cat(parts, dim=0).numpy() - targets) ** 2))
