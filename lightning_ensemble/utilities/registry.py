"""Registration of the classes that are saved by name."""


def register_class[Class: type](registry: dict[str, Class], name: str, cls: Class) -> None:
    """Add `cls` to `registry` under `name`. It may replace only an earlier definition of itself, as in a notebook."""
    if (existing := registry.get(name, cls)).__qualname__ != cls.__qualname__:
        raise ValueError(
            f"Expected a unique name for {cls.__qualname__}, but {name!r} is already the name of "
            f"{existing.__module__}.{existing.__qualname__}. Saved files identify a class by that name."
        )
    registry[name] = cls
