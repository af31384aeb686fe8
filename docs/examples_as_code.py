"""A Griffe extension that shows a docstring's `Example:` section as code. Griffe does so only for `Examples:`."""

import re

import griffe


class ExamplesAsCode(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring is not None:
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)
