"""Ops that a plugin declares: calling, binding, formats, listing and checking."""

import copy
import json
import pickle
import sys

import pytest
import torch
from torch.testing import assert_close

from ds_accel import ConfigurationError, FallbackWarning, Op, conformance, ops
from ds_accel._cli import main
from ds_accel._discovery import registry
from ds_accel.contracts import InPlace, Input, Output, Scalar, op_named
from support.plugins import built_in_ops
from support.processes import run_python

DECLARATIONS = """
    import functools

    @functools.cache
    def declared(format=None):
        import torch
        from ds_accel.conformance import Case
        from ds_accel.contracts import InPlace, Input, Op, Output, Scalar

        def plain(x, weight, shift, gain, total, out):
            "Scale the columns."
            exact = x.float() * weight * gain + (0 if shift is None else shift)
            out.copy_(exact)
            total += exact.sum(0)

        def int8(x, codes, scale, out):
            out.copy_(x.float() * codes * scale)

        rows, cases = "*rows, width", {"odd": Case(rows=3, width=67)}
        if format:
            operands = dict(x=Input(rows), codes=Input("width", torch.int8))
            operands.update(scale=Input("", torch.float32), out=Output(rows))
            return Op("scale", int8, operands, cases=cases, format=format)
        operands = dict(x=Input(rows), weight=Input("width"), shift=Input("width", default=None))
        operands.update(gain=Scalar(float, 1.5), total=InPlace("width", torch.float32))
        requires = {"gain != 0": "a gain of {gain} loses {rows} rows"}
        return Op("scale", plain, {**operands, "out": Output(rows)}, cases=cases, requires=requires)

    @hookimpl
    def ds_contracts():
        return [OpOffer(name="scale", format=format, load=functools.partial(declared, format))
                for format in (None, "int8")]
"""
KERNELS = """
    calls = []

    class Packing:
        def __call__(self, *operands):
            calls.append([getattr(each, "shape", each) for each in operands])
            __import__("test_owner").declared(None).reference(*operands)
            FAULT

        def bind(self, *operands):
            calls.append("packed")
            return lambda: self(*operands)

    @hookimpl
    def ds_ops():
        return [KernelOffer(op="scale", name="mine", device_type="cpu", load=Packing)]
"""
ones = torch.ones


def install(site, fault="pass"):
    site.install("owner", DECLARATIONS)
    site.install("vendor", KERNELS.replace("FAULT", fault))
    registry()
    return sys.modules["test_owner"].declared(None), sys.modules["test_vendor"].calls


def test_a_call_takes_any_layout_and_gives_the_kernel_flat_rows(site):
    scale, calls = install(site)
    x, weight, total = torch.randn(4, 3, 2).mT.mT.transpose(0, 2), torch.randn(4), ones(8)[::2]
    version, out = total._version, torch.empty(4, 3, 2).transpose(0, 2)
    assert scale(torch._neg_view(-x), weight, total=total, out=out) is out
    assert_close((out, total), (x * weight * 1.5, 1 + (x * weight * 1.5).sum((0, 1))))
    assert calls == [[(6, 4), (4,), None, 1.5, (4,), (6, 4)]] and total._version > version
    assert_close(scale(x, weight, weight, 2, total), x * weight * 2 + weight)


def test_empty_operands_never_reach_a_kernel(site):
    scale, calls = install(site)
    assert scale(ones(0, 4), ones(4), total=ones(4)).shape == (0, 4)
    assert ops.linear(ones(2, 0), ones(3, 0)).tolist() == [[0] * 3] * 2
    assert calls == []


