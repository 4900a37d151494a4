"""What only `fit` can tell a model: the run's length, and how to balance its classes."""

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.parity.harness import built, loaded, spec

RATES = [0.5, 1, 1, 0.75, 0.5, 0.25]  # a linear schedule's, with a warm-up of 0.3 of six updates


def test_a_run_matches_a_loop_written_in_pytorch():
    """One batch holds all the rows, so their order does not matter."""
    text = spec(
        "x: f32[4]",
        "head: dense(3)",
        'for "*" { lr = 0.3; weight_decay = 0 }',
        'for "*.weight" { weight_decay = 0.2 }',
        'for "*.bias" { lr = 0.1 }',
        batch=12,
        loss='cross_entropy(weight="balanced")',
        optimizer="sgd(lr=0.05, weight_decay=0.5)",
        schedule="linear(warmup=0.3)",
        ema=0.7,
    )
    x = np.random.default_rng(0).standard_normal((12, 4), np.float32)
    y = np.repeat([0, 1, 2], [7, 4, 1])
    with built(text) as artifact, loaded(artifact) as model:
        start = model.get_params()
        model.fit(x, y, epochs=len(RATES), valid_fraction=0, progress=False)
        ours, our_average = model.get_params(), model.get_params(averaged=True)

    twin = nn.ModuleDict({"head": nn.Linear(4, 3)}).double()
    twin.load_state_dict({name: torch.tensor(array) for name, array in start.items()})
    groups = [
        {"params": [twin.head.weight], "lr": 0.3, "weight_decay": 0.2},
        {"params": [twin.head.bias], "lr": 0.1},
    ]
    optimizer, average = (
        torch.optim.SGD(groups),
        AveragedModel(twin, multi_avg_fn=get_ema_multi_avg_fn(0.7)),
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [*RATES, 0].__getitem__)
    criterion = nn.CrossEntropyLoss(torch.tensor(len(y) / (3 * np.bincount(y))))
    for _ in RATES:
        optimizer.zero_grad()
        criterion(twin.head(torch.tensor(x).double()), torch.tensor(y)).backward()
        optimizer.step()
        scheduler.step()
        average.update_parameters(twin)
    for actual, expected in (ours, twin), (our_average, average.module):
        for name, tensor in expected.state_dict().items():
            np.testing.assert_allclose(actual[name], tensor, rtol=0, atol=1e-6, err_msg=name)
