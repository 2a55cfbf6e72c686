"""A row for each public op, layer, loss, optimizer, random draw and data loader.

A row is PyTorch code, in which `torch` stands for the library that is timed. What comes before its
last semicolon is set-up, and a row that is only a layer and its inputs, as in `nn.ReLU() | x`,
stands for `f = nn.ReLU(); f(x)`. contestants/ops.py defines the inputs.
"""

# What needle and PyTorch spell alike. It is timed through both `ndl` and `needle.torch`.
SHARED = {
    "arithmetic": """
        x + y
        x + v
        x - y
        x * y
        x * 2
        1 - x
        x / u
        -x
        x ** 2
        u ** 1.7
        u ** y
        data // targets
        x % u
        torch.add(x, y)
        torch.subtract(x, y)
        torch.multiply(x, v)
        torch.divide(x, u)
        torch.pow(u, 0.5)
        torch.floor_divide(data, 2)
        torch.remainder(x, 2)
        torch.maximum(x, y)
        torch.minimum(x, y)
        x.clamp(-1, 1)
        x.clip(min=0)
        torch.where(mask, x, y)
        x.masked_fill(mask, 0)
    """,
    "functions": """
        x.abs()
        x.exp()
        x.expm1()
        u.log()
        u.log1p()
        u.sqrt()
        u.rsqrt()
        x.sin()
        x.cos()
        x.erf()
        x.tanh()
        x.sigmoid()
        x.relu()
        x.sign()
        x.floor()
        x.round()
        x.tan()
        p.asin()
        p.acos()
        x.atan()
        x.sinh()
        x.cosh()
        x.asinh()
        a = (u + 1).detach().requires_grad_(); a.acosh()
        p.atanh()
        u.log2()
        u.log10()
        u.lgamma()
        torch.atan2(x, y)
        torch.logaddexp(x, y)
    """,
    "comparisons": """
        x > 0
        x <= y
        x.eq(y)
        mask & mask
        ~mask
        x.isnan()
        x.isfinite()
        mask.any()
        mask.all(1)
        torch.equal(x, x)
        torch.allclose(x, y)
    """,
    "reductions": """
        x.sum()
        x.sum(0)
        x.sum(1)
        narrow.sum(1)
        mask.sum()
        x.mean()
        x.mean(1)
        images.mean((2, 3))
        maps.mean((2, 3))
        x.var(1)
        x.std(0)
        x.max()
        x.max(1)
        x.min(0)
        x.argmax(1)
        narrow.argmax(1)
        x.argmin(1)
        x.norm()
        x.norm(1, 1)
        near_one.prod(1)
        x.cumsum(1)
        x.logsumexp(1)
        x.softmax(1)
        x.softmax(0)
        narrow.softmax(1)
        x.log_softmax(1)
        x.sort(1)
        x.argsort(1)
        x.topk(5)
    """,
    "shapes": """
        x.reshape(-1, 16)
        x.view(-1)
        x.flatten()
        x.T
        x.transpose(0, 1)
        images.permute(0, 2, 3, 1).flatten(1)
        x.unsqueeze(0)
        a = x[None].detach(); a.squeeze(0)
        v.broadcast_to((n, d))
        x.repeat(2, 1)
        x.flip([1])
        x.roll(3, 1)
        x.tril()
        x.triu(1)
        v.diag()
        torch.cat([x, y], 1)
        torch.cat([maps, maps], 1)
        torch.stack([x, y])
        x.split(d // 4, 1)
        x.chunk(2)
        sequences.unbind(0)
    """,
    "indexing": """
        x[3]
        x[:, 2:-2]
        x[rows]
        x[:, labels]
        x[rows, labels]
        x[mask]
        x.gather(1, index)
        x.gather(1, labels[:, None])
        x.scatter(1, index, y)
        x.scatter_add(0, index % n, y)
        x.index_add(0, rows, y)
        a = data.clone(); a.__setitem__(3, 1.5)
        a = data.clone(); a.__setitem__(rows, data)
        a = data.clone(); a.__setitem__(mask, 0)
    """,
    "products": """
        x @ w
        x @ v
        v.outer(v)
        x.cov()
        torch.matmul(heads, heads.transpose(2, 3))
        torch.einsum("bhqe,bhke->bhqk", heads, heads)
        torch.einsum("ij,ij->i", x, y)
    """,
    "linear algebra": """
        a = (w.T @ w + torch.eye(d)).detach().requires_grad_(); torch.linalg.solve(a, v)
        a = (w.T @ w + torch.eye(d)).detach().requires_grad_(); torch.linalg.inv(a)
        torch.linalg.det(w)
        torch.linalg.slogdet(w).logabsdet
        a = (w.T @ w + torch.eye(d)).detach().requires_grad_(); torch.linalg.cholesky(a)
        a = (w.T @ w + torch.eye(d)).detach().requires_grad_(); torch.linalg.eigh(a).eigenvalues
        torch.linalg.qr(w).R
        torch.linalg.svd(w, full_matrices=False).S
        torch.linalg.norm(x, 1)
    """,
    "in place": """
        a = data.clone(); a.add_(data)
        a = data.clone(); a.sub_(1)
        a = data.clone(); a.mul_(-1)
        a = data.clone(); a.div_(-1)
        a = data.clone(); a.copy_(data)
        a = data.clone(); a.fill_(2)
        a = data.clone(); a.zero_()
        a = data.clone(); a.masked_fill_(mask, 0)
        a = data.clone(); a.scatter_(1, labels[:, None], 1)
        a = data.clone(); a.scatter_add_(1, index, data)
        (x * 2).add_(y)
    """,
    "conversions": """
        x.clone()
        x.detach()
        x.data
        x.double()
        mask.float()
        data.long()
        x.to(torch.float32)
        x.cpu()
        labels.tolist()
        a = data.sum(); a.item()
        x.size(0), x.dim(), x.numel(), x.shape, x.ndim, x.dtype
        x.detach().requires_grad_()
    """,
    "factories": """
        torch.tensor(array)
        a = labels.tolist(); torch.tensor(a)
        torch.from_numpy(array)
        torch.zeros(n, d)
        torch.ones(n, d)
        torch.full((n, d), 2.5)
        torch.zeros_like(x)
        torch.ones_like(x)
        torch.arange(n * d)
        torch.linspace(0, 1, n * d)
        torch.eye(n)
    """,
    "random draws": """
        torch.rand(n, d)
        torch.randn(n, d)
        torch.rand_like(data)
        torch.randn_like(data)
        torch.randint(10, (n, d))
        torch.randperm(n * d)
        a = p.detach(); torch.bernoulli(a)
        a = p.detach(); torch.multinomial(a, 1)
        a = p.detach(); torch.multinomial(a, 8, True)
    """,
    "activations": """
        nn.ReLU() | x
        f = nn.ReLU(inplace=True); f(x * 2)
        nn.LeakyReLU(0.2) | x
        f = nn.LeakyReLU(0.2, inplace=True); f(x * 2)
        nn.ELU() | x
        nn.SiLU() | x
        nn.GELU() | x
        nn.Softplus() | x
        nn.Sigmoid() | x
        nn.Tanh() | x
        nn.Softmax(1) | maps
        nn.LogSoftmax(1) | narrow
        F.leaky_relu(maps)
        F.elu(x)
        F.silu(maps)
        F.gelu(x, approximate="tanh")
        F.softplus(x, 2)
        F.normalize(x)
    """,
    "layers": """
        nn.Linear(d, d) | x
        nn.Linear(e, 4 * e) | sequences
        nn.Identity() | x
        nn.Flatten() | maps
        nn.Sequential(nn.Linear(d, 32), nn.ReLU(), nn.Linear(32, 2)) | x
        nn.Embedding(d, e) | labels
        F.embedding(labels, w, 0)
        nn.Dropout(0.1) | x
        nn.Dropout2d(0.1) | maps
        F.dropout(maps, 0.5)
        F.dropout2d(images, 0.5)
    """,
    "normalization": """
        nn.LayerNorm(e) | sequences
        nn.RMSNorm(e) | sequences
        nn.GroupNorm(4, c) | images
        nn.GroupNorm(c // 2, c) | maps
        nn.BatchNorm1d(d) | x
        nn.BatchNorm2d(c) | images
        nn.BatchNorm2d(c) | maps
        nn.BatchNorm2d(c).eval() | maps
        F.layer_norm(narrow, (10,))
        F.rms_norm(x, (d,))
        F.group_norm(maps, 1)
        F.batch_norm(x, None, None, training=True)
    """,
    "convolution": """
        nn.Conv2d(c, c, 3, padding=1) | images
        nn.Conv2d(c, 2 * c, 3, 2, 1) | maps
        nn.Conv2d(c, 2 * c, 1) | maps
        nn.Conv2d(c, c, 3, padding=1, groups=c) | maps
        nn.Conv2d(c, c, 5, 2, 2, groups=c) | images
        nn.Conv2d(c, c, 3, padding=1, groups=4) | maps
        nn.Conv2d(8 * c, 8 * c, 3, padding=1) | deep_maps
        nn.Conv2d(3, c, 7, 2, 3) | photos
        nn.Conv1d(t, t, 5) | sequences
        nn.ConvTranspose2d(c, c // 2, 4, 2, 1) | maps
        a = torch.ones(2, c, 3, 3); F.conv2d(maps, a, dilation=2)
        a = torch.ones(t, 1, 3); F.conv1d(sequences, a, groups=t)
        a = torch.ones(c, 3, 2, 2); F.conv_transpose2d(maps, a, stride=2)
    """,
    "pooling": """
        nn.MaxPool2d(2) | images
        nn.MaxPool2d(2) | maps
        nn.MaxPool1d(2) | sequences
        nn.AvgPool2d(2) | maps
        nn.AdaptiveAvgPool2d(1) | maps
        F.max_pool2d(maps, 3, 2, 1)
        F.max_pool1d(sequences, 3, 1)
        F.avg_pool2d(images, 3, 1, 1)
        F.adaptive_avg_pool2d(maps, 7)
        F.max_pool2d(maps, 5, 1, 2)
    """,
    "sequences": """
        nn.RNN(e, e) | sequences
        nn.GRU(e, e) | sequences
        nn.LSTM(e, e, batch_first=True) | sequences
        nn.RNNCell(d, e) | x
        nn.GRUCell(d, e) | x
        nn.LSTMCell(d, e) | x
        F.scaled_dot_product_attention(heads, heads, heads)
        F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        nn.MultiheadAttention(e, 4, batch_first=True) | sequences, sequences, sequences
        nn.TransformerEncoderLayer(e, 4, 2 * e, batch_first=True) | sequences
        a = nn.TransformerEncoderLayer(e, 4, e, 0); nn.TransformerEncoder(a, 2) | sequences
    """,
    "losses": """
        nn.MSELoss() | x, data
        nn.L1Loss() | x, data
        nn.HuberLoss() | x, data
        nn.SmoothL1Loss() | x, data
        nn.KLDivLoss(reduction="batchmean") | x, targets
        nn.BCELoss() | p, targets
        nn.BCEWithLogitsLoss() | x, targets
        nn.CrossEntropyLoss() | x, labels
        nn.CrossEntropyLoss(label_smoothing=0.1) | x, labels
        nn.NLLLoss() | x, labels
        F.mse_loss(x, y, reduction="none")
        F.l1_loss(x, y, reduction="sum")
        F.huber_loss(x, y)
        F.smooth_l1_loss(x, y)
        F.kl_div(x, y, reduction="sum", log_target=True)
        F.binary_cross_entropy(p, targets, reduction="sum")
        a = targets[0]; F.binary_cross_entropy_with_logits(x, targets, pos_weight=a)
        a = torch.arange(len(narrow)) % 10; F.cross_entropy(narrow, a, ignore_index=0)
        a = (maps[:, 0] > 0).long(); F.cross_entropy(maps, a)
        F.cross_entropy(x, targets)
        a = targets[0]; F.nll_loss(x, labels, a)
    """,
    "optimizers": """
        o = optim.SGD(params, 1e-6); o.step()
        o = optim.SGD(params, 1e-6, 0.9, weight_decay=0.1); o.step()
        o = optim.Adam(params); o.step()
        o = optim.AdamW(params); o.step()
        o = optim.RMSprop(params); o.step()
        o = optim.Adadelta(params); o.step()
        o = optim.SGD(model.parameters(), 1); o.zero_grad()
        o = optim.LBFGS([x], 1e-4, 3, history_size=4); o.step(closure(o, x))
        s = optim.lr_scheduler.StepLR(optim.SGD([x], 1), 10); s.step()
        s = optim.lr_scheduler.MultiStepLR(optim.SGD([x], 1), [5]); s.step()
        s = optim.lr_scheduler.ExponentialLR(optim.SGD([x], 1), 0.9); s.step()
        s = optim.lr_scheduler.LambdaLR(optim.SGD([x], 1), abs); s.step()
        s = optim.lr_scheduler.CosineAnnealingLR(optim.SGD([x], 1), 10); s.step()
        s = optim.lr_scheduler.OneCycleLR(optim.Adam([x]), 1, 10**9); s.step()
        s = optim.lr_scheduler.ReduceLROnPlateau(optim.SGD([x], 1)); s.step(1.0)
        o = optim.SGD(params, 1e-6, 0.9, dampening=0.1, maximize=True); o.step()
        o = optim.Adam(params, amsgrad=True); o.step()
        o = optim.Adagrad(params); o.step()
        s = optim.lr_scheduler.LinearLR(optim.SGD([x], 1), total_iters=10**9); s.step()
        s = optim.lr_scheduler.CosineAnnealingWarmRestarts(optim.SGD([x], 1), 10); s.step()
        m, a = optim.lr_scheduler, optim.SGD([x], 1); b = [m.LinearLR(a), m.StepLR(a, 9)]; s = m.SequentialLR(a, b, [5]); s.step()
    """,
    "modules": """
        list(model.parameters())
        list(model.named_parameters())
        list(model.named_modules())
        list(model.children())
        model.zero_grad()
        model.train()
        model.eval()
        model.apply(id)
        model.to("cpu")
        a = model.state_dict(); model.load_state_dict(a)
        nn.Linear(d, d)
        nn.Embedding(n, d)
        nn.Conv2d(c, c, 3)
    """,
    "data": """
        a = DataLoader(TensorDataset(data, labels), 16, shuffle=True); sum(1 for _ in a)
        a = DataLoader(list(zip(array, range(n))), 16); sum(1 for _ in a)
        a = DataLoader(Subset(TensorDataset(data, labels), range(n)), 16); sum(1 for _ in a)
        a = list(zip(data, labels)); default_collate(a)
        a = TensorDataset(data); random_split(a, [n // 2, n // 2])
    """,
}