def test_a_call_inside_a_compiled_function(site):
    scale, _ = install(site)
    compiled = torch.compile(lambda x: scale(x + 1, ones(2), total=ones(2)) + 1, backend="eager")
    assert compiled(ones(2)).tolist() == [4, 4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": ones(3)}, r"weight has shape \(3,\), not \(4,\), since x has shape \(2, 4\)"),
        ({"weight": ones(4).half()}, "weight is torch.float16, not torch.float32, since x is"),
        ({"weight": ones(1, 4)}, r"weight has 2 dimensions, but must be \[width\]"),
        ({"weight": None}, "weight must be a tensor"),
        ({"weight": ones(4, device="meta")}, "meta"),
        ({"weight": ones(4, requires_grad=True)}, "requires a gradient"),
        ({"x": ones(2, 4).long()}, "x is torch.int64, not torch.float32 or"),
        ({"out": ones(1, 2, 4)}, r"out has shape \(1, 2, 4\)"),
        ({"out": ones(4).expand(2, 4)}, "out has elements that share memory"),
        ({"gain": 0}, "a gain of 0.0 loses 2 rows"),
        ({"gain": "2"}, "gain must be a float"),
        ({"gian": 2}, "no operand or size named gian"),
        ({"width": 5}, r"x has shape \(2, 4\), not \(2, 5\)"),
        ({"dtype": torch.float16}, "x is torch.float32, not torch.float16"),
    ],
)
def test_bad_input_is_named_before_any_change(site, changes, message):
    scale, calls = install(site)
    operands = {"x": ones(2, 4), "weight": ones(4), "total": ones(4), **changes}
    for attempt in (scale, scale.bind, scale.check):
        with pytest.raises((TypeError, ValueError), match=message):
            attempt(**operands)
    assert calls == []


def test_missing_surplus_and_aliased_arguments(site):
    scale, _ = install(site)
    x = ones(2, 4)
    with pytest.raises(TypeError, match="scale needs total"):
        scale(x, x[0])
    with pytest.raises(TypeError, match="takes x, weight, shift, gain, total, once each"):
        scale(x, x[0], x=x)
    with pytest.raises(ValueError, match="total and x share memory"):
        scale(x, x[0], total=x[1])
    with pytest.raises(TypeError, match="no operand has dtype by itself"):
        built_in_ops()["unpackbits"](ones(1, dtype=torch.uint8), count=8)


def test_a_bound_call_packs_once_and_follows_values_and_pins(site):
    scale, calls = install(site)
    x, total = ones(2, 4), torch.zeros(4)
    call = scale.bind(x, ones(4), total=total)
    for value in (1, 2):
        x.fill_(value)
        version = total._version
        assert call() is call.result and call.result.eq(1.5 * value).all()
        assert total._version > version
    assert total.eq(9).all() and calls.count("packed") == 1
    with ops.pin("scale", "reference"):
        call()
    assert len(calls) == 3 and total.eq(15).all()


def test_a_bound_call_never_uses_memory_that_its_tensors_have_left():
    linear = built_in_ops()["linear"]
    with pytest.raises(ValueError, match="weight must be contiguous to be bound"):
        linear.bind(ones(2, 3), ones(3, 4).t())
    for move in (lambda t: t.untyped_storage().resize_(0), lambda t: t.set_(ones(4, 3))):
        call = linear.bind(ones(2, 3), weight := ones(4, 3))
        assert call().tolist() == [[3] * 4] * 2
        move(weight)
        with pytest.raises(ValueError, match="weight has been freed or given other memory"):
            call()
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(call)


def test_a_kernel_is_never_handed_a_format_that_it_did_not_ask_for(site):
    _, calls = install(site)
    int8 = sys.modules["test_owner"].declared("int8")
    operands = ones(2), torch.tensor([3, -4], dtype=torch.int8), torch.tensor(0.5)
    with pytest.warns(FallbackWarning, match="float32 in format int8"):
        assert int8(*operands).tolist() == [1.5, -2]
    with (
        pytest.raises(ConfigurationError, match="installed: reference"),
        ops.pin("scale[int8]", "mine"),
    ):
        pass
    with ops.pin("scale", "mine"):
        int8(*operands)
    assert calls == []
    site.install(
        "packed",
        """
        @hookimpl
        def ds_ops():
            return [KernelOffer(op="scale", name="mine", device_type="cpu", format="int8",
                                accepts=lambda request: None if request.format == "int8" else "no",
                                load=lambda: lambda x, codes, scale, out: out.fill_(7))]
        """,
    )
    assert int8(*operands).tolist() == [7, 7]
    assert ops.selected_kernel("scale[int8]", "cpu", torch.float32) == "mine"


