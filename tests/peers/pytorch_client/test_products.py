"""The warning about products with a weight that no hook can see."""

import re

import accelerate
import pytest
import torch
import torch.nn.functional as F
from quantd.torch import calibrate
from support.architectures import inputs_for, small_model
from torch import nn


class Bare(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.fc = step, nn.Linear(4, 4)
        self.w, self.bias = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))
        self.register_buffer("frozen", torch.randn(4, 4))
        self.table = nn.Embedding(4, 4)

    def forward(self, x):
        return self.step(self, self.fc(x))


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.down, self.up = nn.Parameter(torch.randn(4, 2)), nn.Parameter(torch.randn(2, 4))

    def forward(self, x):
        return super().forward(x) + x @ self.down @ self.up


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


def unseen(calibrated, *args, **options):
    with pytest.warns(UserWarning, match="the hooks cannot see") as caught:
        calibrated(*args, **options)
    [warning] = [each for each in caught if "the hooks" in str(each.message)]
    return re.search("products with (.*), so those", str(warning.message))[1].split(", ")


PRODUCTS = {
    "linear": ("w", lambda m, x: F.linear(x, m.w, m.bias)),
    "keyword": ("w", lambda m, x: F.linear(input=x, weight=m.w)),
    "transposed": ("w", lambda m, x: x @ m.w.T),
    "on the left": ("w", lambda m, x: m.w.data @ x),
    "einsum": ("w", lambda m, x: torch.einsum("bi,oi->bo", [x, m.w])),
    "addmm": ("w", lambda m, x: torch.addmm(m.bias, x, m.w)),
    "convolution": ("w", lambda m, x: F.conv1d(x[None], m.w[..., None], m.bias)),
    "indexed": ("w", lambda m, x: torch.bmm(m.w[x.argmax(1)][:, None], x[..., None])),
    "cast": ("w", lambda m, x: x @ m.w.double().to(x)),
    "normalized": ("w", lambda m, x: x @ F.normalize(m.w * 2).t().contiguous()),
    "masked": ("w", lambda m, x: x @ (m.w * x.sign())),
    "split": ("w", lambda m, x: x @ m.w.chunk(2, 1)[1]),
    "operator": ("w", lambda m, x: torch.ops.aten.mm.default(x, m.w)),
    "vector": ("bias", lambda m, x: x @ m.bias),
    "buffer": ("frozen", lambda m, x: x @ m.frozen),
    "embedding": ("table.weight", lambda m, x: x @ m.table.weight.T),
    "past a hooked layer": ("fc.weight", lambda m, x: F.linear(x, m.fc.weight)),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_a_product_outside_a_layer_is_named(calibrated, case):
    name, step = PRODUCTS[case]
    assert unseen(calibrated, nn.Sequential(Bare(step)), torch.randn(4, 4)) == [f"0.{name}"]


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: nn.LSTM(4, 4), ["weight_hh_l0", "weight_ih_l0"]),
        (lambda: nn.GRUCell(4, 4), ["weight_hh", "weight_ih"]),
        (Adapted, ["down", "up"]),
        (lambda: SelfAttention(4, 2), ["in_proj_weight", "out_proj.weight"]),
        (lambda: torch.jit.script(nn.Linear(4, 4)), ["weight"]),
        (lambda: accelerate.cpu_offload(Bare(PRODUCTS["linear"][1]), "cpu"), ["w"]),
    ],
)
def test_layers_of_other_kinds_are_named(calibrated, make, names):
    assert unseen(calibrated, nn.Sequential(make()).eval(), torch.randn(4, 4)) == [f"0.{name}" for name in names]


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_fused_experts_are_named(calibrated, implementation):
    model = small_model("CausalLM", "mixtral")
    model.set_experts_implementation(implementation)
    stacks = {name for name, _ in model.named_parameters() if ".experts." in name or ".gate." in name}
    with torch.inference_mode():
        assert set(unseen(calibrated, model, inputs_for(model))) == stacks


def test_a_compiled_model_is_watched_too(calibrated):
    model, x = torch.compile(Bare(PRODUCTS["linear"][1]), backend="eager"), torch.randn(4, 4)
    with torch.no_grad():
        model(x)
    assert unseen(calibrated, model, x) == ["_orig_mod.w"]


def test_a_torchscript_model_is_refused(calibrated):
    with pytest.raises(TypeError, match=r"calibrate the nn\.Module that it was made from"):
        calibrated(torch.jit.script(nn.Linear(4, 4)), torch.ones(4))


def test_the_warning_points_at_the_users_code(client):
    model = nn.GRUCell(4, 4)
    with pytest.warns(UserWarning, match="weight_hh") as caught, calibrate(client.create_session(), model):
        model(torch.ones(4))
    assert [each.filename for each in caught] == [__file__]


HARMLESS = {
    "added": lambda m, x: (x + m.w) @ x,
    "added in place": lambda m, x: m.w.clone().add_(x) @ x,
    "normed": lambda m, x: F.layer_norm(x, [4], m.bias) * m.bias @ x,
    "looked up": lambda m, x: m.table(x.argmax(1)) @ x,
    "same dtype": lambda m, x: x.to(m.w) @ x.type_as(m.w),
    "learned input": lambda m, x: m.fc(m.w) @ x,
}


@pytest.mark.parametrize("case", HARMLESS)
def test_other_uses_of_a_weight_raise_no_alarm(calibrated, case):
    session = calibrated(Bare(HARMLESS[case]), torch.randn(4, 4))
    assert set(session.calibrators()) == {"fc._input_quantizer", "fc._weight_quantizer"}


@pytest.mark.parametrize(("task", "architecture"), [("CausalLM", "llama"), ("MaskedLM", "bert"), ("Seq2SeqLM", "t5")])
def test_ordinary_models_and_layers_left_out_raise_no_alarm(calibrated, task, architecture):
    model = small_model(task, architecture)
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    assert len(calibrated(model, inputs_for(model)).calibrators()) == 2 * len(linear)
    assert len(calibrated(model, inputs_for(model), select=lambda name, _: name == linear[0]).calibrators()) == 2


def test_a_backward_pass_raises_no_alarm_and_nothing_stays_behind(client):
    model, session = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), client.create_session()
    with calibrate(session, model):
        model(torch.randn(2, 4)).sum().backward()
        torch.optim.Adam(model.parameters()).step()
    assert len(session.calibrators()) == 4
    assert not torch.overrides.has_torch_function((torch.ones(1),))
