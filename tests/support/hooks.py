"""Models with hooks."""

from tests.support.server import folder_of


def with_hooks(folder, id, model, source):
    """Write the model, its settings and its hooks, and return the path of the last."""
    path = folder_of(folder, **{id: model}) / f"{id}_hooks.py"
    (folder / f"{id}.toml").write_text(f'hooks = "{path.name}"')
    if source is not None:
        path.write_text(source)
    return path
