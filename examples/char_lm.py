"""Trains a character-level language model on Python's own documentation, in NumPy, with `fa.Adafactor`."""

import time
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from tqdm import trange

import fastadafactor as fa

Floats = NDArray[np.float32]
Arrays = dict[str, Floats]
CONTEXT, EMBEDDING, HIDDEN, BATCH, STEPS, LR = 12, 32, 512, 128, 4000, 0.03
SECONDS = 40  # a slow machine stops early
rng = np.random.default_rng(0)


def initial_weights(alphabet_size: int) -> Arrays:
    sizes = {"1": (CONTEXT * EMBEDDING, HIDDEN), "2": (HIDDEN, HIDDEN), "3": (HIDDEN, alphabet_size)}
    weights = {"embedding": rng.standard_normal((alphabet_size, EMBEDDING), np.float32)}
    for layer, shape in sizes.items():
        weights[f"w{layer}"] = rng.standard_normal(shape, np.float32) / shape[0] ** 0.5
        weights[f"b{layer}"] = np.zeros(shape[1], np.float32)
    return weights


def forward(weights: Arrays, contexts: NDArray[np.intp]) -> tuple[Floats, list[Floats]]:
    """The next character's probabilities, and each layer's input."""
    inputs = [weights["embedding"][contexts].reshape(len(contexts), -1)]
    for layer in "12":
        inputs.append(np.maximum(inputs[-1] @ weights[f"w{layer}"] + weights[f"b{layer}"], 0))
    logits = inputs[-1] @ weights["w3"] + weights["b3"]
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True), inputs


def loss_and_gradients(weights: Arrays, windows: NDArray[np.intp]) -> tuple[float, Arrays]:
    contexts, answers = windows[:, :-1], (np.arange(len(windows)), windows[:, -1])
    delta, inputs = forward(weights, contexts)
    loss = -np.log(delta[answers] + 1e-12).mean()
    delta[answers] -= 1
    delta /= len(windows)
    grads = {}
    for layer, x in zip("321", reversed(inputs), strict=True):
        grads[f"w{layer}"], grads[f"b{layer}"] = x.T @ delta, delta.sum(0)
        delta = delta @ weights[f"w{layer}"].T * (x > 0 if layer != "1" else 1)
    one_hot = np.eye(len(weights["embedding"]), dtype=np.float32)[contexts.ravel()]
    return float(loss), grads | {"embedding": one_hot.T @ delta.reshape(-1, EMBEDDING)}


class PlainAdafactor:
    """The same step as one would write it in NumPy, for comparison."""

    def __init__(self, weights: Arrays) -> None:
        self.weights, self.steps, self.state = weights, 0, dict[str, Floats]()

    def average(self, key: str, sample: Floats) -> Floats:
        self.state[key] = self.state.get(key, 0) * (1 - self.steps**-0.8) + sample * self.steps**-0.8
        return self.state[key]

    def step(self, grads: Arrays) -> None:
        self.steps += 1
        for name, weight in self.weights.items():
            squares = grads[name] ** 2 + 1e-30
            if weight.ndim == 2:
                rows, columns = (self.average(f"{name}/{axis}", squares.mean(axis)) for axis in (1, 0))
                update = grads[name] * ((rows / rows.mean()) ** -0.5)[:, None] * columns**-0.5
            else:
                update = grads[name] * self.average(name, squares) ** -0.5
            scale = max(1e-3, np.sqrt(np.mean(weight**2))) / max(1, np.sqrt(np.mean(update**2)))
            weight -= LR * scale * update


def sample(weights: Arrays, alphabet: list[str], prompt: str) -> str:
    codes = [alphabet.index(character) for character in prompt]
    for _ in range(300):
        odds = forward(weights, np.array([codes[-CONTEXT:]]))[0][0].astype(np.float64) ** 2
        codes.append(rng.choice(len(alphabet), p=odds / odds.sum()))
    return "".join(alphabet[code] for code in codes)


def step_microseconds(optimizer: fa.Adafactor | PlainAdafactor, grads: Arrays) -> float:
    times = []
    for _ in range(200):
        start = time.perf_counter()
        optimizer.step(grads)
        times.append(time.perf_counter() - start)
    return 1e6 * float(np.median(times))


def main() -> None:
    alphabet, codes = np.unique(list(" ".join(" ".join(topics.values()).split())), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)
    training, held_out = windows[:-20_000], windows[-20_000 + CONTEXT :: 5]
    weights = initial_weights(len(alphabet))
    before = loss_and_gradients(weights, held_out)[0]

    optimizer = fa.Adafactor(weights, lr=LR)
    deadline = time.monotonic() + SECONDS
    with trange(STEPS, desc="training") as progress:
        for step in progress:
            loss, grads = loss_and_gradients(weights, training[rng.integers(len(training), size=BATCH)])
            optimizer.lr = LR * (1 - step / STEPS)
            optimizer.step(grads)
            progress.set_postfix(loss=f"{loss:.2f}", refresh=False)
            if time.monotonic() > deadline:
                break

    print(f"\nLoss on held-out text: {before:.2f} before, {loss_and_gradients(weights, held_out)[0]:.2f} after")
    print(f"\nSample: {sample(weights, alphabet.tolist(), 'The return value ')}\n")
    print(f"Instruction set: {fa.info()['isa']}, {fa.info()['threads']} threads")
    print(f"Weights: {sum(weight.nbytes for weight in weights.values()) / 1e3:.0f} kB")
    plain = PlainAdafactor(weights)
    for name, timed, state in [
        ("fastadafactor", optimizer, optimizer.state_dict()),
        ("plain NumPy", plain, plain.state),
    ]:
        microseconds = step_microseconds(timed, grads)
        kilobytes = sum(part.nbytes for part in state.values()) / 1e3
        print(f"{name:14}{microseconds:6.0f} µs a step, {kilobytes:.1f} kB of state")


if __name__ == "__main__":
    main()
