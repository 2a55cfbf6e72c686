"""Short programs that must give the same on PyTorch and on needle.torch.

Each line is one. Its value is that of its last statement. It may use `torch`, `nn`, `F`, `np`,
`copy`, `data` for torch.utils.data, and these, which are new for each line:

    x (3, 4), y (3, 4), v (4,), z (2, 3, 4), images (2, 4, 6, 6)    floats that require gradients
    a (3, 4)                                                        floats that do not
    i = [2, 0, 1], mask (3, 4)
    fixed(module)                 sets a module's parameters to the same values on both sides
    trained(make_optimizer)       the parameters after three steps
"""

TENSORS = """
d = v[0].double(); torch.where(mask, x, d), x.maximum(d), torch.minimum(d, x), x.clamp(d), i.int().clamp_max(i[2])
torch.Tensor(2, 3).shape, torch.Tensor(3).shape, torch.Tensor().shape, torch.Tensor(a.size()).shape
torch.Tensor([1, 2]), torch.Tensor(np.arange(3)), torch.Tensor(a), torch.Tensor((1, 2))
torch.LongTensor([[1, 2]]), torch.LongTensor(range(3)), torch.DoubleTensor([0.1]), torch.ByteTensor([1])
torch.FloatTensor(z.shape[1:] + (2,)).shape, torch.Tensor((1,) + v.shape).shape, torch.LongTensor(tuple(v.shape)), str(x.shape)
torch.arange(i[0]), torch.zeros(i[0], i[2]), torch.full((i[0],), a[0, 0]), x.view(i[0], -1), x[: i[0]]
torch.FloatTensor(2, 3).shape, torch.FloatTensor([np.ones(2), np.ones(2)]), torch.BoolTensor([1, 0])
isinstance(a, torch.FloatTensor), isinstance(i, torch.FloatTensor), isinstance(x.exp(), torch.Tensor)
a.type(), i.type(), a.type(torch.LongTensor), i.type(torch.float64), i.type(torch.Tensor), i.type_as(a)
torch.tensor([x[0, 0], x[1, 1]]), torch.tensor([v[:1], v[1:2]]), torch.tensor([i[0], i[1]])
torch.tensor(1.5), torch.tensor([1, 2.5]), torch.tensor(np.ones(2)), torch.tensor([np.float64(1)])
torch.tensor([1.0, np.float64(0.1)]), torch.tensor([np.float32(1), 0.1]), torch.tensor([1, v[0]])
torch.as_tensor([1, 2]), torch.as_tensor(x) is x, torch.as_tensor(np.ones(2), dtype=torch.float)
torch.zeros(size=(2, 3)), torch.ones(2, 3, dtype=torch.long), torch.zeros(a.size(), device=a.device)
torch.full((2,), 3), torch.full(size=(2,), fill_value=0.5), torch.full_like(i, 2), torch.ones_like(x)
torch.arange(5), torch.arange(1, 2, 0.25), torch.arange(end=3), torch.linspace(0, 1, steps=3), torch.eye(2)
torch.randint(3, 4, (2,)), torch.randint(1, (2,)), torch.randint(high=1, size=(2,)), torch.randint(3, 4, size=(2,))
torch.randint(low=3, high=4, size=(2,)), torch.randint(1, size=(2,)), torch.randperm(1), torch.rand(size=(0, 2))
torch.normal(x, 0.0).detach(), torch.normal(2.0, 0.0, size=(2,)), torch.normal(mean=a, std=a * 0)
a.clone().uniform_(2, 2), a.clone().normal_(3, 0), a.clone().bernoulli_(1), torch.bernoulli(mask.float())
torch.multinomial(torch.eye(3), 1, generator=torch.Generator().manual_seed(2**40))
x.new_zeros(2), i.new_ones(2, 1), x.new_full((2,), 7), i.new_tensor([1.5]), x.new_empty(2, 3).shape
a.size(), a.size(-1), a.size().numel(), a.shape == torch.Size([3, 4]), repr(a.size()), a.nelement()
x.is_leaf, (x * 2).is_leaf, x.grad_fn is None, (x * 2).grad_fn is None, a.is_cuda, a.is_floating_point()
f"{x.sum().round()}", f"{v[0]:.2f}", [5, 6, 7][i[:1]], repr(i), repr(torch.ones(2, requires_grad=True))
a.device == torch.device("cpu"), isinstance(a.device, torch.device), str(torch.device("cuda", 1))
x.to("cpu", non_blocking=True) is x, x.to(torch.device("cpu:0"), torch.double), i.to(a), x.to(torch.float, copy=True) is x
a.int(), a.bool(), mask.byte(), i.float(), a.to(dtype=torch.int16), a.dtype == torch.bfloat16
x * torch.tensor(np.float64(2)), torch.tensor(np.float64(2)) - x, i.int() + i[0], i * v[0].double()
torch.tensor([0.1]) == torch.tensor(0.1, dtype=torch.double), i / 2, i * 0.5, mask + 1, x + i[:, None]
torch.cov(x), v.cov(correction=0), a.cov(), x[:, :3].cov(fweights=i + 1, aweights=v[:3].exp())
x.mm(y.t()), z.bmm(z.mT), x.mv(v), v.dot(v), torch.outer(v, v), torch.addmm(v[:3], x, y.T)
torch.add(x, y, alpha=2), x.sub(1, alpha=3), x.mul(y), torch.div(x, 2), torch.pow(2, x), x.pow(2), x.neg()
[torch.div(i - 7, 2, rounding_mode=mode) for mode in ("floor", "trunc", None)], a.div(0.3, rounding_mode="trunc")
x.square(), x.reciprocal(), x.ceil(), x.tan(), x.abs().log2(), x.abs().log10(), x.clamp_min(0), x.clamp_max(0)
x.lerp(y, 0.3), torch.addcmul(x, y, v, value=2), x.addcdiv(y, v), (a / mask).isinf()
x.eq(x), x.ne(y), x.lt(0), torch.le(x, y), torch.gt(x, 0), x.ge(y), torch.logical_and(i, i), mask.logical_not()
x.max(), x.max(1), x.max(axis=1), torch.min(x, dim=0, keepdim=True), torch.max(x, y), x.amax((0, 1)), x.amin(1)
x.sum(1, True), x.sum(axis=0, keepdims=True), mask.sum(dtype=torch.float), i.mean(dtype=torch.double), x.prod(1)
x.var(False), x.std(1, False, True), x.var(dim=0, correction=0), torch.std(x), x.std(axis=1), x.norm(1, 0)
x.cumsum(axis=1), z.cumprod(2), torch.cumprod(x * mask, axis=0), mask.cumprod(1), x.softmax(0, dtype=torch.double)
x.argmax(axis=1), x.any(axis=0), x.topk(2), x.sort(0, True), torch.logsumexp(x, 1), x.squeeze(axis=0)
v.expand(2, -1), v[:, None].expand_as(x.T), x.view_as(y.T), x.T.contiguous(), x.T.is_contiguous(), x.contiguous() is x
z.narrow(-1, -3, 2), z.index_select(1, i), x.masked_select(v > 0), z.unflatten(2, (2, -1)), z.flip(0, 1), z.flip(dims=[2])
mask.nonzero(), torch.nonzero(i, as_tuple=True), torch.where(mask), torch.where(mask, x, 0.0), torch.where(mask, 1.0, 0.0)
x.repeat_interleave(2), x.repeat_interleave(i, dim=0), torch.meshgrid(v, v[:2], indexing="xy"), torch.cartesian_prod(i, i)
torch.concat([x, y], dim=1), torch.stack((x, y), -1), torch.split(x, 3, dim=1), torch.flatten(z, 1), torch.clone(x)
torch.transpose(z, 0, 2), torch.permute(z, (2, 0, 1)), torch.einsum("ij,kj->ik", x, y), torch.reshape(x, (-1,))
z[0, :, i], z[:, 1, i], z[i[1:], :, 1], z[0, ..., i], z[0, None, :, i], images[1, :, i, i], images[:, i, :, 0]
images[0, :, mask[0].repeat(2)[:6]], z[1, :, [[0, 1], [2, 3]]], images[i[1:], 0, :, i[1:]], x[range(3), i], x[[]]
x[mask.byte()], x[:, mask[0].byte().numpy()], z[[[0, 1], [1, 2]]], x[i[0]], x[i[0], i], x[[0, 2]], z[:, mask]
t = z.detach().clone(); t[0, :, i] = a[:, :3]; t[1][mask] = 0; t[i[1]][0] = 5; t
t = torch.zeros(3, 4); t[1] = v; t[:, 0] += x[:, 1]; t
t = x * 1; t.clamp_(min=0); t.add_(y, alpha=2); t.pow_(2); t.sub_(v, alpha=0.5); t.sigmoid_(); t
t = a.clone(); [t.addcmul_(t, a, value=0.01).clamp_(-2, 2).sub_(t, alpha=0.1).lerp_(a, 0.7).clone() for _ in range(40)]
t = x * 1; t.addcdiv_(y, a, value=0.1).clamp_min_(-1).add_(y, alpha=2).lerp_(x, 0.25), x.sub(y, alpha=3), i.add(i, alpha=2)
x[mask], z[:, mask], z[:, mask[:, 0]], x[:, i], x.roll((1, -5), (0, 1)), v.diag(1), z.flip(0, 2), mask & ~mask.flip(1)
t = a.clone(); u = t[1]; t.addcmul_(a, a, value=2).abs_().sqrt_().lerp_(a, 0.5); u
t = mask.clone(); u = t; t &= a > 0; t |= a < -1; u
t = mask.clone(); t.bool()[0] = True; t, (a / 9).bool(), torch.tensor([np.ones(1, "f4"), np.ones(1)])
t = a.clone(); t.view(-1)[0] = 5; t.t()[1, 0] = 6; t.narrow(0, 2, 1).zero_(); t.t().contiguous().zero_(); t
t = a.clone(); t.unsqueeze_(0).transpose_(1, 2); t
t = v.detach().expand(1, -1); t.copy_(a[:1]); v
"""

