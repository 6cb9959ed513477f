import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from firefox import open_firefox
from image_variants import write_image_variants
from model_fixtures import find_browser
from PIL import Image
from saved_models import add_statistics, make_classifier

import lookthem
from lookthem.data import decode_image, open_dataset
from lookthem.exporting import web

pytest.importorskip("onnxruntime")

SEVEN = [(60, 50), (160, 50), (100, 180)]


@pytest.fixture(scope="module")
def runtime(browser):
    if shutil.which("npm") is None:
        pytest.skip("needs npm")
    return web.fetch_runtime()


@pytest.fixture(scope="module")
def photo_classifier():
    classes = ["automobile", *make_classifier().classes[1:]]
    classifier = add_statistics(make_classifier("log-ratio-small", classes, depth=1))
    preprocessing = replace(classifier.preprocessing, white_level=1023, background=128)
    return replace(classifier, config=replace(classifier.config, preprocessing=preprocessing))


@pytest.fixture(scope="module")
def photo_html(runtime, photo_classifier, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    return lookthem.export(photo_classifier, directory, format="web", offline=True)


@pytest.fixture(scope="module")
def digit_html(runtime, tmp_path_factory):
    return lookthem.export("mnist", tmp_path_factory.mktemp("site") / "digits.html", format="web")


@pytest.fixture
def cdn_files(page, runtime):
    """The files that a mock CDN serves to `page`."""
    files, headers = dict(runtime), {"Access-Control-Allow-Origin": "*"}
    page.route(
        f"{web.CDN}*",
        lambda route: route.fulfill(body=files[route.request.url.split("/")[-1]], headers=headers),
    )
    return files


@pytest.fixture
def digit_page(page, cdn_files, digit_html):
    page.set_viewport_size({"width": 390, "height": 720})
    page.goto(digit_html.as_uri())
    wait_for_status(page, "Ready")
    return page


def wait_for_status(page, text):
    script = """async text => {
        const getText = (id) => document.getElementById(id).textContent;
        for (let i = 0; i < 3000 && !getText("status").includes(text) && !getText("error"); i++) {
            await new Promise((resolve) => setTimeout(resolve, 20));
        }
        return getText("error") || getText("status");
    }"""
    assert text in page.evaluate(script, text)


def read_results(page, name):
    wait_for_status(page, f"Result for {name}")
    script = """() => [...document.querySelectorAll("#results tr")]
        .map((row) => [row.cells[0].textContent, row.querySelector("progress").value])"""
    return dict(page.evaluate(script))


def read_canvas(page, selector):
    script = """selector => {
        const canvas = document.querySelector(selector), { width, height } = canvas;
        const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
        return [height, width, data.join()];
    }"""
    height, width, data = page.evaluate(script, selector)
    return np.array(data.split(","), int).reshape(height, width, 4)


def assert_matches_predict(page, classifier, path):
    (expected,) = classifier.predict(path, top_k=5)
    assert read_results(page, path.name) == pytest.approx(expected.top_k, abs=1e-3), path.name
    is_flagged = page.evaluate(
        "selector => !document.querySelector(selector).hidden", "#unfamiliar"
    )
    assert is_flagged == expected.unfamiliar, path.name


def assert_preprocessing_matches(page, classifier, directory):
    for name, path in write_image_variants(directory).items():
        page.set_input_files("#file", path)
        if not name.startswith("profile"):
            assert_matches_predict(page, classifier, path)
            continue
        wait_for_status(page, f"Result for {name}")
        # Browsers and Pillow use different color management libraries.
        error = read_canvas(page, "#preview")[..., :3] - decode_image(
            path, classifier.preprocessing
        )
        assert np.abs(error).mean() < 1, name


def to_page_coordinates(page, points):
    box = page.locator("#pad").bounding_box()
    return [(box["x"] + x, box["y"] + y) for x, y in points]


def draw_stroke(page, points, button="left", release=True):
    first, *rest = to_page_coordinates(page, points)
    page.mouse.move(*first)
    page.mouse.down(button=button)
    for point in rest:
        page.mouse.move(*point, steps=3)
    if release:
        page.mouse.up(button=button)


def test_the_offline_page_matches_predict(page, photo_html, photo_classifier, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(photo_html.as_uri())
    assert_preprocessing_matches(page, photo_classifier, tmp_path / "images")
    assert page.locator("#classes li").all_inner_texts() == list(photo_classifier.classes)
    assert page.locator("#pad").count() == 0
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [page.url]


def test_the_page_matches_predict_in_firefox(photo_html, photo_classifier, tmp_path):
    with open_firefox(find_browser("firefox-esr", "firefox"), tmp_path / "profile") as page:
        page.goto(photo_html.as_uri())
        assert_preprocessing_matches(page, photo_classifier, tmp_path / "images")


def test_an_image_selected_during_the_download_is_classified(
    page, photo_html, photo_classifier, photos
):
    html, is_selected = photo_html.read_bytes(), threading.Event()

    class SlowHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n" + html[:100_000])
            is_selected.wait(30)
            self.wfile.write(html[100_000:])

    with ThreadingHTTPServer(("127.0.0.1", 0), SlowHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}", wait_until="commit")
        page.set_input_files("#file", photos[0])
        assert page.inner_text("#status") == "Loading the model…"
        is_selected.set()
        assert_matches_predict(page, photo_classifier, photos[0])


def test_status_errors_and_layout_on_a_phone(page, photo_html, photo_classifier, tmp_path):
    page.set_viewport_size({"width": 390, "height": 720})
    page.goto(photo_html.as_uri())
    path = tmp_path / "photo.png"
    path.write_bytes(b"?")
    page.set_input_files("#file", path)
    page.get_by_role("alert").filter(has_text="could not read photo.png").wait_for()
    assert page.input_value("#file") == ""  # So selecting the same file fires another event.

    Image.new("RGB", (40, 40), "white").save(path)
    page.set_input_files("#file", path)
    assert_matches_predict(page, photo_classifier, path)
    assert page.locator("#unfamiliar").is_visible()
    assert page.locator("#error").is_hidden()
    assert page.evaluate("[scrollY, document.documentElement.scrollWidth]") == [0, 390]
    box = page.locator("#results").bounding_box()
    assert box["y"] + box["height"] <= 720
    count_lines = """cell => { const range = new Range(); range.selectNodeContents(cell);
        return range.getClientRects().length; }"""
    assert page.locator("#results td", has_text="automobile").evaluate(count_lines) == 1

    page.evaluate("requestAnimationFrame = () => {}")  # Pauses the page before it starts work.
    page.set_input_files("#file", path)
    assert page.inner_text("#status.busy") == "Classifying photo.png…"
    assert page.locator("#results tr").count() == 0
    assert page.locator("#unfamiliar").is_hidden()
    assert not read_canvas(page, "#preview").any()


def test_the_digit_page_reads_drawings_and_scans(digit_page, tmp_path):
    draw_stroke(digit_page, [(30, 20), (30, 90)])
    assert next(iter(read_results(digit_page, "your drawing"))) == "1"
    rows, columns = np.nonzero(read_canvas(digit_page, "#preview")[..., 0] > 99)
    assert (rows.min(), rows.max(), columns.mean()) == (4, 23, 13.5)  # Enlarged and centered.
    box = digit_page.locator("#results").bounding_box()
    assert box["y"] + box["height"] <= 720

    classifier = lookthem.load("mnist")
    digits = open_dataset().test.load(classifier.preprocessing)
    scan, path = Image.new("L", (50, 50), 255), tmp_path / "scan.png"
    scan.paste(Image.fromarray(255 - digits.images[0][..., 0]), (20, 3))
    scan.save(path)
    digit_page.set_input_files("#file", path)
    assert_matches_predict(digit_page, classifier, path)
    assert next(iter(read_results(digit_page, path.name))) == digits.classes[digits.labels[0]]
    assert not read_canvas(digit_page, "#pad").any()

    draw_stroke(digit_page, SEVEN)
    assert next(iter(read_results(digit_page, "your drawing"))) == "7"
    assert digit_page.locator("#unfamiliar").is_hidden()


def test_the_pad_ignores_a_right_click_and_clears_during_a_stroke(digit_page):
    draw_stroke(digit_page, SEVEN, button="right")
    assert not read_canvas(digit_page, "#pad").any()

    draw_stroke(digit_page, SEVEN, release=False)
    digit_page.press("#clear", "Enter")
    digit_page.mouse.move(*to_page_coordinates(digit_page, SEVEN)[0])
    digit_page.mouse.up()
    wait_for_status(digit_page, "Ready")
    assert not read_canvas(digit_page, "#pad").any()
    draw_stroke(digit_page, SEVEN)
    assert next(iter(read_results(digit_page, "your drawing"))) == "7"


def test_the_pad_follows_one_finger_and_clears_on_the_first_touch(digit_page):
    devtools = digit_page.context.new_cdp_session(digit_page)
    devtools.send("Emulation.setTouchEmulationEnabled", {"enabled": True, "maxTouchPoints": 2})

    def dispatch_touch(kind, *points):
        touches = [{"x": x, "y": y, "id": i} for i, (x, y) in enumerate(points)]
        devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})

    *stroke, second_finger = to_page_coordinates(digit_page, [*SEVEN, (200, 200)])
    dispatch_touch("touchStart", stroke[0])
    dispatch_touch("touchStart", stroke[0], second_finger)
    for point in stroke[1:]:
        dispatch_touch("touchMove", point, second_finger)
    dispatch_touch("touchEnd")
    assert next(iter(read_results(digit_page, "your drawing"))) == "7"
    assert not read_canvas(digit_page, "#pad")[190:, 190:].any()

    box = digit_page.locator("#clear").bounding_box()
    dispatch_touch("touchStart", (box["x"] + 20, box["y"] + 20))
    dispatch_touch("touchCancel")  # The browser fires no click.
    wait_for_status(digit_page, "Ready")
    assert not read_canvas(digit_page, "#pad").any()


def test_a_modified_runtime_is_rejected(page, cdn_files, digit_html):
    cdn_files["ort.wasm.bundle.min.mjs"] += b"\nalert('changed')"
    page.goto(digit_html.as_uri())
    page.get_by_role("alert").filter(has_text="could not be loaded").wait_for()
    assert page.inner_text("#status") == ""
