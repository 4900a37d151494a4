"""The float32 PyTorch twin behind the API of a loaded artifact, to try the harness on."""

import torch

from benchmarks.twins.torch_model import TorchTwin
from benchmarks.twins.torch_training import Updater
from benchmarks.workload import Batch


def starting_parameters(network):
    torch.manual_seed(0)
    return {name: tensor.numpy() for name, tensor in TorchTwin(network).state_dict().items()}


class TorchStandIn:
    def __init__(self, network):
        self.twin, self.training = TorchTwin(network), network.training
        self.twin.load(starting_parameters(network))
        self.updater = Updater.of(network, self.twin.trained_parameters())

    def get_params(self):
        return {name: tensor.numpy().copy() for name, tensor in self.twin.state_dict().items()}

    def set_params(self, arrays):
        self.twin.load(self.get_params() | arrays)

    def _loss(self, x, y, training):
        return self.twin.train(training).loss(*map(torch.tensor, Batch(x, y).feeds.values()))

    def predict(self, x):
        return self.twin.eval()(*map(torch.tensor, x.values())).detach().numpy()

    def evaluate(self, x, y):
        return {"loss": self._loss(x, y, False).item()}

    def gradients(self, x, y):
        before, trained = self.get_params(), self.twin.trained_parameters()
        gradients = torch.autograd.grad(self._loss(x, y, True), list(trained.values()))
        self.twin.load(before)
        return {name: gradient.numpy() for name, gradient in zip(trained, gradients, strict=True)}

    def step(self, x, y):
        loss = self._loss(x, y, True)
        (loss / self.training.accumulate).backward()
        self.updater.finish_batch()
        return loss.item()
