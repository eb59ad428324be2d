"""Writes molecules.csv: synthetic, drug-like SMILES, put together from fragments so that every valence is right.

A molecule is a ring with one or two side groups, and often a linker to a further ring. They are made up, and nothing
is known of their properties.
"""

import random
from pathlib import Path

# In a ring, # stands for its closing digit, and each {} for a side group or for nothing.
RINGS = [
    "c#ccc{}cc#{}",
    "c#cc{}cc{}c#",
    "c#ccc{}c{}c#",
    "c#ccc{}nc#{}",
    "c#nc{}cc{}n#",
    "c#cc{}c{}s#",
    "c#cc{}c{}o#",
    "c#nc{}c{}[nH]#",
    "C#CCC{}CC#{}",
    "C#CC{}OC{}C#",
]
SIDE_GROUPS = [
    *("C", "CC", "C(C)C", "O", "OC", "N", "N(C)C", "F", "Cl", "Br", "C#N", "C(F)(F)F", "C(=O)O", "C(=O)OC"),
    *("C(N)=O", "NC(C)=O", "[N+](=O)[O-]", "S(N)(=O)=O", "S(C)(=O)=O"),
]
HEADS = ["C", "CC", "CO", "CCO", "CN(C)", "CC(C)", "CC(=O)N", "COC(=O)", "OC(=O)", "N#C", "Cl", "FC(F)(F)", "C[C@H](N)"]
LINKERS = ["C", "O", "CC", "OC", "C(=O)N", "NC(=O)", "NC(=O)N", "S(=O)(=O)N", "C(=O)O", "/C=C/", "[C@@H](O)", "OCC"]


def ring(chance: random.Random, digit: int, tail: str = "") -> str:
    branches = [f"({tail or chance.choice(SIDE_GROUPS)})", chance.choice(["", "", f"({chance.choice(SIDE_GROUPS)})"])]
    text = chance.choice(RINGS).replace("#", str(digit))
    # The last group of a SMILES needs no parentheses.
    return text.format(branches[0], branches[1][1:-1] if text.endswith("{}") else branches[1])


def molecule(chance: random.Random) -> str:
    tail = chance.choice(LINKERS) + ring(chance, 2) if chance.random() < 0.7 else ""
    return chance.choice(HEADS) + ring(chance, 1, tail)


def make_molecules(count: int = 3000, seed: int = 0) -> list[str]:
    chance = random.Random(seed)
    molecules: dict[str, None] = {}
    while len(molecules) < count:
        molecules[molecule(chance)] = None
    return list(molecules)


if __name__ == "__main__":
    Path(__file__).with_name("molecules.csv").write_text("\n".join(["SMILES", *make_molecules(), ""]), encoding="utf-8")
