"""The parts of csv_regression.py: from a CSV file to features, and the model."""
