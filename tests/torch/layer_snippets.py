"""Uses of layers that PyTorch's own samples leave out. They run as torch_snippets.py's do."""

SNIPPETS = """
b = torch.tensor([-4.0, -3, -1, 0, 1, 3, 6, 7]) + v[0] * 0; F.hardtanh(b), F.relu6(b), F.hardsigmoid(b), F.hardswish(b)
b = x * 4; c = nn.ReLU6(True)(b); b, c is b, F.hardswish(x * 4, True), F.hardsigmoid(x * 4, True), F.hardtanh(x + 0, 0, 0.5, True)
F.hardtanh(i * 3, -1, 4), F.hardtanh(i), F.relu6(i * 4), F.hardswish(x.double())
fixed(nn.PReLU(4))(images), nn.PReLU()(x[0, 0]), F.prelu(z.mT, v), F.prelu(x, v[:1])
[twice(f, x) for f in (F.hardswish, F.relu6, lambda b: F.prelu(b, v))]
nn.Softmax()(z), nn.LogSoftmax()(images)
[F.interpolate(images, None, s, "bilinear", c) for s in (2, 1.7, 0.6, (1.1, 2.1), 1.05, (3, 0.2)) for c in (False, True)]
[F.interpolate(images, None, s, m, None, True) for s in (1.7, 0.6) for m in ("bilinear", "nearest")]
nn.Upsample((5, 9), mode="bilinear")(images.double()), nn.Upsample(7, None, "linear", True)(z), F.interpolate(images[:0], 3, mode="bilinear")
F.interpolate(nn.Conv2d(4, 5, 1)(images), scale_factor=2, mode="bilinear").view(2, -1)
b = F.interpolate(a[None], 4, mode="linear"); b += 1; a, twice(nn.Upsample(9, mode="bilinear"), images)
nn.PixelShuffle(2)(images).view(-1), F.pixel_shuffle(nn.Conv2d(4, 9, 1)(images), 3), twice(nn.PixelShuffle(2), images)
b = F.pixel_shuffle(a[None], 1); b += 1; c = F.unfold(a[None], 1); c += 1; a
nn.Unfold((2, 3), 2, 1, (1, 2))(images), F.unfold(images[0], 2, stride=2), twice(nn.Unfold(3), images)
nn.ZeroPad2d((1, -1, 2, 0))(images), nn.ConstantPad1d(2, 3.5)(x), nn.ReplicationPad2d((-2, 3, 1, 0))(images), nn.ReflectionPad1d((-2, 3))(z)
[nn.Conv2d(4, 2, (2, 3), 1, p, (1, 2), padding_mode=m)(images) for p in ((1, 2), "same", "valid") for m in ("reflect", "replicate", "circular")]
m = nn.Conv1d(3, 2, 3, 2, 1); m.padding_mode = "circular"; m(z), m(z[0]), m._conv_forward(z, m.weight * 2, None)
[nn.MaxPool2d(k, s, p, ceil_mode=True)(images) for k, s, p in ((3, 2, 0), (3, 2, 1), (4, 4, 0), (2, 3, 1), (7, 2, 0))]
[F.avg_pool2d(images, k, s, p, True, c) for k, s, p in ((3, 2, 0), (3, 2, 1), (4, 4, 2), (7, 2, 0)) for c in (False, True)]
twice(nn.MaxPool2d(3, 2, ceil_mode=True), images), twice(nn.AvgPool2d(3, 2, 1, True, False), images)
F.max_pool2d(images.detach() * 0 - np.inf, 3, 2, 1, return_indices=True), nn.MaxPool1d(3, return_indices=True, ceil_mode=True)(z)
m = nn.BatchNorm2d(4, momentum=None); m(images), m(images * 2), m(images + 1), m.eval()(images), m.state_dict()
m = fixed(nn.InstanceNorm2d(4, affine=True, track_running_stats=True)); m(images), m(images[0] * 2), m.eval()(images), m.state_dict()
m = nn.InstanceNorm1d(3); m.eval()(z), m.state_dict(), twice(m, z), nn.InstanceNorm2d(5)(nn.Conv2d(4, 5, 1)(images)).view(2, -1)
b = images.permute(0, 3, 1, 2); [f(b).is_contiguous() for f in (nn.InstanceNorm2d(6), nn.Upsample(3, mode="bilinear"), nn.ZeroPad2d(1), nn.Unfold(2))]
[F.pad(nn.Conv2d(4, 5, 1)(images), p, m).view(2, -1) for p in ((0, 3, 1, 0), (4, 0, 0, 2)) for m in ("constant", "reflect", "replicate", "circular")]
F.pad(i, (1, 2), value=2**24 + 1.0), F.pad(mask, (0, 1), value=True), F.pad(x[:0], (1, 1), value=2), F.pad(x[0, 0], ()), twice(nn.ConstantPad2d((1, -1, 0, 2), 3), images), twice(nn.ReplicationPad1d((3, 1)), z)
[type(type("Mine", (f,), {})(*layers)[:1]).__name__ for f, layers in ((nn.Sequential, [nn.ReLU()]), (nn.ModuleList, [[nn.ReLU()]]))]
nn.MSELoss(0)(x, y), nn.L1Loss(reduce=0)(x, y), F.mse_loss(x, y, 1, 1, "sum")
rnn.pad_packed_sequence(rnn.pack_sequence([i, i[:1]]), True, 2**24 + 1), rnn.pad_packed_sequence(rnn.pack_sequence([mask[0], mask[1, :2]]), False, 1)
twice(lambda b: rnn.pad_packed_sequence(rnn.pack_padded_sequence(b, [1, 2], True, False), False, 3, 4)[0], z)
[rnn.pad_sequence([x, y[:1], z[0, :0]], b, -1, s) for b in (False, True) for s in ("left", "right")]
rnn.pad_sequence([i, i[:1]]), rnn.pad_sequence([i, v.detach() * 3], True, 7), rnn.pad_sequence(z), rnn.pad_sequence([mask[0], mask[1, :2]]), rnn.pad_sequence([x.T, y.T[:2]], True).view(-1)
rnn.pack_padded_sequence(z, [2, 2, 1]), rnn.pack_padded_sequence(z, torch.tensor([1, 3]), True, False), rnn.pack_sequence([i[:1], i, i[:1]], False)
p = rnn.pack_sequence([y[:1], x, y[1:]], False); rnn.pad_packed_sequence(p), rnn.pad_packed_sequence(p, True, 9, 5), p.to(torch.float64)
[rnn.pad_packed_sequence(rnn.pack_sequence([x, y[:2]], s), True)[0].is_contiguous() for s in (False, True)]
p = rnn.pack_sequence([y[:1], x, y[1:]], False); rnn.PackedSequence(p.data * 2, p.batch_sizes, p.sorted_indices), copy.deepcopy(rnn.pack_sequence([a]))
p = rnn.pack_sequence([y[:1], x, y[1:]], False); [f(4, 3, 2, dropout=0.5, bidirectional=b)(p) for f in (nn.RNN, nn.GRU, nn.LSTM) for b in (False, True)]
p = rnn.pack_sequence([y[:1], x, y[1:]], False); nn.LSTM(4, 4, bidirectional=True)(p, (z, z * 2)), nn.GRU(4, 4, 2, batch_first=True)(p, z), nn.LSTM(4, 3, proj_size=2)(p)
m = nn.GRU(4, 2, bidirectional=True); twice(lambda b: m(rnn.pack_padded_sequence(b, [2, 2, 1]))[1], z)
m = nn.LSTM(6, 3, bidirectional=True); p, _ = m(rnn.pack_padded_sequence(images.view(4, 12, 6), [12, 3, 9, 3], True, False)); torch.autograd.grad(p.data.sum(), list(m.parameters()))
m = nn.Transformer(4, 2, 2, 2, 6); m.state_dict(), m(z, z[:1], tgt_mask=m.generate_square_subsequent_mask(1))
m = nn.Transformer(4, 2, 1, 1, 6, 0.2, "gelu", batch_first=True, norm_first=True, bias=False); m(z, z * 2, tgt_mask=m.generate_square_subsequent_mask(3), memory_key_padding_mask=i.expand(2, 3) == 1)
m = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 6, activation=nn.PReLU()), 2); m.state_dict(), m(z, z, torch.ones(2, 2).triu(1).bool(), tgt_is_causal=True), m.eval()(x, y)
nn.Transformer.generate_square_subsequent_mask(3), [type(m) == nn.Linear for m in nn.TransformerEncoderLayer(4, 2, 6).modules()]
m = nn.Sequential(nn.LazyConv2d(6, 3, groups=2), nn.LazyBatchNorm2d(), nn.Dropout(), nn.LazyConvTranspose2d(2, 2, 2, groups=2), nn.Flatten(), nn.LazyLinear(2)); torch.rand(1), m(images), m.state_dict(), [type(layer).__name__ for layer in m]
m = nn.Sequential(nn.LazyConv1d(2, 3, bias=False), nn.LazyBatchNorm1d(affine=False)).double(); m(z.double()), m.state_dict(), m[0].in_channels, m[1].num_features
m = nn.LazyLinear(1); m.weight.data.normal_(0, 0.01); m.bias.data.fill_(0); repr(m.weight), m.has_uninitialized_params(), list(m.state_dict()), copy.deepcopy(m)(x), m(z), type(m.weight) is nn.Parameter
m = nn.LazyLinear(2); m.bias.requires_grad = False; o = torch.optim.Adam([*m.parameters(), *nn.LazyLinear(1).parameters()], 0.1); o.zero_grad(); m(a).sum().backward(); o.step(); m.state_dict(), m.bias.requires_grad
m = nn.LazyLinear(2); o = torch.optim.SGD(m.parameters(), 0.1, 0.9); torch.no_grad()(m)(a); m(a).sum().backward(); o.step(); m.reset_parameters(); m.state_dict()
""".strip().splitlines()