@pytest.mark.parametrize(("name", "owner"), [("packbits", "the core"), ("scale", "test-owner")])
def test_a_repeated_op_name_is_refused(site, name, owner):
    scale, _ = install(site)
    site.install("rival", f"@hookimpl\ndef ds_contracts(): return [OpOffer({name=}, load='a:b')]")
    assert registry().exclusions() == [
        f"plugin 'rival' is excluded: it repeats the op name {name!r} of {owner}"
    ]
    impostor = Op(name, scale.reference, scale.operands, cases={})
    with pytest.raises(ConfigurationError, match=f"{owner} has another op named"):
        impostor(ones(2), ones(2), total=ones(2))


def test_an_op_that_no_plugin_declares_says_how_to_declare_it():
    op = Op("loose", lambda x: None, {"x": InPlace("n")}, cases={})
    with pytest.raises(ConfigurationError, match=r"no op is named 'loose'.*ds_contracts"):
        op(ones(1))


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ({"b": Input("n"), "a": Output("n")}, "reference takes"),
        ({"a": Input("n"), "b": Scalar(int)}, "writes nothing"),
        ({"a": Scalar(int), "b": Output("a")}, "to show the device"),
        ({"a": Input, "b": Output("n")}, "a must be an operand"),
        ({"a": Input("n", "dtpye"), "b": Output("n")}, "no dtype named 'dtpye'"),
    ],
)
def test_a_faulty_declaration_is_refused(operands, message):
    with pytest.raises(TypeError, match=message):
        Op("faulty", lambda a, b: None, operands, cases={})


@pytest.mark.parametrize("shape", [("n",), "n m", "[n, m]", "n, *m", "..., m", "n / 2"])
def test_a_shape_that_cannot_be_read_is_refused(shape):
    with pytest.raises(TypeError, match="a shape is written like"):
        Input(shape)


def test_an_op_is_copied_by_name_and_autocast_does_not_reach_its_kernel():
    attend, (query, keys) = op_named("attention_forward"), torch.randn(2, 1, 1, 1, 64)
    assert copy.deepcopy(attend) is pickle.loads(pickle.dumps(attend)) is attend
    with ops.pin("attention_forward", "reference"):
        bound = attend.bind(query, keys, keys, 0.5)
        with torch.autocast("cpu"):
            results = [attend(query, keys, keys, 0.5)[0], bound()[0]]
    assert_close(results, [keys] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("reference", "case", "finding"),
    [
        ("x * 2", "n=3", "the reference does not fill out"),
        ("out[:1].zero_()", "n=3", "the reference does not fill out"),
        ("out.zero_()", "n=3, m=1", "the case gives m"),
        ("out.zero_()", "", "the case must give n"),
    ],
)
def test_a_faulty_reference_or_case_is_named(site, unpackaged, reference, case, finding):
    source = f"""
        from ds_accel.conformance import Case
        from ds_accel.contracts import Input, Op, Output
        op = Op("mine", lambda x, out: {reference}, dict(x=Input("n"), out=Output("n")),
                cases=dict(a=Case({case})), tuned_reference=True)
        @hookimpl
        def ds_contracts():
            return [OpOffer(name="mine", load=lambda: op)]
    """
    site.install("mine", source)
    assert finding in conformance.check("mine").problems()[0]
    if reference == "x * 2":
        with pytest.raises(TypeError, match="must write its result, not return it"):
            op_named("mine")(ones(3))


