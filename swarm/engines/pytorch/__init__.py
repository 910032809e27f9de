"""The engine and the predictor that run on PyTorch. Importing any module here imports torch."""
