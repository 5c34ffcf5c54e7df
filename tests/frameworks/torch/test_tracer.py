"""For torch modules, the reference is the signature that torch.export gives."""

import copy
import threading

import numpy
import pytest
import torch
from thinc.types import ArgsKwargs
from torch import nn
from torch.export.experimental import _export_forward_backward

from tests.signatures.helpers import floats, gradient_paths, shapes
from thinc_shims import ShimError, parameters, signature, wrap
from thinc_shims.frameworks.torch.trials import BoundsChecks

OUTSIDE = torch.arange(4.0)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("same", torch.ones(4))
        self.register_buffer("idle", torch.ones(2, dtype=torch.int64))
        self.scale, self.unused = torch.full((4,), 2.0), torch.ones(3)

    def forward(self, x, pair, *, extra):
        self.calls += 1
        self.same.mul_(1)
        pair[1][:, :2].clamp_(-1e9, 1e9)
        hidden = self.norm(self.first(x)) * self.scale + torch.tensor([1.0, 2, 3, 4]) + OUTSIDE
        return {"scores": self.last(hidden) + pair[0] + pair[1], "total": extra.sum(1).long()}


def tensors(X):
    return torch.utils._pytree.tree_map(torch.tensor, X)


@pytest.mark.parametrize("training", [False, True])
def test_state_and_mutations_agree_with_torch_export(training):
    module, X = Stateful().train(training), floats(3, 4)
    args, kwargs = (X, (X, X)), {"extra": X}
    ours = signature(module, ArgsKwargs(args, kwargs), training=training)
    program = torch.export.export(copy.deepcopy(module), tensors(args), tensors(kwargs))
    # Decomposing shows the mutations, but moves the buffers of a BatchNorm.
    inputs = [x for x in program.graph_signature.input_specs if x.target != "last.weight"]
    program = program.run_decompositions({})
    theirs = program.graph_signature

    # torch lists a tied weight under each of its paths.
    assert ours.tied == (("first.weight", "last.weight"),)
    assert ours.parameters == tuple(parameters(wrap(module)))
    assert [x for x in theirs.parameters if x != "last.weight"] == list(ours.parameters)
    assert ours.inputs_to_parameters.items() <= theirs.inputs_to_parameters.items()
    assert ours.buffers == theirs.buffers
    assert ours.inputs_to_buffers == dict(theirs.inputs_to_buffers)
    assert ours.non_persistent_buffers == theirs.non_persistent_buffers == ("calls",)
    assert ours.constants == theirs.lifted_tensor_constants
    assert len(ours.constants) == 3
    assert ours.user_inputs == theirs.user_inputs == ("x", "pair_0", "pair_1", "extra")
    assert list(ours.buffers_to_mutate.values()) == list(theirs.buffers_to_mutate.values())
    assert len(ours.buffers_to_mutate) == (5 if training else 2)
    mutated = list(theirs.user_inputs_to_mutate.values())
    assert list(ours.user_inputs_to_mutate.values()) == mutated == ["pair_1"]

    sizes = {dimension.name: dimension.example for dimension in ours.dimensions}
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    specs = [x for x in ours.input_specs + ours.output_specs if "gradient" not in x.kind]
    for spec, other in zip(specs, (*inputs, *theirs.output_specs), strict=True):
        kind = other.kind.name.replace("_TENSOR", "").replace("USER_INPUT_", "INPUT_")
        value = values[other.arg.name]
        assert spec.kind.name == kind
        assert f"torch.{spec.dtype}" == str(value.dtype)
        assert [sizes.get(size, size) for size in spec.shape] == list(value.shape)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.last = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2)
        nn.init.zeros_(self.last.weight)

    def forward(self, x, target):
        scores = self.last(self.frozen(x))
        return (scores - target.detach()).square().mean(), scores.detach()


def test_the_backward_signature_agrees_with_torchs_joint_graph():
    module, X = WithLoss(), (floats(3, 4), floats(3, 2))
    ours = signature(module, X, loss=0)
    x, target = tensors(X)
    program = _export_forward_backward(torch.export.export(module, (x.requires_grad_(), target)))
    theirs = program.graph_signature
    backward = theirs.backward_signature
    # The joint graph refers to an input by its position.
    names = {f"arg{index}_1": spec.arg.name for index, spec in enumerate(theirs.input_specs)}
    assert gradient_paths(ours) == (
        list(backward.gradients_to_parameters.values()),
        [names[name] for name in backward.gradients_to_user_inputs.values()],
    )
    assert gradient_paths(ours) == (["last.weight", "last.bias"], ["x"])
    assert ours.user_outputs.index(ours.backward_signature.loss_output) == (
        theirs.user_outputs.index(backward.loss_output)
    )
    assert [spec.kind.value for spec in ours.output_specs] == [
        *("loss", "user_output", "gradient_to_parameter", "gradient_to_parameter"),
        "gradient_to_input",
    ]
    assert signature(module, X, training=True) == signature(module, X, loss="output_0") == ours
    assert signature(module, X).backward_signature is None


@pytest.mark.parametrize(
    ("loss", "message"), [(1, "one float"), (2, "position or name"), (True, "position or name")]
)
def test_a_loss_must_be_a_scalar_output(loss, message):
    with pytest.raises(ShimError, match=message):
        signature(WithLoss(), (floats(3, 4), floats(3, 2)), loss=loss)


