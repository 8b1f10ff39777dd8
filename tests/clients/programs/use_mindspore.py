"""Run code that exports `net` in a folder, and leave an input and MindSpore's result there."""

import os
import sys

import mindspore
import numpy as np
from mindspore import nn

CODE, FOLDER = sys.argv[1:]
os.chdir(FOLDER)
mindspore.set_seed(0)
net = nn.SequentialCell(nn.Conv2d(3, 4, 3, stride=8), nn.BatchNorm2d(4), nn.ReLU())

exec(CODE)

x = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
np.save("x.npy", x)
np.save("y.npy", net(mindspore.Tensor(x)).asnumpy())
