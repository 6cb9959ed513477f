from pathlib import Path

import numpy as np
import pytest
from saved_models import make_evaluation, write_image

from lookthem.data import Preprocessing, open_dataset
from lookthem.inference.metrics import Evaluation
from lookthem.report.writing import write_report


@pytest.mark.parametrize(("total", "matrix_size"), [(2, 2), (200, 200), (3000, 250)])
def test_the_report_in_a_browser(page, tmp_path, total, matrix_size):
    classes = [f'"><img src=x onerror=alert({i})>' for i in range(total)]
    labels = np.r_[np.arange(total), 0, 0, 1]
    names = [f"/home/me/data/{i}<script>alert({i})</script>\udcff.png" for i in range(len(labels))]
    result = make_evaluation(classes, labels, np.r_[np.arange(total), 1, 1, 0], names)
    history = [
        {"epoch": 1, "train_loss": 2.0, "train_accuracy": 1.0, "val_loss": None},
        {"epoch": 2, "train_loss": 1.0, "train_accuracy": 1.0, "val_loss": float("nan")},
    ]
    path, requests = tmp_path / "report.html", []
    write_report(path, result, history=history, title="<b>", details={"<i>": "<u>"})
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert page.inner_text("h1") == "<b>"
    assert page.locator("#matrix tbody tr").count() == matrix_size
    first_row = page.locator("#matrix tbody tr").first.locator("td").all_text_contents()
    assert [text.strip() for text in first_row] == ["1", "2", *[""] * (matrix_size - 2)]
    captions = page.locator("figcaption").all_inner_texts()
    assert len(captions) == 3
    assert f"predicted {classes[0]} (99%)" in captions[0]
    assert f"\ndata/{total + 2}<script>" in captions[0]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    heights = [float(dot.get_attribute("cy")) for dot in page.locator("#curves circle").all()]
    assert heights[0] < heights[1]  # The loss falls.


def test_the_report_shows_original_images_metrics_and_suspected_labels(page, tmp_path):
    for i in range(40):
        write_image(tmp_path / "data" / "ab"[i >= 36] / f"{i:02}.png", i, (300, 500))
    images = open_dataset("data").train.load(Preprocessing(8, 8))
    Path("data/a/35.png").unlink()
    confidence = np.linspace(0.5, 0.99, 40)
    result = Evaluation(images, np.ones(40, int), confidence, confidence, np.arange(40) < 30)
    write_report(tmp_path / "report.html", result, training=result)
    page.goto((tmp_path / "report.html").as_uri())

    widths = page.eval_on_selector_all("#mistakes img", "all => all.map(i => i.naturalWidth)")
    assert widths == [8] + [400] * 31  # The deleted file falls back to the model's input.
    assert "4 of them are not shown" in page.inner_text("#mistake-count")
    assert page.locator("#suspects .path").first.inner_text() == "data/b/39.png"
    rows = [row.split() for row in page.locator("#classes tr").all_inner_texts()]
    assert rows[2] == ["b", "10.0%", "100.0%", "18.2%", "4"]
    assert page.locator("#calibration circle").count() == 3
    assert "40.00%\nwithout duplicates" in page.inner_text("#summary")
    page.set_viewport_size({"width": 390, "height": 720})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
