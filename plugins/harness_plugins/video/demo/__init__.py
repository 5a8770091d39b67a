"""What the quickstart and the drift study need in order to run without footage or pretrained weights."""
