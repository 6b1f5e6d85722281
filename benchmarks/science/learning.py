"""Clustering and neural networks, with their derivatives written by hand."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy import ndarray

from benchmarks.science.application import Application


def k_means(points: ndarray, k: int, iterations: int) -> tuple[ndarray, ndarray]:
    centres = points[:k].copy()
    for _ in range(iterations):
        distances = np.linalg.norm(points[:, None, :] - centres[None, :, :], axis=2)
        labels = distances.argmin(axis=1)
        for j in range(k):
            centres[j] = points[labels == j].mean(axis=0)
    return centres, labels


def k_means_inputs(n: int, dimensions: int, k: int, iterations: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    means = 2 * rng.standard_normal((k, dimensions))
    return means[np.arange(n) % k] + rng.standard_normal((n, dimensions)), k, iterations


def softmax(x: ndarray) -> ndarray:
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


class Dense:
    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator) -> None:
        self.weights = rng.standard_normal((inputs, outputs)) * np.sqrt(2 / inputs)
        self.bias = np.zeros(outputs)
        self.velocity = np.zeros((inputs, outputs))

    def forward(self, x: ndarray) -> ndarray:
        self.input = x
        return x @ self.weights + self.bias

    def backward(self, gradient: ndarray, rate: float) -> ndarray:
        input_gradient = gradient @ self.weights.T
        self.velocity = 0.9 * self.velocity - rate * (self.input.T @ gradient)
        self.weights += self.velocity
        self.bias -= rate * gradient.sum(axis=0)
        return input_gradient


class Relu:
    def forward(self, x: ndarray) -> ndarray:
        self.active = x > 0
        return x * self.active

    def backward(self, gradient: ndarray, rate: float) -> ndarray:
        return gradient * self.active


class Network:
    def __init__(self, widths: list[int], rng: np.random.Generator) -> None:
        self.layers: list[Dense | Relu] = []
        for inputs, outputs in pairwise(widths):
            self.layers += [Dense(inputs, outputs, rng), Relu()]
        self.layers.pop()

    def train_on_batch(self, x: ndarray, labels: ndarray, rate: float) -> float:
        for layer in self.layers:
            x = layer.forward(x)
        probabilities = softmax(x)
        rows = np.arange(len(labels))
        loss = -np.mean(np.log(probabilities[rows, labels]))
        gradient = probabilities.copy()
        gradient[rows, labels] -= 1
        gradient /= len(labels)
        for layer in reversed(self.layers):
            gradient = layer.backward(gradient, rate)
        return loss


def network_epoch(network: Network, x: ndarray, labels: ndarray, batch: int, rate: float) -> np.floating:
    """One pass of gradient descent with momentum. Returns the mean loss."""
    losses = []
    for start in range(0, len(x), batch):
        losses.append(network.train_on_batch(x[start : start + batch], labels[start : start + batch], rate))
    return np.mean(losses)


def network_epoch_inputs(batches: int, batch: int, features: int, hidden: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batches * batch, features))
    labels = (x @ rng.standard_normal((features, 10))).argmax(axis=1)
    return Network([features, hidden, hidden // 2, 10], rng), x, labels, batch, 0.01


def recurrent_network(
    tokens: ndarray, embedding: ndarray, recurrent: ndarray, readout: ndarray, bias: ndarray
) -> tuple[float, ndarray, ndarray, ndarray, ndarray]:
    """The loss of predicting each next token, and its clipped gradients, by backpropagation through time."""
    steps = len(tokens) - 1
    states = [np.zeros(len(bias))]
    predictions = []
    loss = 0.0
    for t in range(steps):
        states.append(np.tanh(embedding[tokens[t]] + recurrent @ states[-1] + bias))
        scores = np.exp(readout @ states[-1])
        predictions.append(scores / scores.sum())
        loss -= np.log(predictions[t][tokens[t + 1]])

    d_embedding, d_recurrent = np.zeros_like(embedding), np.zeros_like(recurrent)
    d_readout, d_bias = np.zeros_like(readout), np.zeros_like(bias)
    d_state = np.zeros(len(bias))
    for t in range(steps - 1, -1, -1):
        d_scores = predictions[t].copy()
        d_scores[tokens[t + 1]] -= 1
        d_readout += np.outer(d_scores, states[t + 1])
        d_input = (1 - states[t + 1] ** 2) * (readout.T @ d_scores + d_state)
        d_embedding[tokens[t]] += d_input
        d_recurrent += np.outer(d_input, states[t])
        d_bias += d_input
        d_state = recurrent.T @ d_input
    for gradient in (d_embedding, d_recurrent, d_readout):
        np.clip(gradient, -5, 5, out=gradient)
    return loss, d_embedding, d_recurrent, d_readout, d_bias


def recurrent_network_inputs(steps: int, vocabulary: int, hidden: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    shapes = (vocabulary, hidden), (hidden, hidden), (vocabulary, hidden), (hidden,)
    return rng.integers(vocabulary, size=steps + 1), *(0.05 * rng.standard_normal(shape) for shape in shapes)


def layer_norm(x: ndarray, scale: ndarray, shift: ndarray) -> ndarray:
    mean = x.mean(axis=-1, keepdims=True)
    return scale * (x - mean) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5) + shift


def gelu(x: ndarray) -> ndarray:
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def self_attention(x: ndarray, mix: ndarray, project: ndarray, heads: int) -> ndarray:
    length, width = x.shape
    q, k, v = (part.reshape(length, heads, -1).transpose(1, 0, 2) for part in np.split(x @ mix, 3, axis=-1))
    scores = q @ k.transpose(0, 2, 1) / (width // heads) ** 0.5
    scores = np.where(np.tri(length, dtype=bool), scores, -1e9)
    return (softmax(scores) @ v).transpose(1, 0, 2).reshape(length, width) @ project


def gpt(tokens: ndarray, parameters: dict[str, Any], heads: int) -> ndarray:
    """A decoder-only transformer's scores for the token after each position."""
    x = parameters["tokens"][tokens] + parameters["positions"][: len(tokens)]
    for block in parameters["blocks"]:
        x = x + self_attention(layer_norm(x, **block["first_norm"]), block["mix"], block["project"], heads)
        x = x + gelu(layer_norm(x, **block["second_norm"]) @ block["widen"]) @ block["narrow"]
    return layer_norm(x, **parameters["last_norm"]) @ parameters["tokens"].T


