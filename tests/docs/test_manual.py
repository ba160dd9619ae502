"""What the manual names is real: links, options, extras, plugins and their listing."""

import re
import tomllib

import pytest

from ds_accel import conformance, get_accelerator
from ds_accel._cli import main
from ds_accel._discovery import registry
from support import manual
from support.processes import ROOT

READMES = ["core/README.md", *(str(p.relative_to(ROOT)) for p in ROOT.glob("plugins/*/README.md"))]
EVERYTHING = [*manual.PAGES, "CHANGELOG.md", *sorted(READMES)]


def anchors(path):
    headings = re.findall(r"^#+ (.+)", manual.prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\(([^)]+)\)", manual.prose(page)):
        name, _, anchor = link.partition("#")
        if "://" not in name:
            yield ((ROOT / page).parent / name).resolve() if name else ROOT / page, anchor


def is_there(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


def test_links_and_anchors_resolve():
    assert [
        (page, link) for page in EVERYTHING for link in links(page) if not is_there(*link)
    ] == []


def test_the_readme_lists_every_page_and_every_picture_is_shown():
    assert {ROOT / page for page in manual.PAGES[1:]} <= {path for path, _ in links("README.md")}
    shown = {path for page in manual.PAGES for path, _ in links(page)}
    assert set(ROOT.glob("docs/*")) <= shown


def test_the_pages_that_the_code_cites_exist():
    sources = [ROOT / name for name in READMES]
    for folder in ("core/src", "plugins/*/src", "plugins/*/csrc", "examples", "benchmarks"):
        for suffix in ("py", "c", "h", "cpp"):
            sources += ROOT.glob(f"{folder}/**/*.{suffix}")
    citation = re.compile(r"(?:docs/|\]\()([\w-]+\.md)(?:#([\w-]+))?")
    cited = {found for source in sources for found in citation.findall(source.read_text())}
    assert cited and [c for c in cited if not is_there(ROOT / "docs" / c[0], c[1])] == []


def quoted(pages):
    """Commands in blocks, run or not, and code in the text."""
    for page in pages:
        yield from (line for block in manual.blocks(page, "sh") for line in manual.commands(block))
        yield from (" ".join(code.split()) for code in re.findall(r"`([^`]+)`", manual.prose(page)))


def options(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def test_commands_have_the_options_that_they_are_given(capsys):
    given = {}
    for code in quoted([*manual.PAGES, *READMES]):
        if match := re.search(r"^(?:\w+=\S+ )*ds-accel ([a-z]+)(.*)", code):
            given.setdefault(match[1], set()).update(options(match[2]))
    assert "--simulate" in given["check"]
    for command, used in given.items():
        with pytest.raises(SystemExit, match=r"^0$"):
            main([command, "--help"])
        assert used <= options(capsys.readouterr().out), command


def test_benchmarks_have_the_options_that_they_are_given():
    """By their source, since they import peers that only `make bench` installs."""
    runs = [code for code in quoted(["docs/benchmarks.md"]) if re.match(r"\w+\.py\b", code)]
    assert runs
    for run in runs:
        assert options(run) <= options((ROOT / "benchmarks" / run.split()[0]).read_text()), run


def test_the_extras_exist():
    asked = re.findall(r"pip install '\.\[(.+)\]'", "\n".join(quoted(manual.PAGES)))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert asked and set(",".join(asked).split(",")) <= project["optional-dependencies"].keys()


def test_the_readmes_listing_is_the_real_one(capsys):
    """Three dots stand for more names, and a count may be any."""
    (listing,) = manual.blocks("README.md", "text")
    assert main(["plugins"]) == 0
    for shown, real in zip(
        listing.text.splitlines(), capsys.readouterr().out.splitlines(), strict=True
    ):
        pattern = "[^;]*".join(map(re.escape, " ".join(shown.split()).split(", ...")))
        pattern = re.sub(r"(?<= )\d+(?=\\ |;|,|$)", r"\\d+", pattern)
        assert re.fullmatch(pattern, " ".join(real.split()))


def test_the_readmes_plugin(site):
    site.install("acme", manual.example("README.md", "A vendor's plugin"))
    (plugin,) = (plugin for plugin in registry().active if plugin.name == "acme")
    assert plugin.devices[0].probe().state == "absent"
    assert plugin.kernels[0].op in registry().contracts


def test_the_timer_and_the_throttle_conform(site, unpackaged):
    device = """
@hookimpl
def ds_devices():
    load = "ds_accel.host:HostAccelerator"
    return [DeviceOffer(name="acme", device_type="cpu", probe=Probe.ready, load=load)]
"""
    site.install("acme", device + manual.example("docs/vendors.md", "Timers and back-pressure"))
    subjects = {result.subject for result in conformance.assert_conforms("acme").results}
    assert subjects >= {"device acme", "wrapper on acme", "wrapper on cpu"}
    module = __import__("test_acme")
    assert module.MeasuredWaits.seconds > 0
    for name, has_it in [("acme", True), ("cpu", False)]:
        assert isinstance(get_accelerator(name).timer()._strategy, module.CounterTimer) == has_it


@pytest.mark.parametrize(
    ("heading", "op"), [("The declaration", "rms_norm"), ("Fused optimizers", "sgd")]
)
def test_the_declared_ops_conform(site, unpackaged, heading, op):
    offer = f"@hookimpl\ndef ds_contracts(): return [OpOffer(name={op!r}, load=lambda: {op})]"
    site.install("manual", manual.example("docs/ops.md", heading) + offer)
    results = conformance.assert_conforms("manual").results
    assert [result.status for result in results if "reference" in result.subject] == ["passed"] * 3
