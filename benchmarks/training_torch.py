"""PyTorch's side of `benchmarks.training`. Runs as a script, in a Python that has torch.

For each line on its input it takes a step on every batch, and prints what that cost.
"""

import json
import sys
import time

import numpy as np
import torch
from torch import nn


def network(name: str, weights: list[torch.Tensor]) -> nn.Module:
    def layer(index: int) -> nn.Module:
        weight, bias = weights[2 * index : 2 * index + 2]
        outputs, inputs, *kernel = weight.shape
        made = (
            nn.Conv2d(inputs, outputs, kernel, padding=1) if kernel else nn.Linear(inputs, outputs)
        )
        made.load_state_dict({"weight": weight, "bias": bias})
        return made

    hidden = [layer(0), nn.ReLU(), layer(1), nn.ReLU()]
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), *hidden, layer(2))
    return nn.Sequential(*hidden, nn.MaxPool2d(2), nn.Flatten(), layer(2))


def main() -> None:
    name, path, threads, rate, momentum = sys.argv[1:]
    torch.set_num_threads(int(threads))
    images, labels, *weights = map(torch.from_numpy, np.load(path).values())
    model = network(name, weights)
    optimiser = torch.optim.SGD(model.parameters(), lr=float(rate), momentum=float(momentum))
    batches = list(zip(images, labels, strict=True))
    for _ in sys.stdin:
        wall, cpu = time.perf_counter(), time.process_time()
        for x, label in batches:
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(model(x), label)
            loss.backward()
            optimiser.step()
        cost = [time.perf_counter() - wall, time.process_time() - cpu, loss.item()]
        print(json.dumps(cost), flush=True)


if __name__ == "__main__":
    main()
