"""The functions that the stored pickles name."""

import numpy as np
from scipy import special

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


def with_library_steps(x):
    square = x @ x.T + np.eye(len(x))
    return np.linalg.det(square) + np.linalg.slogdet(square)[1] + special.gammaln(x).sum()


def with_batched_steps(x):
    squares = x[:, :3] @ x[:, :3].T + x[0, :, None, None] * np.eye(3)
    volumes = tracejit.vmap(lambda a: np.linalg.det(a) + np.linalg.slogdet(a)[1])(squares)
    return volumes + tracejit.vmap(lambda row: np.fft.fft(row).real)(x)


def branched(x):
    return tracejit.cond(x.sum() > 0, lambda: np.linalg.norm(x) * np.maximum(x, 0.5), lambda: -x)


def unsupported(x):
    return open(__file__)


class Model:
    scale = 2.0

    @tracejit.compile(strict=True)
    def forward(self, x):
        return x * self.scale
