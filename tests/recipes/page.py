"""The functions of the manual's recipes, taken from the page itself."""

import re
import types
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def recipes():
    text, module = PAGE.read_text(), types.ModuleType("recipes")
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(1))
        exec(compile("\n" * line + block[1], PAGE, "exec"), vars(module))
    return module
