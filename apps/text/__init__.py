"""The parts of language_model.py: the corpus and the models."""
