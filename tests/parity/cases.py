"""Specs that between them use every layer, loss, optimizer and schedule, mostly at odd sizes."""

# ruff: noqa: E501  (a case reads best as one line)

from tests.parity.harness import spec

# fmt: off
FORMULAS = {
    "operators": spec("x: f32[..4, 3]", "a: dense(19); b: dense(19) <- x; p = abs(a) + 0.5; c = -a + b * 2 - a / p + 3 / p - (1 - b) / 4; d = p ** b + 2 ** a + a ** 2 + b ** 3 + p ** -2 + p ** 0.5 + p ** -0.5 + p ** 1.7 + a ** 0 + a ** 1; e = (a < b) * a + (a <= 0.3) * b + (0.1 > a) + (a >= b) * 3 + (a == a) * b + (a != b); concat(axis=1) <- c, d, e", optimizer="sgd(lr=0.01)"),
    "functions": spec("x: f32[3]", "a: dense(21); b: dense(21) <- x; p = softplus(b) + 0.1; y = concat(exp(a), log(p), sqrt(p), rsqrt(p), sin(a * 3), cos(b), erf(a), minimum(a, b), maximum(a, 0.2), clamp(a, -0.3, 0.5), clamp(a, low=b), clamp(a, b, p), where(a > b, a, 2), where(relu(a), b, p), a * detach(a + b), gelu(a, approximate=\"tanh\"), sigmoid(b))"),
    "broadcast_parameters": spec("x: f32[3, ..5, 4]", "param s: f32[] = 0.5; param row: f32[4] = normal(1); param column: f32[3, 1, 1] = uniform(1); param unused: f32[2] = 1; a = x * s + row / (1 + column ** 2) - [1, 2, 3, 4] * exp(s); transpose([2, 0, 1]); softmax(axis=1); transpose([1, 2, 0]); b = maximum(it, row * column) * dim(x, 1) + concat(row[:2] * s, a[0, 0, 2:]); group_norm(1)"),
    "indexing": spec("x: f32[3, 6, 7]", "a: conv2d(5, 1); z = concat(a[0, -1], a[-2, 1:5, 3], flatten(a[1::2, ::4, -5:-1:3]), flatten(a[..., 2]), flatten(a[None, :, None, 4:99, 0] * a[:, 0, None, :2]), a[4, 5, 6][None], flatten(a[...]))"),
    "indexing_varying_lengths": spec("x: f32[..11, 3]; t: i32[dim(x, 0), 2]", "a: dense(5) <- x; ids = t[1:, -1]; e: embedding(4, 5); z = concat(a[1:] - a[:-1] + e, a[::3], a[-2:], a[:2], a[-1][None], a[dim(x, 0) // 2:], a[dim(x, 0) // 4:dim(x, 0) // 4 + 3], a[:-1] * (t[:-1, :1] != 2), axis=0)"),
    "products_with_parameters": spec("x: f32[..5, 7]", "param w: f32[7, 19] = normal(0.3); param v: f32[19] = normal(0.3); param m: f32[4, 7] = normal(0.3); param stack: f32[2, 7, 3] = normal(0.3); h = tanh(x @ w); back = h @ transpose(w, [1, 0]); z = concat(h @ v, flatten(back), flatten(m @ transpose(back, [1, 0])), flatten(back @ stack), w @ h[0], (m @ w)[1] * (v @ v), back[0] @ stack[1], einsum(\"ti,oi->o\", back, m), w[2])"),
    "products_of_values": spec("x: f32[2, ..6, 3]", "a: dense(5); b: dense(5) <- x; s = a @ transpose(b, [0, 2, 1]); z = concat(flatten(softmax(s) @ b), flatten(einsum(\"htd,hte->de\", a, b)), flatten(a[0, 0] @ transpose(b, [0, 2, 1])), flatten(a @ b[1, 0]), (a[0, 0] @ b[0, 0])[None], flatten(a[0] @ transpose(b, [0, 2, 1]) @ b), flatten(einsum(\"...d,...d\", a, b[:1])))"),
    "einsums": spec("x: f32[4, 3]", "param p: f32[4, 4] = normal(1); a: dense(4); b: dense(1) <- x; z = concat(einsum(\"ii,ij->j\", a, p), einsum(\"ii,jj->i\", p, a), flatten(einsum(\"ij,ij->ji\", a, b)), flatten(einsum(\"ba,cb\", a, p)), flatten(einsum(\"i,j->ij\", a[0], p[1])), einsum(\"ij,kj->k\", b, a), einsum(\"ij,ji->\", a, p)[None], einsum(\",i->i\", a[0, 0], a[1]))"),
    "reductions": spec("x: f32[3, ..5, 4]", "param p: f32[3, 2] = normal(1); a: conv2d(19, 1); z = concat(sum(a, [1, 2]), flatten(mean(a, -1)), flatten(amax(a, 0)), amax(a, [1, -1]), flatten(logsumexp(a, 1)), flatten(a - logsumexp(a, 0, keepdim=true)), flatten(a / amax(abs(a), keepdim=true)), (sum(a) / 50 + mean(a) + amax(a) + logsumexp(a))[None], logsumexp(p, 1) * amax(p) + sum(p))", optimizer="sgd(lr=0.002)"),
    "tied_embeddings": spec("x: i32[..6]", "table: embedding(21, 7); h: tanh; dense(21, weight=\"table.weight\"); again: embedding(21, 7, weight=\"table.weight\") <- x; scores: dense(21, bias=false, weight=\"table.weight\") <- h; z = scores + again @ transpose(table.weight, [1, 0])", loss="cross_entropy", optimizer="adam(lr=0.01)"),
    "reuse": spec("x: f32[2, 5, 4]; y: f32[2, 6, ..4]", "a: { conv2d(7, 2); batch_norm; relu; global_avg_pool; dense(4) } <- x; b: reuse(a) <- y; c: { dense(4); param w: f32[4, 4] = normal(1); y = it @ w }; reuse(c); z = abs(a - it)", optimizer="sgd(lr=0.05, momentum=0.5)"),
    "attend_and_rotary": spec("x: f32[..9, 3]; y: f32[5, 2]", "dense(12) <- x; q: rotary(2); k: dense(6) <- y; attend(2, kv_heads=1) <- q, k, k; attend(3, causal=true, window=4) <- it, q, it", batch=3),
}

