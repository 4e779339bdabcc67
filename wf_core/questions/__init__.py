"""Questions and answers as data. Checking an answer, or drawing its form, needs no workflow."""
