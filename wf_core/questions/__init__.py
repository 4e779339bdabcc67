"""Questions and answers: as data, as forms, and how a run asks one."""