FUNCTIONS = """
t = (a * 2).long(); t.unique(), torch.unique(t, return_counts=True), t.unique(True, True, True), mask.unique(dim=1, return_inverse=True), (a / mask * 0).unique()
x.fmod(0.7), torch.fmod(x, y), (i - 1).fmod(-2), torch.fmod(i * 7 - 9, i + 2), a.clone().fmod_(1), torch.true_divide(i, 2)
x.unfold(1, 2, 1), z.unfold(-1, 3, 2), images.unfold(2, 2, 2).unfold(3, 2, 2), x.t().unfold(0, 2, 2).stride(), v[0].unfold(0, 1, 1)
t = a.clone(); t.unfold(1, 2, 2)[0, 1] = 7; t, torch.isclose(a, a + 1e-3 * mask), a.isclose(a.round(), atol=0.3), z.movedim(0, -1), z.movedim((0, 1), (2, 0))
a.histc(4), torch.histc(a, 3, -1, 1), torch.histogram(a, 4), a.histogram(3, range=(0, 1), weight=a.abs(), density=True), a.histogram(torch.tensor([-1, 0, 2.0]))
i.bincount(), torch.bincount(i // 2, minlength=4), (i // 2).bincount(a[:, 0]), i[:0].bincount()
x.index_add(0, i // 2, y), torch.index_add(x, 1, i, y[:, :3], alpha=2), (x * 1).index_add_(0, i, y), a.clone().index_add_(1, i // 2, a[:, :3], alpha=-1)
x.index_fill(1, i[:2], 5), torch.index_fill(x, 0, i // 2, v[0]), (x * 1).index_fill_(-1, i - 2, 0), i.clone().index_fill_(0, i[0], 9)
torch.addmm(v, x.t(), y, beta=0.5, alpha=2), (v / 0).detach().addmm(x.t(), y, beta=0), i.addmm(i[:, None], i[None], beta=2, alpha=3)
t = x * y; u = t * 2; t.detach_() is t, t, u, t.grad_fn, t.is_leaf, t * x
x.stride(), x.t().stride(), z[:, 1].stride(), z.stride(1), v[None].stride(), v.expand(2, 4).stride(), (x.t() * 2).stride(), torch.zeros(2, 0, 3).stride()
s = v[0]; s.sum(0), s.mean(-1), s.max(0), s.argmin(0), s.softmax(0), s.cumsum(0), s.cumprod(0), s.sort(), s.topk(1), s.squeeze(0), s.transpose(0, -1), s.gather(0, i[1])
torch.exp(input=x), torch.argmax(input=x, axis=1), x.amax(axis=0, keepdims=True), x.gather(axis=0, index=i[None]), torch.matmul(input=x, other=v), torch.split(x, split_size_or_sections=2)
t, u = torch.empty(3, 4), torch.empty(0); torch.add(a, 1, out=t) is t, torch.mm(a, a.t(), out=u), torch.exp(t, out=t), u, torch.abs(a, out=None)
p = torch.empty(3), torch.empty(3, dtype=torch.long); torch.max(a, 1, out=p).indices is p[1], p, torch.arange(3, out=torch.DoubleTensor()), torch.cat([i, i], out=torch.empty(6))
[(d.is_floating_point, d.is_signed, d.itemsize, str(d)) for d in (x.dtype, i.dtype, mask.dtype, torch.uint8, torch.bfloat16)]
(f, _), (g, _) = (x.exp() * a).grad_fn.next_functions; g, f.next_functions[0][0].variable is x, f.next_functions[0][0].next_functions
c = torch.channels_last; t = images.to(memory_format=c); t, t.stride(), t.is_contiguous(), t.is_contiguous(memory_format=c), t.contiguous(memory_format=c) is t, (t * 2).stride(), t.clone(memory_format=torch.contiguous_format).stride()
c = torch.channels_last; torch.empty(2, 3, 4, 5, memory_format=c).stride(), torch.ones_like(images, memory_format=c).stride(), torch.zeros_like(x.t(), memory_format=torch.contiguous_format).stride(), torch.rand_like(images, memory_format=c).stride()
torch.sinh(x), x.cosh(), x.tanh().acos(), torch.asin(x / 9), x.atan(), x.asinh(), (x * x + 2).acosh(), (x / 9).atanh(), torch.atan2(x, v), x.logaddexp(y), (i + 1).lgamma()
m = x[:, :3] + 3 * torch.eye(3); torch.det(m), m.det(), torch.inverse(m), m.inverse()
torch.bernoulli(x.sigmoid().round()), torch.normal(x, 0.0), x.norm(0), x.var(correction=None), (x * 1).div_(y, rounding_mode="floor"), a.to("cpu", torch.float, False, True) is a
torch.add(1, 2), torch.sub(1.5, 2, alpha=2), torch.mul(True, True), torch.true_divide(1, 2), torch.add(1, x), x.div(mask * y, rounding_mode="trunc")
(torch.bernoulli(x.sigmoid()) + torch.normal(y, 1.0)).sum().backward(); x.grad, y.grad
torch.version.cuda, x[1:].untyped_storage().nbytes(), x[1].untyped_storage().data_ptr() == x.untyped_storage().data_ptr(), torch.are_deterministic_algorithms_enabled()
"""