LAYERS = {
    "dense": spec("x: f32[7]", "dense(3)"),
    "dense_channel_counts": spec("x: f32[33]", "dense(70); relu; dense(33, bias=false); dense(7); dense(1); dense(3)", batch=19),
    "dense_on_last_axis": spec("x: f32[2, ..5, 3]", "dense(17); tanh; dense(4)"),
    "dense_transposed": spec("x: f32[..4, 7]", 'a: dense(70, transposed=true); tanh; dense(7, weight="a.weight"); b: dense(19); dense(7, false, "b.weight", true); dense(3, transposed=true)'),
    "dense_over_several_tiles": spec("x: f32[520]", "dense(272); relu; dense(130)", batch=70),
    "activations": spec("x: f32[9]", "normalize(std=0.2); dense(33); a: relu6; b: gelu <- x; c: dense(33); hardswish <- c; dense(7); silu; dense(7); leaky_relu(0.2); dense(17); gelu; dense(5); tanh; dense(33); d: sigmoid; add <- a, d"),
    "softmaxes": spec("x: f32[3, 5]", "dense(33); softmax; dense(7); log_softmax; transpose([1, 0]); softmax"),
    "conv2d": spec("x: f32[3, 7, 9]", "conv2d(7, kernel=3)"),
    "conv2d_channel_counts": spec("x: f32[1, 9, 8]", "conv2d(3, 3, padding=1); conv2d(33, 2, bias=false); relu; conv2d(7, 1); conv2d(1, 3, padding=2)"),
    "conv2d_whole_vectors": spec("x: f32[16, 8, 8]", "conv2d(32, 3, padding=1); relu; conv2d(80, 3, stride=2, padding=1); conv2d(16, 1, stride=2)"),
    "conv2d_geometry": spec("x: f32[3, 19, 14]", 'conv2d(7, [4, 2], stride=[2, 1], padding=[3, 0]); conv2d(5, 3, dilation=[2, 3], padding=1); conv2d(4, [2, 4], padding="same", dilation=[3, 1]); conv2d(3, 2, stride=3)'),
    "conv2d_groups": spec("x: f32[6, 9, 7]", "conv2d(33, 3, groups=3, padding=1); conv2d(33, 3, stride=2, padding=1, groups=33); conv2d(66, 2, groups=33, bias=false); conv2d(4, 1, groups=2)"),
    "conv1d": spec("x: f32[3, ..23]", 'conv1d(7, 3, stride=2, padding=1); conv1d(14, 2, dilation=3, groups=7, padding="same"); conv1d(14, 3, groups=14, padding=2); conv1d(33, 4)'),
    "conv_transpose2d": spec("x: f32[3, 4, 5]", "conv_transpose2d(33, 4, stride=2, padding=1); conv_transpose2d(6, [1, 2], stride=[2, 3], groups=3, bias=false); conv_transpose2d(1, 3, dilation=2, padding=[3, 0])", batch=3),
    "pools_2d_with_remainders": spec("x: f32[3, 23, 20]", "conv2d(7, 1); max_pool2d(2); avg_pool2d(3, stride=1, padding=1); max_pool2d([3, 2], stride=[2, 1], padding=1); avg_pool2d([4, 3])"),
    "pools_1d_with_remainders": spec("x: f32[3, ..47]", "conv1d(33, 1); max_pool1d(3, stride=2, padding=1); avg_pool1d(2, padding=1); max_pool1d(2, stride=3); upsample(2); global_avg_pool"),
    "upsample_and_global_pool": spec("x: f32[3, 3, 4]", "conv2d(7, 1); upsample(3); conv2d(33, 2); global_avg_pool"),
    "batch_norm": spec("x: f32[3, 5, 6]", "batch_norm; conv2d(33, 3); batch_norm(eps=0.01, momentum=0.3); relu; conv2d(1, 1, bias=false); batch_norm; flatten; dense(7); batch_norm", batch=9),
    "batch_norm_on_varying_length": spec("x: f32[3, ..11]", "conv1d(7, 2); batch_norm; relu6; conv1d(16, 1); batch_norm"),
    "layer_and_rms_norm": spec("x: f32[..4, 7]", "layer_norm; dense(33); rms_norm; dense(3); layer_norm(eps=0.1); dense(16); rms_norm(eps=0.1)"),
    "group_norm_and_normalize": spec("x: f32[3, 4, ..5]", "normalize(mean=[1, 0, -2], std=[2, 0.5, 3]); conv2d(33, 1); group_norm(3); conv2d(7, 1); group_norm(7, eps=0.1); normalize(0.5, 2); group_norm(1); flatten"),
    "embedding_with_repeated_indices": spec("x: i32[..9]", "embedding(3, 33); position_embedding; dense(4)"),
    "embedding_with_a_padding_row": spec("x: i32[..9]", "a: embedding(3, 33, padding_idx=1); embedding(3, 33, padding_idx=-1) <- x; z = (it + 1) * (a + 2); dense(3, weight=\"a.weight\")"),
    "embedding_with_unused_rows": spec("x: i32[2, 2]", "embedding(60, 7); flatten", optimizer="adamw(lr=0.01)"),
    "lstm": spec("x: f32[6, 3]", "lstm(7); lstm(33, layers=2, bidirectional=true); last"),
    "gru": spec("x: f32[6, 3]", "gru(33); gru(7, layers=2, bidirectional=true); mean(0)"),
    "recurrences_on_varying_length": spec("x: i32[..9]", "embedding(11, 5); lstm(16, bidirectional=true); gru(1, bidirectional=true); gru(3); last"),
    "attention": spec("x: f32[7, 5]", "dense(33); attention(3); attention(1, causal=true)"),
    "attention_on_varying_length": spec("x: f32[..35, 3]", "dense(32); attention(2, causal=true); attention(32)", batch=3),
    "log_mel": spec("x: f32[2, ..150]", "conv1d(3, 2); log_mel(1000, 5, hop=11); conv2d(4, [2, 1])", batch=3, optimizer="sgd(lr=0.001)"),
    "shapes": spec("x: f32[3, 4, 5]", "conv2d(7, 1); transpose([2, 0, 1]); dense(3); reshape([3, -1, 5]); conv2d(2, 2); mean(-1); transpose([1, 0]); last; dense(6); reshape([2, 3]); flatten"),
    "broadcasts": spec("x: f32[3, 4, 5]", "a: conv2d(7, 1); global_avg_pool; b: reshape([7, 1, 1]); mean(0) <- a; c: mean(0); d: conv2d(1, 1) <- a; e: mul <- a, b; f: add <- c, e, d; mul <- f, c"),
    "concat": spec("x: f32[3, 4, 5]", "a: conv2d(7, 1); b: conv2d(33, 1); c: concat <- a, x, b; d: tanh; e: concat(axis=-1) <- c, d; concat(axis=1) <- e, e; conv2d(2, 2)"),
    "several_inputs": spec("a: f32[..6, 3]; t: i32[..6]; u: f32[..4, 7]", "p: dense(7); q: embedding(5, 7) <- t; r: add <- p, q; concat <- r, u; gru(4); mean(0)"),
    "shared_values": spec("x: f32[5]", "a: dense(7); b: relu; c: mul <- a, a; d: dense(7) <- b; e: add <- a, b, c, d, d; residual { residual { tanh } } shortcut { dense(7) }"),
    "batch_of_one": spec("x: f32[3, 6, 6]", "conv2d(7, 3); batch_norm; relu; max_pool2d(2); flatten; dense(3)", batch=1, loss="cross_entropy"),
    **FORMULAS,
}

