"""A classifier as one HTML file, which runs it in the browser with onnxruntime-web."""

import base64
import hashlib
import shutil
import string
import subprocess
import tarfile
import tempfile
from pathlib import Path

from lookthem.exporting.onnx import build_onnx_model
from lookthem.inference.classifier import Classifier
from lookthem.report.templating import render_template
from lookthem.utils.errors import LookThemError

RUNTIME = "onnxruntime-web@1.31.1"
CDN = f"https://cdn.jsdelivr.net/npm/{RUNTIME}/dist/"
# Each of the runtime's files with its SHA-384, which the browser checks too.
RUNTIME_FILES = {
    "ort.wasm.bundle.min.mjs": "6BIdAwCg9wGA2hDYLN3zCVAyr+OTK4s2qFUOqXyyOMHOmbTE+W9CyVIpApOKhHN8",
    "ort-wasm-simd-threaded.wasm": (
        "bQJgW/bZhNOlc9KU45Zu0dyd0EFfNpkOZjfHyH/90dkZQSBBGkFTsAJaabSyYA4Z"
    ),
}
_NPM_TIMEOUT_SECONDS = 600


def build_web_page(classifier: Classifier, *, offline: bool = False, int8: bool = False) -> bytes:
    """The page's contents. With `offline`, the runtime is inside it, as the model always is."""
    embedded = fetch_runtime() if offline else {}
    embedded["model"] = build_onnx_model(
        classifier, int8=int8, unfamiliarity=bool(classifier.statistics)
    )
    preprocessing, classes = classifier.preprocessing, classifier.classes
    polarity = classifier.config.polarity
    # Classes such as 0 and 1 alone do not imply handwriting.
    has_digit_classes = set(classes) <= set(string.digits) and (polarity or len(classes) == 10)
    has_pad = preprocessing.channels == 1 and has_digit_classes
    return render_template(
        "lookthem.exporting",
        "classifier.html",
        title="Image classifier",
        cdn=None if offline else CDN,
        embedded={name: base64.b64encode(data).decode() for name, data in embedded.items()},
        has_pad=has_pad,
        settings={
            "classes": classes,
            "shape": preprocessing.shape,
            "background": preprocessing.background,
            "whiteLevel": preprocessing.white_level,
            "darkBackground": polarity == "light_on_dark"
            if polarity
            else preprocessing.mean[0] <= 0.5,
            "cdn": CDN,
            "hashes": RUNTIME_FILES,
        },
    )


def fetch_runtime() -> dict[str, bytes]:
    """The runtime's files by name, through npm and so through the user's registry and cache."""
    if (npm := shutil.which("npm")) is None:
        raise LookThemError("an offline page needs npm, which comes with Node.js: nodejs.org")
    command = [npm, "pack", RUNTIME, "--ignore-scripts", "--prefer-offline", "--loglevel=error"]
    with tempfile.TemporaryDirectory() as directory:
        try:
            subprocess.run(
                command,
                cwd=directory,
                capture_output=True,
                check=True,
                timeout=_NPM_TIMEOUT_SECONDS,
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            stderr = (error.stderr or b"").decode(errors="replace").strip()
            raise LookThemError(f"npm could not get {RUNTIME}: {stderr or error}") from error
        with tarfile.open(next(Path(directory).glob("*.tgz"))) as archive:
            members = {name: archive.extractfile(f"package/dist/{name}") for name in RUNTIME_FILES}
            files = {name: member.read() for name, member in members.items() if member}
    for name, digest in RUNTIME_FILES.items():
        if hashlib.sha384(files.get(name, b"")).digest() != base64.b64decode(digest):
            raise LookThemError(f"{name} in npm's {RUNTIME} does not match its checksum")
    return files