SHARED_MEMORY = """
t, u = a[:, i], a.repeat_interleave(2, 1); t.view(-1)[1] = 9; u.flatten()[2] = 9; t, u
copy.copy(a).add_(1); a, copy.copy(x).requires_grad
torch.einsum("ij->ji", a)[0].zero_(); a.view(size=(-1,))[1] = 5; a.view_as(x)[2] = 3; a
x.sum().backward(); g = x.grad; (x * y).sum().backward(); g, g is x.grad
v.grad = a[0]; v.square().sum().backward(); a
o = torch.optim.SGD([x], 1); x.sum().backward(); g = x.grad; o.zero_grad(set_to_none=False); g
m = nn.Linear(4, 2); m(x).sum().backward(); g = m.bias.grad; m.zero_grad(False); g, copy.deepcopy(m).bias.grad
t = x * y; u = t.relu_() * y; u += t; u, t, a.relu_(), (i - 1).relu_()
n = np.zeros(2, "f4"); t, u = torch.from_numpy(n), torch.as_tensor(n); n += 1; t, u
n = np.zeros(2, "f4"); t, u, w = torch.Tensor(n), torch.FloatTensor(n), torch.tensor(n); n += 1; t, u, w
p = nn.Parameter(a); a.add_(1); p, isinstance(p, torch.Tensor), isinstance(p * 2, nn.Parameter)
x.data = a; a.mul_(2); x
x.data -= a; x.data.add_(1); x.data[0] = 7; x
x.grad = a; a.mul_(2); x.grad
m = fixed(nn.Linear(4, 2)); s = m.state_dict(); s["weight"].mul_(0.5); m.weight
m = fixed(nn.Linear(4, 2)); s = copy.deepcopy(m.state_dict()); m.weight.data.zero_(); s
m = fixed(nn.Linear(4, 2)); n = copy.deepcopy(m); m.bias.data.zero_(); n(x), isinstance(n.bias, nn.Parameter)
t = torch.autograd.Variable(a, requires_grad=True); a.add_(1); t, isinstance(a, torch.autograd.Variable)
"""

