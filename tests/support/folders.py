"""Ways to fill folders and to look into them."""

from pathlib import Path


def listing(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def lay_out(root, files):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_name(".new").write_text(f"{content}\n")
        path.with_name(".new").replace(path)


def files(folder):
    """Every file's bytes, and every folder, hidden ones too."""
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in Path(folder).rglob("*")}


def executable(path, script):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(script)
    Path(path).chmod(0o755)
