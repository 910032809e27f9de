"""A pipeline's stages: `planning` turns the file's keys into tasks, by their `kinds`, and `work` carries one out."""
