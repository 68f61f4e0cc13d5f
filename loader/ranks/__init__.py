"""How the ranks of a load agree."""
