import json
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tuneyard.data.images import load_image
from tuneyard.methods.vlm import svg as module
from tuneyard.methods.vlm.svg import inert_svg, pixel_similarity, render, valid_svg
from tuneyard.recipes import load_recipe

resvg_py = pytest.importorskip("resvg_py")

EXAMPLE = Path(__file__).parents[3] / "examples" / "vlm"


def svg(body, size='viewBox="0 0 8 8"'):
    return f'<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" {size}>{body}</svg>'


def bar(x, width, colour="black"):
    return svg(f'<rect x="{x}" width="{width}" height="8" fill="{colour}"/>')


def test_similarity_is_the_share_of_ink_in_common():
    assert pixel_similarity(svg('<path d="M0 0H4V8H0z"/>'), bar(0, 4)) == 1
    assert pixel_similarity(bar(2, 4), bar(0, 4)) == pytest.approx(0.5)
    assert pixel_similarity(bar(0, 4, "red"), bar(0, 4)) == pytest.approx(2 * 2 / (2 + 3))
    assert pixel_similarity(svg(""), bar(0, 1)) == 0
    assert pixel_similarity("A black bar.", bar(0, 4)) == 0


def test_only_a_whole_document_is_valid():
    whole = bar(0, 4)
    assert all(valid_svg(text, whole) for text in (whole, f"```svg\n{whole}\n```", '<svg viewBox="0 0 1 1"/>'))
    assert not any(
        valid_svg(text, whole) for text in ("", whole[:-3], f"Here: {whole}", "<html/>", "<svg>\ud800</svg>")
    )


def test_a_row_whose_reference_is_no_svg_is_left_out():
    assert valid_svg(bar(0, 4), "It is blue.") is None
    assert pixel_similarity(bar(0, 4), "It is blue.") is None


@pytest.mark.parametrize(("size", "inked"), [('width="200000" height="100000"', 0.5), ('width="1cm" height="1cm"', 1)])
def test_any_size_is_fitted_into_the_square(size, inked):
    picture = render(svg('<rect width="100%" height="100%"/>', size))
    assert (np.asarray(picture) < 128).mean() == pytest.approx(inked, abs=0.02)


@pytest.mark.parametrize(
    "body",
    [
        '<image href="FILE" width="8" height="8"/>',
        '<g><image xlink:href="FILE" width="8" height="8"/></g>',
        '<filter id="f"><feImage href="FILE"/></filter><rect width="8" height="8" fill="white" filter="url(#f)"/>',
    ],
)
def test_a_local_file_is_never_drawn(tmp_path, body):
    Image.new("RGB", (8, 8), "black").save(tmp_path / "private.png")
    document = svg(body.replace("FILE", str(tmp_path / "private.png")))
    # The renderer alone would draw it.
    (tmp_path / "out.png").write_bytes(resvg_py.svg_to_bytes(document, background="white", skip_system_fonts=True))
    assert np.asarray(load_image(str(tmp_path / "out.png"))).min() == 0
    assert np.asarray(render(document)).min() == 255


def test_scripts_outside_links_and_entities_never_reach_the_renderer():
    cleaned = inert_svg(svg('<script>run()</script><use href="other.svg#a"/><use href="#b"/><foreignObject/>'))
    assert "#b" in cleaned
    assert not any(word in cleaned for word in ("script", "other.svg", "foreignObject"))
    assert inert_svg('<!DOCTYPE svg [<!ENTITY a "aaaa">]>' + svg("<text>&a;</text>")) is None


def test_a_drawing_that_takes_too_long_is_invalid(monkeypatch):
    monkeypatch.setattr(module, "TIME_LIMIT", 0.5)
    noise = '<filter id="f"><feTurbulence baseFrequency="0.5" numOctaves="1000000"/></filter>'
    started = time.monotonic()
    assert render(svg(noise + '<rect width="8" height="8" filter="url(#f)"/>')) is None
    assert time.monotonic() - started < 5


def test_the_examples_rows_are_its_generators_and_its_recipes_load():
    from tuneyard.examples.vlm.make_shapes import make_rows

    rows = [json.loads(line) for line in (EXAMPLE / "shapes.jsonl").read_text().splitlines()]
    assert [row["svg"] for row in rows] == [row["svg"] for row in make_rows()]
    for row in rows[:3]:
        shown, drawn = load_image(row["image"]), render(row["svg"]).resize((64, 64))
        assert np.abs(np.asarray(shown, dtype=int) - np.asarray(drawn)).mean() < 3
    for file in EXAMPLE.rglob("*.yaml"):
        assert Path(load_recipe(file, []).data.train[0]).samefile(EXAMPLE / "shapes.jsonl")
