import sys

import pytest
from torch import nn

import thinc_shims as ts
from tests.reference import close, in_new_process, random
from thinc_shims.storage import container

X = random(2, 4)


@ts.register("tests.stack.v1")
def stack(*widths, extra=None, activation=nn.Tanh, **options):
    module = nn.Sequential(*[nn.LazyLinear(width, **options) for width in widths], activation())
    module.extra = extra
    return module


def rebuilt(module):
    return ts.wrap(None).from_bytes(ts.wrap(module).to_bytes()).shims[0].module


def test_a_factory_is_rebuilt_with_its_arguments_and_their_types():
    extra = {"pair": (1, [2.5, None]), 3: {b"x"}, "$": float("inf")}
    model = ts.wrap(stack(5, 2, extra=extra, bias=False)).initialize(X)
    loaded = ts.wrap(None).from_bytes(model.to_bytes())
    close(loaded.predict(X), model.predict(X))
    assert loaded.shims[0].module.extra == extra and loaded.shims[0].module[0].bias is None


def test_a_registered_model_can_be_an_argument():
    assert rebuilt(stack(1, extra=stack(7))).extra[0].out_features == 7


def test_arguments_are_recorded_as_they_were_given():
    module = stack(1, extra=(extra := [1]))
    extra.append(2)
    assert rebuilt(module).extra == [1]


@pytest.mark.parametrize(
    ("arguments", "name"), [({"activation": nn.ReLU}, "activation"), ({"bias": [object()]}, "bias")]
)
def test_an_argument_that_cannot_be_stored_is_refused_by_name(arguments, name):
    with pytest.raises(ts.ShimError, match=f"argument '{name}' of 'tests.stack.v1'"):
        stack(1, **arguments)


def test_a_subclass_does_not_inherit_the_recipe():
    from tests.kits.torch_kit import Net

    class Other(Net):
        pass

    with pytest.raises(ts.LoadError, match="register"):
        rebuilt(Other())


def test_register_needs_a_name():
    with pytest.raises(ts.ShimError, match="needs a name"):
        ts.register(nn.Linear)


def with_recipe(**recipe):
    meta = container.loads(ts.wrap(stack(1)).shims[0].to_bytes(), "shim").meta
    meta["architecture"] |= recipe
    return container.dumps("shim", meta, {})


def test_an_unknown_name_lists_near_ones_and_imports_nothing():
    with pytest.raises(ts.LoadError, match=r"Near names: 'tests.stack.v1'.*Import.*'tabnanny'"):
        ts.wrap(None).shims[0].from_bytes(with_recipe(name="tests.stack.v2", module="tabnanny"))
    with pytest.raises(ts.LoadError, match="No model is registered"):
        ts.wrap(None).shims[0].from_bytes(with_recipe(name="tabnanny.check"))
    assert "tabnanny" not in sys.modules


def test_another_package_supplies_a_model_through_an_entry_point(tmp_path):
    (tmp_path / "plugin.py").write_text(
        "import thinc_shims, torch\n"
        "make = thinc_shims.register('plugin.v1')(lambda *widths, extra: torch.nn.Tanh())\n"
    )
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[thinc_shims_models]\nplugin.v1 = plugin:make\n")
    (tmp_path / "shim").write_bytes(with_recipe(name="plugin.v1"))
    code = """
        import sys
        sys.path.append(sys.argv[1])
        import thinc_shims
        print(thinc_shims.wrap(None).shims[0].from_disk(sys.argv[1] + "/shim").module)
    """
    assert in_new_process(code, tmp_path) == "Tanh()\n"


@ts.register("tests.variadic.v1")
def variadic(width, activation=nn.Tanh, *more):
    return nn.Sequential(*[nn.Linear(4, x) for x in (width, *more)], activation())


def test_a_default_that_is_left_out_may_come_before_further_arguments():
    assert isinstance(rebuilt(variadic(4))[1], nn.Tanh)
    with pytest.raises(ts.ShimError, match="'activation'"):
        ts.wrap(variadic(4, nn.Tanh, 4)).to_bytes()
