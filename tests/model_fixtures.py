"""Fixtures for the tests of checkpoint, inference, report and exporting."""

import shutil
import socket

import pytest
from saved_models import save_classifier, write_image

from lookthem.cli.main import main


@pytest.fixture(autouse=True)
def isolate_test(monkeypatch, tmp_path):
    """Keep every test to its own cache and directory, and off the network."""
    resolve = socket.getaddrinfo

    def resolve_localhost(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"tried to reach {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_localhost)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("LOOKTHEM_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("saved") / "model")


@pytest.fixture
def photos(tmp_path):
    return [write_image(tmp_path / "photos" / f"{i}.png", i, (40 + 9 * i, 70)) for i in range(6)]


@pytest.fixture
def run_cli(capsys):
    """Run the command line, and return its status, stdout and stderr."""

    def run_cli(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run_cli


def find_browser(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]}")


@pytest.fixture(scope="module")
def browser():
    path = find_browser("chromium", "chromium-browser")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield driver.chromium.launch(executable_path=path, args=[offline, "--no-proxy-server"])


@pytest.fixture
def page(browser):
    """A tab that fails the test on any script error, dialog or breach of the page's policy."""
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    yield page
    page.close()
    assert not errors