def test_a_bare_module_keeps_its_gradients_modes_and_plain_attributes():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    module = nn.Sequential(Counting(4, 2), nn.Dropout().eval())
    module(torch.ones(1, 4)).sum().backward()
    found = signature(module, torch.ones(2, 4), training=True)
    assert shapes(found.user_input_specs) == [("batch", 4)]
    assert (module[0].calls, module.training, module[1].training) == (1, True, False)
    assert module[0].bias.grad.tolist() == [1, 1]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_module_that_cannot_be_copied_gets_its_values_back(is_wrapped):
    module = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    module.lock = threading.Lock()
    model = wrap(module) if is_wrapped else module
    module[0].bias.grad = torch.ones(2)
    before = copy.deepcopy(module.state_dict())
    assert len(signature(model, floats(3, 4), training=True).buffers_to_mutate) == 3
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module[0].bias.grad.tolist() == [1, 1]
    assert module[0].weight.grad is None

    module[0] = nn.LazyLinear(2)
    with pytest.raises(ShimError, match="can't be copied"):
        signature(model, floats(3, 4))


def test_writes_to_a_weight_or_to_a_plain_tensor_are_mutations():
    class Writing(nn.Embedding):
        def forward(self, ids):
            self.seen.add_(1)
            return super().forward(ids)

    module = Writing(5, 2, max_norm=1e9)
    module.seen = torch.zeros(1)
    found = signature(module, numpy.array([1, 2]))
    assert list(found.parameters_to_mutate.values()) == ["weight"]
    assert tuple(found.buffers_to_mutate.values()) == found.non_persistent_buffers == ("seen",)
    assert module.seen.item() == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_trial_past_a_table_of_positions_leaves_the_gpu_working():
    class Positioned(nn.Embedding):
        def forward(self, x):
            return x + super().forward(torch.arange(x.shape[1], device=x.device))

    module = Positioned(8, 4).cuda()
    found = signature(module, floats(2, 8, 4))
    assert shapes(found.user_input_specs) == [("batch", "sequence", 4)]
    assert module(torch.ones(1, 2, 4).cuda()).isfinite().all()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: nn.functional.embedding(torch.tensor([n]), x),
        lambda x, n: x[:, torch.tensor([-n - 1])],
        lambda x, n: x.index_select(1, torch.tensor([n])),
        lambda x, n: x.gather(0, torch.tensor([[n]])),
        lambda x, n: nn.functional.binary_cross_entropy(x / 2, x * n),
    ],
)
def test_values_on_which_a_gpu_would_assert_are_refused_first(use):
    with BoundsChecks():
        use(torch.ones(2, 2), 1)
        with pytest.raises(ShimError, match="out of range"):
            use(torch.ones(2, 2), 2)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.scale = torch.ones(2)

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias) * self.scale


@pytest.mark.parametrize("form", ["script", "program", "compiled"])
def test_programs_and_compiled_modules_are_described_as_their_source(form):
    module, x = Scaled(), torch.ones(3, 4)
    other = {
        "script": lambda: torch.jit.script(module),
        "program": lambda: torch.export.export(
            module, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
        ),
        "compiled": lambda: torch.compile(module, backend="eager", fullgraph=True),
    }[form]()
    found = signature(other, x)
    assert (found.parameters, len(found.constants)) == (("weight", "bias"), 1)
    assert shapes(found.user_input_specs + found.user_output_specs) == [("batch", 4), ("batch", 2)]


@pytest.mark.slow
def test_a_module_may_branch_with_cond():
    class Branching(nn.Linear):
        def forward(self, x):
            return torch.cond(
                x.sum() > 0, lambda x: x @ self.weight.T, lambda x: x[:, :2] * 2, (x,)
            )

    module = Branching(4, 2)
    found = signature(module, floats(3, 4), dims=("batch", 4), training=True)
    assert module(torch.ones(5, 4)).shape == (5, 2)
    assert gradient_paths(found) == (["weight"], ["x"])
    assert (shapes(found.user_output_specs), found.constants) == ([("batch", 2)], ())


@pytest.mark.slow
def test_bert_agrees_with_torch_export():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=9, intermediate_size=8, max_position_embeddings=16, **sizes)
    module = BertForSequenceClassification(config).eval()
    for shape in [(1, 1), (1, 16), (2, 2)]:
        X = {name: numpy.ones(shape, "int64") for name in ("input_ids", "attention_mask")}
        ours = signature(module, X)
        assert shapes(ours.user_input_specs) == [("batch", "sequence")] * 2
        assert [(x.name, x.shape) for x in ours.user_output_specs] == [("logits", ("batch", 2))]
    theirs = torch.export.export(module, (), tensors(X)).graph_signature
    assert ours.inputs_to_parameters == dict(theirs.inputs_to_parameters)
    assert ours.non_persistent_buffers == theirs.non_persistent_buffers
    assert ours.user_inputs == theirs.user_inputs
    trained = signature(module, X | {"labels": numpy.array([0, 1])}, training=True)
    assert trained.backward_signature.loss_output == "loss"
    assert tuple(gradient_paths(trained)[0]) == trained.parameters