GRADIENTS = """
x.sum().backward(); x.sum().backward(retain_graph=True); x.grad, x.grad.mm(a.T)
(x * y).backward(gradient=a); x.grad
(g,) = torch.autograd.grad((x**3).sum(), x, create_graph=True); g.norm(2, dim=1)
torch.autograd.grad(outputs=x + 1, inputs=[x, y], grad_outputs=a, allow_unused=True)
t = torch.no_grad(lambda: x * 2)(), torch.inference_mode()(lambda: x * 2)(); [u.requires_grad for u in t]
torch.set_grad_enabled(False); t = x * 2; torch.set_grad_enabled(True); t, x * 2, torch.is_grad_enabled()
torch.set_grad_enabled(False)(lambda: x * 2)(), x * 2
(x * y).sum().backward(); nn.utils.clip_grad_norm_([x, y, v], 0.5), x.grad, y.grad
(x * y).sum().backward(); nn.utils.clip_grad_norm_(x, 0.5, norm_type="inf"), x.grad
(x * y).sum().backward(); nn.utils.clip_grad_value_([x], 0.5); x.grad, nn.utils.clip_grad_norm_([v], 1)
d = torch.distributions.Categorical(x.softmax(1)); d.log_prob(i), d.entropy(), d.sample((5,)).shape, d.logits
d = torch.distributions.Categorical(logits=v); d.log_prob(i), d.entropy(), d.sample().shape, d.probs
d = torch.distributions.Categorical(torch.eye(3)); d.sample(), d.sample((2,))
d = torch.distributions.Normal(x, v.exp()); d.log_prob(y), d.entropy(), d.mean, d.variance, d.sample((2,)).shape
torch.manual_seed(0); d = torch.distributions.MultivariateNormal(v, x.T @ x / 4 + torch.eye(len(v))); d.log_prob(y), d.rsample((2,)), d.mean
torch.manual_seed(0); d = torch.distributions.MultivariateNormal(x, scale_tril=v.exp().diag()); d.log_prob(v), d.sample((5,)), torch.zero_(x * 1)
r = nn.GRU(2, 3, 2); r._flat_weights_names == list(r._parameters) == list(r.state_dict()), r._get_name() == "GRU"
d = torch.distributions.Normal(0, 1); d.log_prob(x), d.sample().dtype == torch.float
d = torch.distributions.Normal(x, 1e-12); d.rsample(), d.sample()
"""

