"""The kinds of stage that a pipeline has: `planning` turns the file's keys into tasks, and `work` carries one out."""
