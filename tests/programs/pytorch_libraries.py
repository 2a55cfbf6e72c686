"""torchmetrics and torchinfo, as courses use them."""

import torch
import torchinfo
import torchmetrics
from torch import nn

torch.manual_seed(0)
logits, labels = torch.randn(20, 3), torch.randint(3, (20,))
classes = dict(task="multiclass", num_classes=3)
for metric, inputs in [
    (torchmetrics.Accuracy(**classes), (logits, labels)),
    (torchmetrics.Accuracy(task="binary"), (logits[:, 0], labels % 2)),
    (torchmetrics.F1Score(**classes, average="weighted"), (logits, labels)),
    (torchmetrics.ConfusionMatrix(**classes), (logits, labels)),
    (torchmetrics.MetricCollection([torchmetrics.Recall(**classes)]), (logits, labels)),
    (torchmetrics.AUROC(**classes), (logits, labels)),
    (torchmetrics.CalibrationError(**classes), (logits, labels)),
    (torchmetrics.MatthewsCorrCoef(**classes), (logits, labels)),
    (torchmetrics.MeanSquaredError(), (logits, logits * 2)),
    (torchmetrics.MeanMetric(), (1.5,)),
]:
    print(metric.to("cpu")(*inputs), metric.update(*inputs), metric.compute(), metric.reset())

model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 2))
print(torchinfo.summary(model, (2, 1, 4, 4), verbose=0))
others = nn.Sequential(nn.LazyLinear(64), nn.TransformerEncoderLayer(64, 2, 128))
totals = torchinfo.summary(others, (2, 9, 4), verbose=0)
print(totals.total_params, totals.total_mult_adds, totals.total_output_bytes)
model.accuracy = torchmetrics.Accuracy(**classes)
model.load_state_dict(model.state_dict())
print(list(model.state_dict()))