MODULES = """
m = nn.Module(); m.ls = [nn.Linear(1, 1)]; m.b = nn.Linear(1, 1); m.net = nn.Sequential(*m.ls); m.ps = list(m.parameters()); list(m.state_dict()), list(dict(m.named_parameters()))
m = fixed(nn.Linear(4, 2)); m(z), m.weight, F.linear(x, m.weight)
m = fixed(nn.Linear(4, 2)); m.double()(x.double()).detach(), m.float().bias
e, m = fixed(nn.Embedding(3, 4)), nn.Linear(4, 3, bias=False); m.weight = e.weight; m(e(i)), m.bias
m = nn.Embedding.from_pretrained(a); m(i), m.weight
m = fixed(nn.Conv2d(4, 2, 3, 2, 1, padding_mode="zeros")); m(images), m.stride, m.padding, m.kernel_size
fixed(nn.ConvTranspose2d(4, 2, 4, 2, 1, bias=False))(images), fixed(nn.Conv1d(3, 2, 2))(z)
m = fixed(nn.BatchNorm2d(4, 0.8)); m(images), m(images), m.eval()(images), m.state_dict(), m.affine
m = nn.BatchNorm1d(4, affine=False, track_running_stats=False); m(x), m.state_dict()
m = nn.BatchNorm1d(4); m.load_state_dict({k: t * 2 for k, t in m.state_dict().items() if t.ndim}), m.weight
m = fixed(nn.LayerNorm(normalized_shape=4)); m(z), m.normalized_shape, fixed(nn.GroupNorm(2, 4))(images)
m = fixed(nn.LSTM(4, 2, 2, bidirectional=True)); m.flatten_parameters(); m(z), m.state_dict()
fixed(nn.GRU(4, 2, batch_first=True))(z), fixed(nn.RNNCell(4, 2))(x), fixed(nn.LSTMCell(4, 2))(x)
m = fixed(nn.MultiheadAttention(4, 2)); m(z, z, z), m.state_dict(), isinstance(m.out_proj, nn.Linear)
m = fixed(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, 0.0), 2)); m(z), m.state_dict()
m = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2), 2); all(isinstance(k, nn.Module) for k in m.modules())
nn.MaxPool2d(2, ceil_mode=False)(images), F.avg_pool2d(images, 2, count_include_pad=True), nn.AdaptiveAvgPool2d(1)(images), nn.AvgPool2d(3).stride
t = x * 1; nn.ReLU(True)(t); u = y * 1; F.relu(u, inplace=True); t, u, nn.LeakyReLU(0.2, inplace=True)(x * 1)
t = x * 1; nn.Dropout(1.0, inplace=True)(t); u = y * 1; F.dropout(u, 1.0, True, True); t, u, nn.Dropout().eval()(x)
t = nn.Dropout2d()(torch.ones(2, 50, 9)); t.std(2), t.amax(1), nn.Dropout2d(1.0)(x), nn.Dropout2d().eval()(z), F.dropout2d(images, 0.0)
F.softmax(z), F.log_softmax(images), F.softmax(x, dim=0), F.logsigmoid(x), nn.Identity(3, k=4)(x), nn.Flatten()(z)
F.pad(z, (1, 2)), F.pad(z, (0, 1, 2, 0), value=3.0), F.pad(x, (-1, 2, 1, -2)), F.pad(i, (1, 0), value=4)
[F.pad(images, (1, 2, 0, 1), mode) for mode in ("reflect", "replicate", "circular")]
[F.pad(images, sides, mode) for sides in ((5, 5, 0, 5), (0, 1, -1, 2)) for mode in ("reflect", "replicate")], F.pad(z, (4, 0), "circular")
F.interpolate(images, scale_factor=(2, 3)), F.interpolate(F.max_pool2d(images, 2), (6, 3)), [F.leaky_relu(x * 1, s, True).exp() for s in (0.0, 0.3, 2.0)]
F.one_hot(i), F.one_hot(i, num_classes=5), F.interpolate(images, (4, 9)), nn.Upsample(scale_factor=1.5)(images)
F.cross_entropy(x, torch.tensor([1, -100, 0])), nn.CrossEntropyLoss(v.detach().abs())(x, i), nn.NLLLoss()(x, i - 100 * (i == 0))
F.cross_entropy(input=x, target=i, ignore_index=2), nn.CrossEntropyLoss(label_smoothing=0.1)(input=x, target=i)
F.mse_loss(x, v), nn.L1Loss()(x[:, :1], v), nn.SmoothL1Loss()(x, y), nn.MSELoss(size_average=False)(x, y), F.nll_loss(x, i, reduce=False)
nn.BCELoss(a.abs())(x.sigmoid(), mask.float()), F.binary_cross_entropy_with_logits(x, mask.float(), reduction="sum")
m = nn.Sequential(nn.Linear(4, 2), nn.ReLU()); m.add_module("head", nn.Linear(2, 1)); m.last = nn.Tanh(); fixed(m)(x), len(m), m[1:].state_dict()
m = nn.Sequential(OrderedDict(one=nn.Linear(4, 2), two=nn.ReLU())); m[1] = nn.Tanh(); fixed(m)(x), list(m._modules), m.one is m[0]
r = nn.Tanh(); m = nn.Sequential(r, r); m(x), [k for k, _ in m.named_children()], len(list(m.modules()))
m = nn.ModuleList([nn.Linear(1, 1)]); m += [nn.Linear(1, 2)]; list(m[-1:].state_dict()), m[-1].out_features, len(m)
m = fixed(nn.ModuleDict(dict(b=nn.Linear(1, 1), a=nn.ParameterList([a])))); m.state_dict(), m.a[0].t(), next(m.parameters())
m = nn.Module(); m.c = None; m.register_buffer("b", a); m.d = nn.Linear(1, 1); m.c = nn.Linear(1, 1); m.p = nn.Parameter(a); list(m.state_dict())
m, t = nn.Linear(1, 1), nn.Linear(1, 1); m.a, m.b, m.c = [t], {"k": t.bias}, {t}; m.eval().double(); list(m.state_dict()), t.training, t.weight.dtype.itemsize, len(list(m.modules()))
m = nn.Module(); m.__dict__["a"] = nn.Linear(1, 1); object.__setattr__(m, "p", nn.Parameter(a)); m.b = m.a; list(m.state_dict())
m = nn.Linear(1, 1); w = m.weight; m.__dict__["weight"] = a; m.weight is a, next(m.parameters()) is w
m = nn.Module(); m.a, m.b, m.c = [nn.Linear(1, 1) for _ in "abc"]; m.a = None; del m.b; m.b = m.a = m.c; list(m.state_dict()), list(m._modules)
m = nn.Linear(1, 1); w = m.weight; m.weight = None; m.weight = w; keys = list(m.state_dict()); del m.weight; m.weight = w; keys, list(m.state_dict())
m = nn.Module(); m.register_buffer("b", a, False); m.c = nn.ReLU(); m.b = m.c = nn.Parameter(a); list(m.state_dict()), list(m.buffers()), list(m.children())
m = nn.BatchNorm1d(1); del m.running_mean, m.bias; m.running_mean = m.bias = a; m.running_var = None; list(m.state_dict())
m = nn.ModuleList([nn.ReLU(), nn.ReLU(), nn.Linear(1, 1)]); m[1] = None; m.append(None).append(nn.Linear(1, 1)); len(m), m[1], m[2].in_features, [x is None for x in m[1:]], list(m.state_dict()), len(list(m.children()))
F.interpolate(images, scale_factor=2.1), F.interpolate(images, scale_factor=(1.1, 2.1)), F.interpolate(images.detach(), scale_factor=(2.1, 20.0)), F.interpolate(z.detach(), scale_factor=2.2)
m = fixed(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2, nn.LayerNorm(4))).eval(); p = torch.arange(3) > i[1:, None]; m(z, None, p), torch.no_grad()(m)(z, None, p), torch.no_grad()(m)(z, None, p * -1e9), torch.no_grad()(m)(z, None, p.flip(1))
ms = [fixed(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, 0, f, batch_first=True), 1, None, nested, False)).eval().requires_grad_(False) for f, nested in [("gelu", True), ("relu", False), (torch.relu, True)]]; [m(z.detach(), None, torch.arange(3) == i[:2, None]) for m in ms]
m = nn.Sequential(nn.ReLU(), None, nn.Tanh()); len(m), m[1], m[2](a)
m = nn.ModuleDict({"a": None, "b": nn.ReLU(), "c": nn.Linear(1, 1)}); m.f = len; m["a"] = m["c"]; m["c"] = None; del m["b"]; list(m), m["c"], list(m.state_dict())
m = nn.ParameterList([a]); m.hidden = [nn.Parameter(a)]; list(m.state_dict())
m = nn.Linear(1, 1); m.t = [nn.Linear(1, 1)]; c = copy.deepcopy(m); list(c.state_dict()), next(c.parameters()) is c.weight is not m.weight
m = nn.Module(); m.register_buffer("b", a, persistent=False); m.load_state_dict({}), m.state_dict(), list(m.double().named_buffers())
m = nn.Module(); m.register_parameter("p", None); m.q = nn.Parameter(a); m.p = m.q; [k for k, _ in m.named_parameters(remove_duplicate=False)], len(list(m.parameters()))
m = nn.Sequential(nn.Sequential(nn.Linear(1, 1))); [k for k, _ in m.named_modules(prefix="m")], list(m.parameters(recurse=False)), m.get_submodule("0.0") is m[0][0]
m = nn.Linear(4, 3); m.load_state_dict({"weight": a, "other": a}, strict=False), m.weight
m = nn.DataParallel(fixed(nn.Linear(4, 2))); m(x), list(m.state_dict())
ms = fixed(nn.BatchNorm1d(4)), fixed(nn.LayerNorm(4)), fixed(nn.RMSNorm(4)); ms[0](x); [(m.reset_parameters(), m.state_dict()) for m in ms]
nn.init.constant_(x, 2), nn.init.eye_(y), nn.init.zeros_(v), nn.init.calculate_gain("leaky_relu", 0.2)
w = nn.init.orthogonal_(x, 2).detach(); (w @ w.T).round()
"""