def gpt_inputs(length: int, vocabulary: int, width: int, heads: int, layers: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)

    def weights(*shape: int) -> ndarray:
        return 0.05 * rng.standard_normal(shape, dtype=np.float32)

    def norm() -> dict[str, ndarray]:
        return {"scale": 1 + weights(width), "shift": weights(width)}

    def block() -> dict[str, Any]:
        attention = {"first_norm": norm(), "mix": weights(width, 3 * width), "project": weights(width, width)}
        dense = {"second_norm": norm(), "widen": weights(width, 4 * width), "narrow": weights(4 * width, width)}
        return attention | dense

    parameters = {
        "tokens": weights(vocabulary, width),
        "positions": weights(2 * length, width),
        "blocks": [block() for _ in range(layers)],
        "last_norm": norm(),
    }
    return rng.integers(vocabulary, size=length), parameters, heads


APPLICATIONS = [
    Application(k_means, k_means_inputs, (5000, 4, 8, 20), (40, 3, 3, 5)),
    Application(network_epoch, network_epoch_inputs, (100, 32, 64, 128), (14, 4, 5, 8)),
    Application(recurrent_network, recurrent_network_inputs, (300, 65, 100), (15, 7, 6)),
    Application(gpt, gpt_inputs, (128, 1000, 192, 6, 6), (7, 19, 8, 2, 2), tolerance=2e-5),
]
