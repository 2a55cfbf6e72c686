"""What the apps share: command lines, checkpoints, plots and text files."""
