"""Prints docs/patches.md, from the patches' declarations."""

from pghardening.cli.explain import facts
from pghardening.core.patch import load_patches

print("# The patches\n\n<!-- Made by tools/patches_page.py. -->\n")
print("`pghardening explain NAME` prints an entry, and `pghardening verify NAME` meets the bug on your own libraries.")
for name, patch in load_patches().items():
    print(f"\n## `{name}`\n")
    for label, fact in facts(patch).items():
        print(f"- **{label}:** {f'`{fact}`' if label == 'Turn off' else fact}")