TRAINING = """
o = torch.optim.Adam([x, y], 0.1); s = o.state_dict(); x.square().sum().backward(); o.step(); n = len(o.state); o.load_state_dict(s); x.sum().backward(); o.step(); x, n, s["state"]
o = torch.optim.RMSprop([x], momentum=0.5); x.sum().backward(); o.step(); o.state.clear(); o.step(); x
o = torch.optim.SGD([x], 0.1, 0.9); o.state[x]["mine"] = a; x.sum().backward(); o.step(); o.step(); x
o = torch.optim.SGD([x], 1); s = torch.optim.lr_scheduler.ExponentialLR(o, 0.5); d = s.state_dict(); o.param_groups[0]["lr"] = 3; s.load_state_dict(d); s.get_last_lr(), s.step(), s.get_last_lr()
o = torch.optim.SGD([x], 1); S = torch.optim.lr_scheduler; S.StepLR(o, 1).step(); s = S.CosineAnnealingLR(o, 2); [(s.step(), s.get_last_lr()) for _ in range(4)], isinstance(s, S.LRScheduler)
D = type("D", (list,), {"__getitems__": lambda self, keys: [2 * k for k in keys]}); list(data.DataLoader(data.Subset(D(range(3)), [2, 1]), 2))
trained(lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, dampening=0, foreach=False))
trained(lambda p: torch.optim.AdamW(params=p, lr=0.1, amsgrad=False))
trained(lambda p: torch.optim.RMSprop([{"params": p, "lr": 0.1}])), trained(torch.optim.Adadelta)
o = torch.optim.SGD([x], lr=0.1); o.step(); [(x.square().sum().backward(), o.step()) for _ in range(3)]; x, x.grad
o = torch.optim.SGD([x], lr=0.1); o.lr = 5; x.sum().backward(); o.step(); o.step(); x
o = torch.optim.Adam([x]); x.sum().backward(); o.step(); o.state[x]["exp_avg"].t(), o.state_dict()["state"][0]["exp_avg_sq"]
o = torch.optim.SGD([x], lr=1); s = torch.optim.lr_scheduler.CosineAnnealingLR(o, 3, 0.1); o.param_groups[0]["lr"] = 0.5; [(o.step(), s.step(), s.get_last_lr()) for _ in range(8)]
s = torch.amp.GradScaler(enabled=False); o = torch.optim.SGD([x], 1); s.scale(x.sum()).backward(); s.unscale_(o); s.step(o); s.update(); x
list(data.DataLoader([(0.5, 1, "s", np.ones(2, "f4"), {"k": True})] * 3, 2))
list(data.DataLoader(data.TensorDataset(x, i), 2, drop_last=True)), list(data.DataLoader(a, 2)), list(data.DataLoader(np.eye(3), 2))
list(data.DataLoader(data.Subset(data.TensorDataset(a), i), 2, num_workers=0, persistent_workers=False))
list(data.DataLoader(list(range(5)), 2, sampler=data.SequentialSampler(range(3)), collate_fn=sum))
sorted(torch.cat(list(data.DataLoader(range(5), 2, True, generator=torch.Generator()))).tolist())
sorted(data.SubsetRandomSampler([4, 2])), len(list(data.RandomSampler(range(3), True, 7))), list(map(len, data.random_split(a, [2, 1])))
lr = torch.tensor(0.5); o = torch.optim.SGD([x], lr); x.sum().backward(); o.step(); lr.fill_(2); o.step(); x.detach(), float(o.param_groups[0]["lr"])
lr = torch.tensor(0.5); o = torch.optim.AdamW([x], lr); s = torch.optim.lr_scheduler.StepLR(o, 1); x.sum().backward(); o.step(); s.step(); s.load_state_dict(s.state_dict()); lr.mul_(3); o.step(); o.param_groups[0]["lr"] = 1.0; o.step(); x.detach(), lr
v = torch.__version__; [(v < w, v == w, v >= w) for w in ["2.2", "2.13.0", "2.13.1", "10", (2, 4), "2.13.0rc1", "2.13.post1", "1.x"]], v[:4], "2.2" < v
D = type("D", (data.IterableDataset,), {"__iter__": lambda self: iter(range(5))}); list(data.DataLoader(D(), 2))
"""

SNIPPETS = [
    line
    for table in (TENSORS, FUNCTIONS, SHARED_MEMORY, GRADIENTS, MODULES, TRAINING)
    for line in table.strip().splitlines()
]