# Names that only `needle.torch` has.
TORCH_ONLY = """
    torch.addcdiv(x, y, u, value=2)
    torch.addcmul(x, y, u, value=2)
    torch.addmm(v, x, w)
    torch.lerp(x, y, 0.3)
    x.mul(y)
    x.div(u)
    x.sub(y, alpha=2)
    x.neg()
    x.square()
    u.reciprocal()
    x.ceil()
    x.tan()
    u.log2()
    u.log10()
    x.clamp_min(0)
    x.clamp_max(0)
    x.ge(y), x.gt(y), x.le(y), x.lt(y), x.ne(y)
    x.isinf()
    torch.logical_and(mask, mask), torch.logical_or(mask, mask), torch.logical_not(mask)
    x.amax(1)
    x.amin(0)
    near_one.cumprod(1)
    x.mm(w)
    x.mv(v)
    v.dot(v)
    sequences.bmm(sequences.mT)
    x.t().contiguous()
    v.expand(n, d)
    v.expand_as(x)
    x.view_as(y), x.reshape_as(y), x.type_as(y)
    x.narrow(1, 2, 8)
    x.unflatten(1, (2, -1))
    x.index_select(0, rows)
    x.masked_select(mask)
    mask.nonzero()
    x.repeat_interleave(2, 1)
    torch.concat([x, y])
    torch.meshgrid(v, v, indexing="ij")
    torch.cartesian_prod(v, v)
    torch.as_tensor(array)
    torch.FloatTensor(array)
    data.numpy()
    model.state_dict()
    torch.empty(n, d)
    torch.empty_like(x)
    torch.full_like(x, 2)
    x.new_zeros(n, d), x.new_ones(n, d), x.new_full((n, d), 2), x.new_empty(n, d)
    data.bool(), data.int(), data.byte()
    a = data.clone(); a.addcmul_(data, data, value=1e-3)
    a, b = data.clone(), u.detach(); a.addcdiv_(data, b, value=1e-3)
    a = data.clone(); a.lerp_(data, 0.1)
    a = data.clone(); a.clamp_(-1, 1)
    a = data.clone(); a.tanh_()
    a = data.clone(); a.normal_()
    a = data.clone(); a.uniform_()
    a = data.clone(); a.bernoulli_(0.3)
    a = u.detach(); torch.normal(data, a)
    a = torch.Generator(); torch.randn(n, d, generator=a)
    a = data.clone(); nn.init.kaiming_normal_(a)
    a = data.clone(); nn.init.xavier_uniform_(a)
    a = data.clone(); nn.init.trunc_normal_(a)
    a = data.clone(); nn.init.orthogonal_(a)
    a = torch.distributions.Categorical; a(logits=x).log_prob(labels)
    a = torch.distributions.Categorical; a(logits=data).sample()
    a = torch.distributions.Normal; a(x, u).log_prob(data)
    a = torch.distributions.Normal; a(x, u).rsample()
    F.linear(x, w, v)
    F.logsigmoid(x)
    F.one_hot(labels, d)
    F.pad(maps, (1, 1, 1, 1))
    F.pad(images, (2, 2, 2, 2), "reflect")
    F.interpolate(maps, scale_factor=2)
    nn.Upsample(scale_factor=3) | images
    a = params; nn.utils.clip_grad_norm_(a, 1)
    a = params; nn.utils.clip_grad_value_(a, 1)
    o = optim.Adamax(params); o.step()
    o = optim.NAdam(params); o.step()
    nn.SELU() | x
    x.swapaxes(0, 1)
    x.nan_to_num()
    w.trace()
    torch.trapezoid(x)
    a = torch.linspace(-2, 2, 20); torch.bucketize(data, a)
    a = torch.distributions.MultivariateNormal(v, torch.eye(d)); a.log_prob(x)
    x.fmod(u)
    torch.true_divide(x, u)
    torch.isclose(x, y)
    labels.unique()
    index.unique(return_counts=True)
    data.unique(return_inverse=True)
    a = index.flatten(); a.bincount()
    data.histc(50)
    data.histogram(50)
    x.unfold(1, 8, 4)
    images.unfold(2, 4, 4).unfold(3, 4, 4).contiguous()
    images.movedim(1, -1)
    a = data.clone(); a.index_add_(0, rows, data)
    x.index_fill(0, rows, 0)
    a = data.clone(); a.index_fill_(0, rows, 0)
    a = data.clone(); a.fmod_(2)
    torch.addmm(v, x, w, beta=0.5, alpha=2)
    a = data.clone(); torch.add(data, data, out=a)
    images.contiguous(memory_format=torch.channels_last)
    (x * 2).detach_()
    a = w.detach() + d * torch.eye(d); torch.inverse(a)
    a = w.detach() / d + torch.eye(d); torch.det(a)
    a = (w + w.T).detach().requires_grad_(); torch.linalg.eigvalsh(a)
    torch.linalg.svdvals(w)
    torch.linalg.vector_norm(x, dim=1)
    torch.linalg.matrix_norm(x)
    nn.PReLU(c) | maps
    F.prelu(x, v)
    nn.Hardtanh() | x
    nn.ReLU6() | maps
    nn.Hardsigmoid() | x
    nn.Hardswish() | maps
    F.hardtanh(x, -2, 2)
    F.relu6(x)
    F.hardsigmoid(maps)
    F.hardswish(x)
    nn.InstanceNorm1d(t) | sequences
    nn.InstanceNorm2d(c, affine=True) | maps
    F.instance_norm(images)
    nn.BatchNorm2d(c, momentum=None) | maps
    nn.PixelShuffle(2) | maps
    F.pixel_shuffle(images, 2)
    nn.Upsample(scale_factor=2, mode="bilinear") | maps
    F.interpolate(images, h + 5, mode="bilinear", align_corners=True)
    nn.Unfold(3) | maps
    F.unfold(images, 4, stride=4)
    nn.ZeroPad1d(2) | sequences
    nn.ZeroPad2d(1) | maps
    nn.ConstantPad1d(2, 1.0) | sequences
    nn.ConstantPad2d(1, 1.0) | maps
    nn.ReflectionPad1d(2) | sequences
    nn.ReflectionPad2d(1) | maps
    nn.ReplicationPad1d(2) | sequences
    nn.ReplicationPad2d(1) | maps
    nn.CircularPad1d(2) | sequences
    nn.CircularPad2d(1) | maps
    nn.Conv2d(c, c, 3, padding=1, padding_mode="reflect") | maps
    nn.MaxPool2d(3, 2, ceil_mode=True) | maps
    F.max_pool2d(maps, 2, return_indices=True)
    nn.AvgPool2d(3, 2, 1, True, False) | maps
    nn.LazyLinear(d) | x
    nn.LazyConv1d(t, 5) | sequences
    nn.LazyConv2d(c, 3) | maps
    nn.LazyConvTranspose2d(c // 2, 4, 2, 1) | maps
    nn.LazyBatchNorm1d() | x
    nn.LazyBatchNorm2d() | maps
    nn.TransformerDecoderLayer(e, 4, 2 * e, batch_first=True) | sequences, sequences
    a = nn.TransformerDecoderLayer(e, 4, e, 0); nn.TransformerDecoder(a, 2) | sequences, sequences
    nn.Transformer(e, 4, 1, 1, e, batch_first=True) | sequences, sequences
    a = [t - i for i in range(b)]; nn.utils.rnn.pad_sequence([sequences[0, :i] for i in a], True)
    a = [t - i for i in range(b)]; nn.utils.rnn.pack_sequence([sequences[0, :i] for i in a]).data
    a = [t - i for i in range(b)]; nn.utils.rnn.pack_padded_sequence(sequences, a, True).data
    r = nn.utils.rnn; a = r.pack_sequence(data[: 4 * b].view(b, 4, d)); r.pad_packed_sequence(a)
    r, f = nn.utils.rnn, nn.LSTM(e, e); f(r.pack_padded_sequence(sequences, range(t, t - b, -1), True))[0].data
    a = TensorDataset(data); a = DataLoader(ConcatDataset([a, a]), 16, True); sum(1 for _ in a)
    a = DataLoader(TensorDataset(data, labels), None); sum(1 for _ in a)
    a = BatchSampler(RandomSampler(range(n)), 16, False); list(a)
    a = RandomSampler(range(n), replacement=True); list(a)
    a = SubsetRandomSampler(range(n)); list(a)
    a = WeightedRandomSampler(torch.ones(n), n); list(a)
    a = list(array); default_convert(a)
    a = data.clone(); a.random_(10)
    torch.bmm(narrow[:, None], narrow[:, :, None])
    f = nn.ReLU(); a = f.register_forward_hook(lambda *_: None); f(x)
"""