LAYERS = """
Linear(2, 3), Linear(2, 3, False), Identity(1), Flatten(), Embedding(3, 2), Embedding(3, 2, -1)
Conv1d(2, 4, 3, 1, 1, 2, 2, False, "reflect"), Conv2d(1, 2, (1, 3), padding="same"), Unfold(2)
ConvTranspose2d(2, 4, 3, 2, 1, 1), MaxPool1d(2), MaxPool2d(3, 2, ceil_mode=True), AvgPool2d(2)
AdaptiveAvgPool2d((1, 1)), BatchNorm1d(2, momentum=None), BatchNorm2d(2, affine=False)
InstanceNorm1d(2), InstanceNorm2d(2, affine=True), LayerNorm(2), GroupNorm(1, 2), RMSNorm((2, 3))
Dropout(), Dropout2d(0.1, True), RNN(2, 3), GRU(2, 3, 2), LSTM(2, 3, 2, False, True, 0.1, True, 1)
RNNCell(2, 3, False, "relu"), GRUCell(2, 3), LSTMCell(2, 3, False), MultiheadAttention(2, 1)
Upsample(3), Upsample(scale_factor=2, mode="bilinear"), Upsample(scale_factor=(2, 3))
ReLU(), ReLU(True), LeakyReLU(0.1, True), PReLU(3), ELU(), GELU(), SiLU(True), Sigmoid(), Tanh()
Hardtanh(), ReLU6(True), Hardsigmoid(True), Hardswish(), Softplus(), Softmax(1), LogSoftmax()
PixelShuffle(2), ZeroPad2d(1), ConstantPad1d(1, 2.0), ReflectionPad2d((1, 2, 3, 4)), MSELoss()
CrossEntropyLoss(), LazyLinear(2), LazyConv2d(2, 3), LazyBatchNorm2d(), Transformer(2, 1, 1, 1, 2)
""".strip().splitlines()
