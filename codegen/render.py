"""Render each template to the same path under the package, less its `.in`."""

from __future__ import annotations

from pathlib import Path

from codegen import parse, records
from codegen.headers import Headers
from codegen.model import Model
from codegen.options import ROOT, Options

_TEMPLATES = ROOT / "templates"


def outputs() -> list[Path]:
    """The generated files, relative to the package."""
    return sorted(path.relative_to(_TEMPLATES).with_suffix("") for path in _TEMPLATES.rglob("*.in"))


def generate(headers: Headers, options: Options) -> list[Path]:
    """Bring the generated files up to date with the headers. Returns those that changed."""
    model = parse.load(headers.cupti, options.jobs)
    return render(model, ROOT / "cuda_monitor")


def render(model: Model, package: Path) -> list[Path]:
    """Write the files whose text differs from what is there, and return them."""
    from Cython import Tempita

    families = records.families(model)
    names = {"model": model, "families": families, "tables": records.tables(families)}
    changed = []
    for output in outputs():
        template = _TEMPLATES / f"{output}.in"
        compiled = Tempita.Template(template.read_text(), name=str(template))
        compiled.default_namespace = names  # Globals, so that comprehensions see them too.
        body = compiled.substitute()
        text = f"# Generated from templates/{output}.in and CUPTI's headers. Do not edit.\n{body}"
        target = package / output
        if not target.is_file() or target.read_text() != text:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text)
            changed.append(target)
    return changed
