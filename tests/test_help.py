"""What `help()` shows of the public names."""

import inspect
import pydoc

import pytest

import fastadafactor as fa

NUMPY_CLASSES = [value for name in fa.__all__ if inspect.isclass(value := getattr(fa, name))]
FUNCTIONS = [value for name, value in vars(fa.ops).items() if inspect.isfunction(value) and not name.startswith("_")]


@pytest.mark.parametrize("subject", FUNCTIONS + NUMPY_CLASSES, ids=lambda subject: subject.__name__)
def test_types_are_shown_by_their_short_names(subject):
    text = pydoc.plain(pydoc.render_doc(subject))
    assert subject.__name__ in text
    assert not [expanded for expanded in ("numpy._typing", "numpy.ndarray[", "<class ") if expanded in text]


@pytest.mark.parametrize("name", ["Adafactor", "Adam", "AdamW", "Lamb", "Lion", "SGD", "optim.Adafactor"])
def test_a_torch_class_explains_each_argument(name):
    pytest.importorskip("torch")
    kind = pydoc.locate(f"fastadafactor.torch.{name}")
    arguments = {*inspect.signature(kind).parameters, "max_grad_norm", "in_backward", "offload"} - {"options"}
    assert not [argument for argument in arguments if f" {argument}: " not in kind.__doc__]
    assert "<class " not in str(inspect.signature(kind))