def test_a_binding_that_keeps_old_values_is_caught(site, unpackaged):
    site.install("owner", DECLARATIONS)
    stale = "x = operands[0].clone(); return lambda: self(x, *operands[1:])"
    kernels = KERNELS.replace("FAULT", "pass").replace("return lambda: self(*operands)", stale)
    site.install("vendor", kernels)
    assert "total is wrong" in conformance.check("vendor").problems()[0]


def test_the_listings_and_the_checks_come_from_the_declaration(site, capsys):
    install(site)
    assert main(["ops"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[-3:-1] == [["scale", "mine"], ["scale[int8]", "reference"]]
    assert len(lines) == len(built_in_ops()) + 4
    assert main(["ops", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ops"][-1]["format"] == "int8"
    assert main(["ops", "--describe", "scale", "scale[int8]"]) == 0
    text = capsys.readouterr().out
    assert "`kernel(x, weight, shift, gain, total, out)`\n\nScale the columns." in text
    assert "| `codes` | read | `[width]` | int8 |" in text and "linear" not in text
    assert main(["ops", "--describe", "scael"]) == 1
    for plugin, subject in [("owner", "scale[int8] reference"), ("vendor", "scale mine")]:
        results = conformance.assert_conforms(plugin).results
        assert (f"{subject} bfloat16", "passed") in {(r.subject, r.status) for r in results}


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("operands[-1][-1, -1] *= 1.01", "out is wrong"),
        ("operands[-1][0, 0] = float('nan')", "out is wrong"),
        ("operands[-2].zero_()", "total is wrong"),
        ("operands[0][0, 0] += 1", "it wrote to x"),
        ("operands[-2].as_strided([68], [1])[-1] = 0", "it wrote outside a tensor"),
    ],
)
def test_generated_cases_catch_a_wrong_kernel(site, unpackaged, fault, finding):
    install(site, fault)
    assert f"scale mine float32: odd: {finding}" in conformance.check("vendor").problems()[0]


def test_a_kernel_whose_op_is_absent_or_faulty_is_not_run(site, capsys):
    site.install("vendor", KERNELS.replace("FAULT", "pass"))
    for cause in ("no installed plugin declares this op", "No module named 'a'"):
        kernel = conformance.check("vendor").results[-1]
        assert (kernel.subject, kernel.status) == (
            "scale mine",
            "not run",
        ) and cause in kernel.detail
        if "plugin" in cause:
            assert main(["check", "--plugin", "vendor"]) == 0
            source = "@hookimpl\ndef ds_contracts(): return [OpOffer(name='scale', load='a:b')]"
            site.install("owner", source)
    assert "owner: op scale: loads" in conformance.check("owner").problems()[0]
    assert main(["ops"]) == 0
    assert "the op 'scale' of test-owner failed to load" in capsys.readouterr().out


def test_every_built_in_op_is_described(capsys):
    assert main(["ops", "--describe"]) == 0
    sections = ("\n" + capsys.readouterr().out).split("\n## ")[1:]
    described = dict(section.split("\n", 1) for section in sections)
    assert described.keys() == built_in_ops().keys()
    for label, op in built_in_ops().items():
        text = described[label]
        assert op.reference.__doc__.splitlines()[0] in text
        assert all(f"| `{name}` |" in text for name in op.operands)
        signature = f"`kernel({', '.join(op.operands)})`" if op.operands else "### `update("
        assert signature in text and "`request.dtypes` holds" in text
    assert "| `out` | filled | `[(count + 7) // 8]` | uint8 |" in described["packbits"]


def test_the_framework_loads_no_op():
    done = run_python("""
        import sys, ds_accel, ds_accel.conformance, ds_accel.contracts, ds_accel.distributed
        ds_accel.get_accelerator().timer()
        print([name for name in sys.modules if name.startswith(("ds_accel.ops", "ds_accel.optim"))])
    """)
    assert done.stdout == "[]\n"
