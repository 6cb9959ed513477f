"""A minimal Marionette client, since Playwright cannot drive a stock Firefox ESR."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager

_TIMEOUT_SECONDS = 120
_PREFERENCES = {"marionette.port": 0, "network.dns.disabled": True, "network.proxy.type": 0}


class FirefoxPage:
    """The subset of Playwright's `Page` that the cross-browser tests use."""

    def __init__(self, stream):
        self.stream = stream
        self.read_message()  # The handshake.
        self.send_command("NewSession", timeouts={"script": 1000 * _TIMEOUT_SECONDS})

    def read_message(self):
        digits = b""
        while (byte := self.stream.read(1)) not in (b":", b""):
            digits += byte
        return json.loads(self.stream.read(int(digits)))

    def send_command(self, name, **parameters):
        message = json.dumps([0, 0, f"WebDriver:{name}", parameters]).encode()
        self.stream.write(b"%d:%s" % (len(message), message))
        self.stream.flush()
        _, _, error, result = self.read_message()
        assert error is None, error
        return result.get("value")

    def goto(self, url):
        self.send_command("Navigate", url=url)

    def evaluate(self, function, argument=None):
        script = f"return ({function})(arguments[0])"
        return self.send_command("ExecuteScript", script=script, args=[argument])

    def set_input_files(self, selector, path):
        (element,) = self.send_command("FindElement", using="css selector", value=selector).values()
        self.send_command("ElementSendKeys", id=element, text=str(path))


@contextmanager
def open_firefox(executable, profile):
    profile.mkdir()
    lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});" for k, v in _PREFERENCES.items())
    (profile / "user.js").write_text("\n".join(lines))
    command = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command) as process:
        try:
            port_file = profile / "MarionetteActivePort"
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while not (port_file.exists() and port_file.read_text()):
                assert process.poll() is None and time.monotonic() < deadline, (
                    "Firefox did not start"
                )
                time.sleep(0.1)
            address = ("127.0.0.1", int(port_file.read_text()))
            with socket.create_connection(address, _TIMEOUT_SECONDS) as connection:
                yield FirefoxPage(connection.makefile("rwb"))
        finally:
            process.terminate()