# Names that only `ndl` has, or that mean something else there. After the arrow is PyTorch's way.
NEEDLE_ONLY = """
    ndl.add_scalar(x, 2) -> x + 2
    ndl.mul_scalar(x, 2) -> x * 2
    ndl.divide_scalar(x, 2) -> x / 2
    ndl.power_scalar(x, 3) -> x**3
    ndl.power(u, y) -> u**y
    ndl.negate(x) -> -x
    ndl.summation(x, 1) -> x.sum(1)
    ndl.logsoftmax(x) -> x.log_softmax(1)
    ndl.pad(x, [(1, 1), (2, 2)]) -> F.pad(x, (2, 2, 1, 1))
    ndl.one_hot(d, labels) -> F.one_hot(labels, d).float()
    x.astype("float64") -> x.double()
    ndl.from_dlpack(array) -> torch.from_dlpack(array)
    ndl.FloatTensor(array) -> torch.FloatTensor(array).clone()
    data.numpy() -> data.numpy().copy()
    model.state_dict() -> {key: a.clone() for key, a in model.state_dict().items()}
    f = nn.Linear(d, d); nn.functional_call(f, {"weight": w}, x) -> f = nn.Linear(d, d); torch.func.functional_call(f, {"weight": w}, x)
    ndl.Tensor(array) -> torch.tensor(array, requires_grad=True)
    nn.LayerNorm1d(d) | x -> nn.LayerNorm(d) | x
    nn.SoftmaxLoss() | x, labels -> nn.CrossEntropyLoss() | x, labels
    nn.Residual(nn.Tanh()) | x -> x + x.tanh()
    a = params; optim.clip_grad_norm(a, 1) -> a = params; nn.utils.clip_grad_norm_(a, 1)
    a = NDArrayDataset(array, array); a[3] -> a = TensorDataset(data, data); a[3]
    a = RandomCrop(2); a(picture) -> a = torch.tensor(picture); F.pad(a, (0, 0, 2, 2, 2, 2))[1:-3]
    a = RandomFlipHorizontal(1); a(picture) -> a = torch.tensor(picture); a.flip(1)
    ndl.init.kaiming_uniform(n, d) -> nn.init.kaiming_uniform_(torch.empty(n, d))
    ndl.init.kaiming_normal(n, d) -> nn.init.kaiming_normal_(torch.empty(n, d))
    ndl.init.xavier_uniform(n, d) -> nn.init.xavier_uniform_(torch.empty(n, d))
    ndl.init.xavier_normal(n, d) -> nn.init.xavier_normal_(torch.empty(n, d))
"""