_SMALL = "x: f32[2, 4, 3]", "conv2d(7, 2); batch_norm; tanh; flatten; dense(33); relu; dense(5)"

TRAINING = {
    "cross_entropy_sgd_momentum": spec(*_SMALL, loss="cross_entropy", optimizer="sgd(lr=0.05, momentum=0.9, weight_decay=0.1)"),
    "smoothing_nesterov_step": spec("x: f32[..5, 3]", "dense(33)", loss="cross_entropy(label_smoothing=0.2, ignore_index=2)", optimizer="sgd(lr=0.1, momentum=0.8, nesterov=true)", schedule="step(every=2, factor=0.3)"),
    "class_axis_adam": spec("x: f32[2, 6, 5]", "conv2d(7, 2); batch_norm; conv2d(3, 1)", loss="cross_entropy(axis=0, ignore_index=1)", optimizer="adam(lr=0.01)"),
    "nll_adam_decay": spec("x: f32[9, 3]", "dense(4); log_softmax; transpose([1, 0])", loss="nll(ignore_index=0, axis=0)", optimizer="adam(lr=0.01, betas=[0.7, 0.8], eps=1e-3, weight_decay=0.2)"),
    "l1_adamw_cosine_clipped": spec(*_SMALL, loss="l1", optimizer="adamw(lr=0.01, weight_decay=0.3)", schedule="cosine(steps=3, warmup=1, min_lr=1e-3)", clip_norm=0.1),
    "huber_rmsprop_warmup": spec(*_SMALL, loss="huber(delta=0.6)", optimizer="rmsprop(lr=0.003, alpha=0.9)", schedule="cosine(steps=9, warmup=3)"),
    "bce_adagrad_unclipped": spec(*_SMALL, loss="bce", optimizer="adagrad(lr=0.02, eps=1e-4)", clip_norm=1000),
    "accumulate": spec(*_SMALL, optimizer="sgd(lr=0.1, momentum=0.5)", accumulate=3, clip_norm=0.5, schedule="cosine(steps=2, min_lr=0.02)"),
    "two_heads": spec("x: f32[4]; target kind: i32[]; target size: f32[2]", "h: dense(9); scores: dense(3); width: dense(2) <- h; output scores, width", loss="cross_entropy(scores, kind, weight=[1, 0.2, 3], label_smoothing=0.1) + 0.3 * huber(width, size) + 0.1 * sum(h.weight ** 2) + abs(width)", accumulate=2),
    "class_weights_accumulated": spec("x: f32[..4, 3]", "dense(4); log_softmax", loss="nll(weight=[0.5, 2, 0.1, 1])", accumulate=2, ema=0.6),
    "soft_targets_and_pos_weight": spec("x: f32[3, ..4]; target p: f32[5, dim(x, 1)]; target q: f32[3]", "a: conv1d(5, 1); global_avg_pool; b: dense(3); c: sigmoid", loss="cross_entropy(a, p, axis=0, weight=[1, 2, 3, 0.5, 1], label_smoothing=0.2) + bce(b, q, pos_weight=[0.5, 1, 3]) + bce(c, q, pos_weight=2) + cross_entropy(b, softmax(a[:3, 0])) + mse(b, 1)"),
    "focal_and_sample_weights": spec("x: f32[3, ..4]; target k: i32[dim(x, 1)]; target w: f32[]; target p: f32[5, dim(x, 1)]", "a: conv1d(5, 1); s: softmax(axis=0)", loss='abs(w) * (1 - exp(-cross_entropy(a, k, axis=0, ignore_index=2, reduction="none"))) ** 2 * cross_entropy(a, k, 0.1, 2, 0, [1, 2, 3, 0.5, 1], "none") + x[0] * cross_entropy(a, p, 0.2, axis=0, reduction="none") + x[1] * nll(s, k, 2, 0, reduction="none")', accumulate=2),
    "element_losses_unreduced": spec("x: f32[2, 3, 4]; target y: f32[2, 3, 4]; target q: f32[2, 3, 4]", "a: conv2d(2, 1)", loss='x * (mse(a, y, reduction="none") + l1(a, 1, reduction="none")) + amax(huber(a, y, 0.5, "none"), 0) * bce(a, q, [1, 2, 3, 4], "none")'),
    "unreduced_alone": spec("x: f32[..4, 3]", "dense(4)", loss='cross_entropy(weight=[0.5, 2, 0.1, 1], ignore_index=1, reduction="none")', accumulate=2),
    "contrastive_without_targets": spec("x: f32[4]; y: f32[4]", "a: dense(19) <- x; b: reuse(a) <- y; output a", loss="contrastive(a, b, scale=5) + contrastive(b, a) + l1(a[:4], x)", optimizer="sgd(lr=0.01)"),
    "noise_and_dropout": spec("x: f32[..3, 5]", "mu: dense(19); checkpoint { n = randn_like(mu); z = tanh(mu + exp(mu / 2) * n); d: dropout(0.4); y: dense(5) }; output y, n, d", loss="bce(y, x) + mean(mu ** 2)"),
    "groups_linear_ema": spec(*_SMALL, 'for "*.bias", "1.*" { weight_decay = 0; lr = 0.03 }', 'for "1.weight" { lr = 0.001 }', optimizer="adamw(lr=0.01, weight_decay=0.5)", schedule="linear(steps=4, warmup=0.3, min_lr=1e-3)", ema=0.9),
    "schedule_over_the_run": spec(*_SMALL, 'for "*.weight" { weight_decay = 0.5 }', schedule="cosine(warmup=0.1, min_lr=0.01)"),
}

