"""The functions that the stored pickles name."""

import numpy as np

import tracejit


def energy(x):
    return (np.tanh(x) ** 2).sum()


def layer(x):
    return np.tanh(x @ x.T).sum(1)


def solved(x):
    return np.linalg.solve(x @ x.T + np.eye(len(x)), x[:, 0])


def scanned(x):
    return tracejit.scan(lambda total, row: (np.sin(total) + row, total), x[0], x)[0]


def stepped(x):
    x = x.copy()
    for i in range(40):
        x[i % 3, : 1 + i % 4] *= x[0, 0]
    return x


def unsupported(x):
    return open(__file__)


class Model:
    scale = 2.0

    @tracejit.compile(strict=True)
    def forward(self, x):
        return x * self.scale
