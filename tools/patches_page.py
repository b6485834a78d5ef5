"""Prints docs/patches.md, from the patches' declarations."""

from importlib import import_module

from pghardening.cli.explain import facts
from pghardening.core.patch import Harm, load_patches

patches = sorted(load_patches().values(), key=lambda patch: list(Harm).index(patch.harm))
folders = {
    folder: [each for each in patches if each.folder == folder] for folder in sorted({each.folder for each in patches})
}

print("# The patches\n\n<!-- Made by tools/patches_page.py. -->\n")
print(
    "`pghardening explain NAME` prints an entry, and `pghardening verify NAME` meets the bug on your own libraries.\n"
)
print(f"| Folder | {' | '.join(harm.value.capitalize() for harm in Harm)} |\n{'|---' * (len(Harm) + 1)}|")
for folder, members in folders.items():
    cells = (", ".join(f"[{each.name}](#{each.name})" for each in members if each.harm is harm) for harm in Harm)
    print(f"| `{folder}` | {' | '.join(cells)} |")
for folder, members in folders.items():
    print(f"\n## {folder}\n\n{import_module(f'pghardening.patches.{folder}').__doc__}")
    for patch in members:
        print(f"\n### `{patch.name}`\n")
        for label, fact in facts(patch).items():
            print(f"- **{label}:** {f'`{fact}`' if label == 'Turn off' else fact}")
