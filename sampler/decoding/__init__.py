"""From logits to output: penalties and bans, sampling and beam search, text and stops."""
