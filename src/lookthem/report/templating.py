"""Filling the HTML templates. Every value is escaped, so users' names stay text."""

import base64
import io
from typing import Any

import jinja2
from PIL import Image


def render_template(package: str, template: str, **values: Any) -> bytes:
    """Render a template of `package`, which may extend this package's base.html."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([*map(jinja2.PackageLoader, (package, "lookthem.report"))]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = "{:.2%}".format
    environment.filters["data_uri"] = _encode_data_uri
    # A file name that is not valid UTF-8 cannot be written as it is.
    return environment.get_template(template).render(values).encode(errors="backslashreplace")


def _encode_data_uri(image: Image.Image, image_format: str = "png") -> str:
    file = io.BytesIO()
    image.save(file, image_format, quality=85)
    return f"data:image/{image_format};base64," + base64.b64encode(file.getvalue()).decode()
