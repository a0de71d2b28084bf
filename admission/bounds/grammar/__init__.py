"""What constrains an output, judged from its shape in time linear in its size. Nothing compiles."""

from admission.bounds.grammar.check import check_grammars

__all__ = ["check_grammars"]
