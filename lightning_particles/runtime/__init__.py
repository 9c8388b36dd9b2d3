"""What the package takes from PyTorch, Lightning and the process. Every import of Lightning is here."""