_BACKBONE = "x: f32[3, 7, 6]", "c1: conv2d(7, 3); n1: batch_norm; relu; residual { c2: conv2d(7, 3, padding=1, bias=false); n2: batch_norm }; relu; global_avg_pool; head: dense(3)"

FROZEN = {
    "only_the_head": spec(*_BACKBONE, update='["head.*"]', optimizer="adamw(lr=0.01)"),
    "only_the_first_layer": spec(*_BACKBONE, update='["c1.*"]', clip_norm=0.01),
    "biases_and_one_norm": spec(*_BACKBONE, update='["*.bias", "n2.weight"]'),
    "gates_before_frozen_layers": spec("x: f32[2, 9, 8]", "first: conv2d(7, 1); relu; max_pool2d(3, 2, 1); conv2d(20, 1); relu6; conv2d(3, 1); tanh; max_pool2d(2); flatten; dense(33); relu; dense(2)", update='["first.*"]'),
    "adapters": spec("x: f32[3, ..5]", "conv1d(7, 1); transpose([1, 0]); a: dense(70); gelu; b: dense(19, bias=false, transposed=true); residual { dense(19) }", adapter="lora(3, alpha=7)", optimizer="adamw(lr=0.01)", clip_norm=0.1),
    "adapters_shared_and_tied": spec("x: i32[..6]", 'e: embedding(11, 8); a: { q: dense(8); layer_norm }; reuse(a); t: dense(8); u: dense(8, weight="t.weight"); plain: dense(8); dense(11, weight="e.weight")', 'for "*.lora_B.*" { lr = 0.2 }', loss="cross_entropy + sum(a.q.lora_A.weight ** 2)", adapter='lora(17, on=["a.*", "[atu]*"])', update='["a.1.*", "a.q.bias"]', ema=0.5),
    "parts_of_sequence_layers": spec("x: i32[5]", "embedding(9, 6); r: lstm(6); a: attention(2); g: gru(3); layer_norm", update='["r.weight_hh*", "a.out_proj.*", "g.bias_ih*"]'),
    "some_channels_of_convolutions": spec("x: f32[3, 6, 5]", "conv2d(12, 2); batch_norm; relu6; conv2d(12, 3, padding=1, groups=12); conv2d(18, 1, groups=3); conv_transpose2d(5, 2, stride=2)", 'for "*" { channels = 0.3 }', optimizer="adamw(lr=0.01, weight_decay=0.5)", clip_norm=0.1, ema=0.5),
    "some_channels_of_tied_and_recurrent_layers": spec("x: i32[..5]", 'e: embedding(11, 9); a: dense(20); layer_norm; dense(9, weight="a.weight", transposed=true); gru(9); dense(11, weight="e.weight")', 'for "*weight*" { channels = 0.6 }', loss="cross_entropy + mean(a.weight ** 2)", optimizer="sgd(lr=0.05, momentum=0.9, weight_decay=0.1)", accumulate=2),
}
# fmt: on
